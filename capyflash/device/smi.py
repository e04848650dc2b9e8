"""What the driver says, through nvidia-smi. Asking it puts no CUDA context on any card."""

import csv
import subprocess
from dataclasses import dataclass

from capyflash.errors import SettingsError

_PATIENCE_SECONDS = 30
_NUMBERS = (
    *("memory.total", "memory.free"),
    *("pcie.link.gen.max", "pcie.link.gen.gpumax"),
    *("pcie.link.width.current", "pcie.link.width.max"),
)


@dataclass(frozen=True)
class Board:
    """A figure is None where the driver does not know it, as happens under WSL."""

    uuid: str
    name: str
    driver: str
    total_mib: int | None
    free_mib: int | None
    link_generation: int | None
    """The best that card and slot can agree on. The current one drops whenever the card idles."""
    card_generation: int | None
    link_lanes: int | None
    card_lanes: int | None


def boards() -> list[Board]:
    rows = _query("gpu", "uuid", "name", "driver_version", *_NUMBERS)
    return [Board(row[0], row[1], row[2], *map(_number, row[3:])) for row in rows]


def contexts() -> set[tuple[int, str]]:
    """Each process that has a CUDA context, with the UUID of that card."""
    return {(int(pid), uuid) for pid, uuid in _query("compute-apps", "pid", "gpu_uuid")}


def _query(subject: str, *fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{subject}={','.join(fields)}"]
    command.append("--format=csv,noheader,nounits")
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except OSError as error:
        raise SettingsError(f"nvidia-smi cannot be run ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise SettingsError(f"nvidia-smi did not answer in {_PATIENCE_SECONDS} s") from None
    rows = [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if row]
    if done.returncode or any(len(row) != len(fields) for row in rows):
        raise SettingsError(f"nvidia-smi says: {' '.join((done.stdout + done.stderr).split())}")
    return rows


def _number(text: str) -> int | None:
    return int(text) if text.isdigit() else None
