"""Finished responses, kept in memory for `previous_response_id` and for reading back."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(frozen=True)
class StoredResponse:
    response: bytes
    items: bytes
    """A JSON array of all the input, that of earlier responses included."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """When it is full, the least recently used give way."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._records: OrderedDict[str, StoredResponse] = OrderedDict()
        self._bytes = 0

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._records:
            self._records.move_to_end(response_id)
        return self._records.get(response_id)

    def put(self, response_id: str, record: StoredResponse) -> None:
        if record.size > self._max_bytes:
            return
        self._records[response_id] = record
        self._bytes += record.size
        while len(self._records) > self._max_records or self._bytes > self._max_bytes:
            self.delete(next(iter(self._records)))

    def delete(self, response_id: str) -> None:
        self._bytes -= self._records.pop(response_id).size
