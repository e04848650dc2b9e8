"""Two GPUs joined by NCCL, called directly so that no watchdog or global group is involved."""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capyflash.comm.group import Group, Reduction
from capyflash.device.extension import stream
from capyflash.errors import EngineError
from capyflash.ops.norm import Norm, add_norm, sum_parts

_LIBRARY = "libnccl.so.2"
_UINT8, _BFLOAT16, _SUM = 1, 9, 0
_RENDEZVOUS_SECONDS = 60
_CLOSE_SECONDS = 2


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def _load_library() -> ctypes.CDLL:
    """Importing a CUDA build of torch has usually loaded it; if not, it comes from its wheel."""
    wheels = (Path(folder, "nvidia/nccl/lib", _LIBRARY) for folder in sys.path)
    for name in (_LIBRARY, *map(str, filter(Path.exists, wheels))):
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise EngineError("NCCL is not installed; run `pip install nvidia-nccl-cu13`")


class NcclGroup(Group):
    transport = "nccl"
    ranks = 2

    def __init__(self, rank: int, rendezvous: Path, same_device: bool, peer_access: bool):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if not peer_access:
            os.environ["NCCL_P2P_DISABLE"] = "1"
        if same_device:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"capyflash-{rank}"
        self._library = _load_library()
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._rank = rank
        self._comm = ctypes.c_void_p()
        # NCCL releases its kernels at once, but then waits until no graph holds the communicator.
        abort = functools.partial(self._library.ncclCommAbort, self._comm)
        self._aborter = threading.Thread(target=abort, daemon=True)
        self._aborted = threading.Lock()
        unique_id = self._share_id(rank, rendezvous)
        self._call("ncclCommInitRank", ctypes.byref(self._comm), 2, unique_id, rank)

    def all_reduce(self, parts: Tensor) -> Reduction:
        return functools.partial(self._add_norm, parts)

    def _add_norm(
        self, parts: Tensor, residual: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        if parts.dtype != torch.bfloat16:
            parts = sum_parts(parts)
        total = torch.empty_like(parts)
        self._collective("ncclAllReduce", parts, total, parts.numel(), _BFLOAT16, _SUM)
        return add_norm(total, residual, norm)

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(2, *x.shape)
        self._collective("ncclAllGather", x.contiguous(), out, x.nbytes, _UINT8)
        return out

    def swap(self, x: Tensor) -> Callable[[], Tensor]:
        return lambda: self.gather(x)[1 - self._rank]

    def check(self) -> None:
        if self._aborted.locked():
            raise EngineError("the other rank stopped answering")

    def abort(self) -> None:
        if self._aborted.acquire(blocking=False):
            self._aborter.start()

    def close(self) -> None:
        self.abort()
        self._aborter.join(_CLOSE_SECONDS)
        torch.cuda.current_stream().synchronize()

    def _share_id(self, rank: int, rendezvous: Path) -> _UniqueId:
        if rank == 0:
            unique_id = _UniqueId()
            self._call("ncclGetUniqueId", ctypes.byref(unique_id))
            draft = rendezvous.with_suffix(".draft")
            draft.write_bytes(bytes(unique_id))
            draft.rename(rendezvous)
        deadline = time.monotonic() + _RENDEZVOUS_SECONDS
        while not rendezvous.exists():
            if time.monotonic() > deadline:
                raise EngineError("rank 0 never started NCCL")
            time.sleep(0.01)
        return _UniqueId.from_buffer_copy(rendezvous.read_bytes())

    def _collective(self, name: str, x: Tensor, out: Tensor, count: int, *kinds: int) -> None:
        self.check()
        pointers = (ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr()))
        size = ctypes.c_size_t(count)
        self._call(name, *pointers, size, *kinds, self._comm, ctypes.c_void_p(stream()))

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            raise EngineError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
