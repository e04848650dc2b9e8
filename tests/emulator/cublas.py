"""The products that torch has only on a GPU, from cuBLASLt's documented layouts."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mm(a, b, out_dtype=None):
    return a.to(out_dtype or a.dtype) @ b.to(out_dtype or a.dtype)


def scaled_mm(a, b, a_scales, b_scales, out_dtype, use_fast_accum=False):
    assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0
    if a.dtype == torch.float4_e2m1fn_x2:
        return (fp4(a, a_scales) @ fp4(b.T, b_scales).T).to(out_dtype)
    return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)


def fp4(pairs, scales):
    pairs = pairs.view(torch.uint8).long()
    values = E2M1[torch.stack((pairs % 16, pairs // 16), dim=2)].view(len(pairs), -1, 16)
    r, c = torch.arange(len(pairs))[:, None], torch.arange(values.shape[1])
    tiles = -(-len(c) // 4)
    assert len(scales) == -(-len(r) // 128) * tiles * 512 and scales.float().isfinite().all()
    places = (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    return (values * scales.float()[places, None]).flatten(1)


STAND_INS = {"mm": mm, "_scaled_mm": scaled_mm}
