"""MTP's moves of hidden states between rows and sequences' states."""

from collections.abc import Iterator

import torch

from capyflash.doctor.kernels.deviation import Deviation, near, same
from capyflash.doctor.kernels.samples import CPU, GPU, activations, batch_of, normal
from capyflash.ops.mtp_rows import join_normed, last_rows, save_rows
from capyflash.ops.norm import Norm


def moves(size: int) -> Iterator[Deviation]:
    rows, left, memory, gain = normal(9, size), normal(9, size), normal(4, 2, 5, size), normal(size)
    results = []
    for device in (CPU, GPU):
        batch = batch_of([(2, 0, 3), (0, 0, 1), (3, 0, 2, 0, 0b110)], 3, device)
        x, beside, whole = (activations(t.clone(), device) for t in (rows, left, memory))
        norm, states = Norm(gain.to(device), 1e-6), whole[:, 1]
        side_by_side = torch.cat(
            (join_normed(beside, x, norm), join_normed(beside, states, norm, batch))
        )
        save_rows(x, batch, states)
        results.append((side_by_side, last_rows(x, batch).float(), whole.float()))
    want, got = results
    yield near("joined", got[0], want[0], 4e-3)
    yield same("last rows", got[1], want[1])
    yield same("slots", got[2], want[2])
