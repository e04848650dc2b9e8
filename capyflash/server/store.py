"""Finished responses, kept in memory for later requests to refer to and for reading back."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

_BYTES_PER_ID = 200
"""About what Python needs for a short string and its entry in the index."""


@dataclass(frozen=True)
class StoredResponse:
    response: bytes
    items: bytes
    """A JSON array of all the input, that of earlier responses included."""
    output: bytes
    """A JSON array of the output items."""
    input_ids: list[str]
    output_ids: list[str]

    @property
    def size(self) -> int:
        index = sum(_BYTES_PER_ID + len(id) for id in (*self.input_ids, *self.output_ids))
        return len(self.response) + len(self.items) + len(self.output) + index


class ResponseStore:
    """When it is full, the least recently used give way."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._records: OrderedDict[str, StoredResponse] = OrderedDict()
        self._holders: dict[str, list[str]] = {}
        """For each item id, the responses that hold the item, oldest first."""
        self._bytes = 0

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._records:
            self._records.move_to_end(response_id)
        return self._records.get(response_id)

    def lists_holding(self, item_ids: Iterable[str]) -> tuple[bytes, ...]:
        """JSON arrays that between them hold those of the items that are stored."""
        lists = {}
        for item_id in item_ids:
            if (holders := self._holders.get(item_id)) and (record := self.get(holders[0])):
                is_output = item_id in record.output_ids
                lists[holders[0], is_output] = record.output if is_output else record.items
        return tuple(lists.values())

    def put(self, response_id: str, record: StoredResponse) -> None:
        if record.size > self._max_bytes:
            return
        self._records[response_id] = record
        self._bytes += record.size
        for item_id in {*record.input_ids, *record.output_ids}:
            self._holders.setdefault(item_id, []).append(response_id)
        while len(self._records) > self._max_records or self._bytes > self._max_bytes:
            self.delete(next(iter(self._records)))

    def delete(self, response_id: str) -> None:
        record = self._records.pop(response_id)
        self._bytes -= record.size
        for item_id in {*record.input_ids, *record.output_ids}:
            self._holders[item_id].remove(response_id)
            if not self._holders[item_id]:
                del self._holders[item_id]
