"""A small `.ninfer` artifact, packed element by element from the formulas of the format.

It shares no code with the reader, and so serves as its oracle.
"""

import json
import struct

import numpy as np
import torch

from tests.gguf_blocks import random_blocks

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# llama.cpp lists the first value head of every key head, then every second one, and so on.
HEAD_ORDER = np.arange(768).reshape(2, 3, 128).transpose(1, 0, 2).flatten()


def up(size, multiple):
    return -(-size // multiple) * multiple


def join_planes(*planes):
    data = b""
    for plane in planes:
        data = data.ljust(up(len(data), 256), b"\0") + bytes(plane)
    return data


def pack_fields(fields, bits):
    packed = bytearray(fields.size * bits // 8)
    for index, field in enumerate(fields.flat if bits else ()):
        packed[index * bits // 8] |= int(field) << (index * bits % 8)
    return packed


def e4m3(codes):
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    size = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(codes & 128, -size, size).astype(np.float32)


def bf16(values):
    """The truncated values, and their bytes."""
    words = values.astype(np.float32).view(np.uint32) >> 16
    return (words << 16).view(np.float32), words.astype("<u2").tobytes()


def integers(rng, bits, height, width):
    group, low_bits = (32, 8) if bits == 8 else (64, 4)
    padded = up(width, 128)
    codes = rng.integers(max(-127, -(2 ** (bits - 1))), 2 ** (bits - 1), (height, padded))
    codes[:, width:] = 0
    scales = rng.random((height, padded // group)).astype("<f2")
    scales[:, up(width, group) // group :] = 0
    unsigned = codes % 2**bits
    data = join_planes(
        pack_fields(unsigned % 2**low_bits, low_bits),
        pack_fields(unsigned >> low_bits, bits - low_bits),
        scales.tobytes(),
    )
    values = codes.astype(np.float32) * scales.astype(np.float32).repeat(group, axis=1)
    return f"q{bits}_g{group}_fp16", "row_split_k128_v1", values[:, :width], data


def nvfp4(rng, height, width, divisors):
    codes = rng.integers(0, 16, (height, width))
    scales = rng.integers(0, 0x7F, (height, width // 16))
    swizzled = bytearray(scales.size)
    for (n, g), scale in np.ndenumerate(scales):
        tile = n // 128 * (width // 64) + g // 4
        swizzled[tile * 512 + n % 32 * 16 + n % 128 // 32 * 4 + g % 4] = scale
    divisors = np.array(divisors, "<f4")
    sizes = np.array(E2M1, np.float32)[codes & 7]
    values = np.where(codes & 8, -sizes, sizes) * e4m3(scales).repeat(16, axis=1)
    values /= divisors.repeat(height // len(divisors))[:, None]
    data = join_planes(pack_fields(codes, 4), swizzled) + divisors.tobytes()
    return "nvfp4", "block_scale_k16_m128x4_v1", values, data


def fp8(rng, height, width):
    codes = rng.integers(0, 0x7F, (height, width)) | rng.integers(0, 2, (height, width)) << 7
    scales, scale_bytes = bf16(rng.random((height, 1)))
    data = join_planes(pack_fields(codes, 8), scale_bytes)
    return "fp8_e4m3fn_row_bf16", "row_scale_v1", e4m3(codes) * scales, data


def words(format, values):
    return format, "contiguous_le_v1", values, values.tobytes()


def add_blocks(artifact, name, kind, shape, input_columns=None, **options):
    """Returns the values, with column `j` the one that multiplies input `j`."""
    blocks, values = random_blocks(kind, *shape, seed=len(artifact.payload), **options)
    artifact.add(name, f"gguf_{kind}", "gguf_blocks_v1", values.numpy(), blocks.numpy().tobytes())
    if input_columns is None:
        return values
    add_input_columns(artifact, name, input_columns)
    return torch.empty_like(values).index_copy_(1, torch.tensor(input_columns), values)


def add_input_columns(artifact, name, input_columns, format="int32"):
    artifact.add(f"{name}/order", *words(format, input_columns.astype("<i4")))
    auxiliaries = {"input_columns": {"object": f"{name}/order"}}
    artifact.directory["uses"].append({"parameter": name, "input": "x", "auxiliaries": auxiliaries})


class Artifact:
    """Change `directory` or `payload`, then `write`. `values` holds each parameter decoded."""

    def __init__(self):
        self.payload = bytearray(b"hello")
        note = {"id": "note", "kind": "resource", "encoding": "raw_bytes_v1"}
        self.directory = {
            "components": {"text": {"config": {"eps": 0.5}, "resources": {"note.txt": "note"}}},
            "objects": [note | {"offset": 0, "bytes": 5}],
            "bindings": {},
            "uses": [
                {
                    "parameter": "nvfp4",
                    "input": "x",
                    "activation_policy": "AllowA4",
                    "auxiliaries": {"activation_input_divisor": {"object": "scalar"}},
                }
            ],
            "files": [],
            "metadata": {"name": "sampler"},
        }
        self.values = {}
        rng = np.random.default_rng(0)
        self.add("bf16", "bf16", "contiguous_le_v1", *bf16(rng.normal(size=(3, 200))))
        self.add("scalar", *words("fp32", np.array(2.5, "<f4")))
        self.add("int32", *words("int32", np.arange(-3, 4, dtype="<i4")))
        for bits in (4, 5, 6, 8):
            self.add(f"q{bits}", *integers(rng, bits, 5, 200))
        self.add("fp8", *fp8(rng, 4, 200))
        self.add("nvfp4", *nvfp4(rng, 256, 128, [3.7]))
        self.add("bank", *nvfp4(rng, 128, 64, [1.1, 7.0]))
        self.object("bank")["divisors"] = 2
        self._bind("fused", (100, 128), [("nvfp4", 90 * 128, 190 * 128)])
        mixed = [("q5", 600, 1000), ("q5", 0, 200), ("fp8", 200, 600), ("bf16", 7, 207)]
        self._bind("mixed", (6, 200), mixed)
        self._bind("ragged", (2, 150), [("q6", 130, 430)])

    def object(self, id):
        return next(item for item in self.directory["objects"] if item["id"] == id)

    def split(self, *cuts):
        """Lists the files, cutting the payload at these offsets."""
        sizes = np.diff([0, *cuts, len(self.payload)]).tolist()
        self.directory["files"] = [
            {"path": f"sampler.ninfer.part-{index:04}" if index else None, "payload_bytes": size}
            for index, size in enumerate(sizes)
        ]
        self._sizes = sizes
        return self

    def write(self, folder, edit_text=lambda text: text):
        text = edit_text(json.dumps(self.directory)).encode()
        artifact_id, offset = bytes(range(16)), 0
        for index, size in enumerate(self._sizes):
            if index:
                name = f"sampler.ninfer.part-{index:04}"
                head = b"NINPRT\0\3" + struct.pack("<Q", index) + artifact_id
            else:
                name = "sampler.ninfer"
                head = b"NINFER\0\3" + struct.pack("<Q", len(text)) + artifact_id + text
            data = head.ljust(up(len(head), 4096), b"\0") + self.payload[offset : offset + size]
            (folder / name).write_bytes(data)
            offset += size
        return str(folder / "sampler.ninfer")

    def add(self, name, format, layout, values, data):
        offset = up(len(self.payload), 256)
        self.payload = self.payload.ljust(offset, b"\0") + data
        self.directory["objects"].append(
            {"id": name, "kind": "tensor", "shape": list(values.shape), "format": format}
            | {"layout": layout, "offset": offset, "bytes": len(data)}
        )
        self.directory["bindings"][name] = {"object": name}
        self.values[name] = torch.tensor(values)
        self.split()

    def _bind(self, name, shape, parts):
        self.directory["bindings"][name] = {
            "parts": [{"object": id, "range": [begin, end]} for id, begin, end in parts]
        }
        elements = [self.values[id].flatten()[begin:end] for id, begin, end in parts]
        self.values[name] = torch.cat(elements).view(shape)
