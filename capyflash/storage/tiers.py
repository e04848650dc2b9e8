"""Where one rank keeps pages and states, and the moves between those places and files."""

import functools
import logging

import torch
from torch import Tensor

from capyflash.device.host_memory import host_bytes, pinning_is_scarce
from capyflash.errors import SettingsError
from capyflash.model.pools import Pools
from capyflash.runtime import messages as m
from capyflash.storage.records import BackgroundWriter, read_record, write_record

log = logging.getLogger(__name__)


class Storage:
    def __init__(self, pools: Pools, plan: m.Plan, rank: int):
        pages, states, device = pools.pages.memory, pools.states.memory, pools.device
        self._rank = rank
        sizes = (plan.host_pages * pages.shape[1], plan.host_states * states.shape[1])
        host_pages, host_states = _host_cache(sum(sizes), device).split(sizes)
        self._stores = {
            m.Store.PAGE: pages,
            m.Store.SEQUENCE: states[: len(pools.table)],
            m.Store.STATE: states[len(pools.table) :],
            m.Store.HOST_PAGE: host_pages.view(plan.host_pages, pages.shape[1]),
            m.Store.HOST_STATE: host_states.view(plan.host_states, states.shape[1]),
        }
        self._swapped: dict[int, list[Tensor]] = {}

    def copy(self, moves: list[tuple[m.Place, m.Place]]) -> None:
        for source, target in moves:
            self._row(target).copy_(self._row(source), non_blocking=True)

    def swap_out(self, seq_id: int, pages: list[int]) -> None:
        self._swapped[seq_id] = [self._on_host((m.Store.PAGE, page)) for page in pages]

    def swap_in(self, seq_id: int, pages: list[int]) -> None:
        """With no pages, forgets what was swapped out."""
        for page, saved in zip(pages, self._swapped.pop(seq_id), strict=False):
            self._row((m.Store.PAGE, page)).copy_(saved)

    def transfer(self, query: m.Export | m.Import | m.Flush) -> m.Reply:
        """The device must be idle, since rows in host memory are read and written directly."""
        if isinstance(query, m.Flush):
            self._writer.flush(query.seconds)
            return m.Refused("files are still being written") if self._writer.busy else m.Done()
        for index, record in enumerate(query.records):
            path, offset = record.targets[self._rank]
            row, where = self._row(record.place), (path, offset, record.tag, self._rank)
            try:
                if isinstance(query, m.Import):
                    row.copy_(torch.from_numpy(read_record(*where, len(row))))
                elif query.in_background:
                    self._writer.write(path, record.tag, self._on_host(record.place).numpy())
                else:
                    write_record(*where, row.cpu().numpy())
            except OSError as error:
                return m.Refused(error.strerror or str(error), index)
        return m.Done()

    def close(self) -> None:
        if "_writer" in vars(self):
            self._writer.close()

    @functools.cached_property
    def _writer(self) -> BackgroundWriter:
        return BackgroundWriter(self._rank)

    def _row(self, place: m.Place) -> Tensor:
        return self._stores[place[0]][place[1]]

    def _on_host(self, place: m.Place) -> Tensor:
        return self._row(place).to("cpu", copy=True)


def _host_cache(size: int, device: torch.device) -> Tensor:
    """Pinned if it can be. Pageable memory works too, but copies to it are slower, and block."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    if pinning_is_scarce():
        log.info("the host cache is in pageable memory, since WSL2 can pin little")
        return torch.empty(size, dtype=torch.uint8)
    try:
        return host_bytes(size, device)
    except SettingsError:
        log.warning(
            "cannot pin %d MiB, so the host cache is in pageable memory, which is slower",
            size >> 20,
        )
        return torch.empty(size, dtype=torch.uint8)
