"""Quantised Hugging Face folders, written by `compressed-tensors` or from a real tensor list."""

import json
import math
import os
import shutil
import struct

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}

STORABLE = {  # what a .ninfer file can hold too
    r"re:.*(gate|up)_proj|lm_head": NVFP4,
    r"re:.*(in_proj_qkv|q_proj)": FP8 | {"strategy": "channel"},
    r"re:.*[kv]_proj": FP8 | {"strategy": "tensor"},
    r"re:.*o_proj": INT4 | {"group_size": 128},
}
EVERY_SCHEME = STORABLE | {
    r"re:.*(in_proj_z|out_proj)": FP8 | {"strategy": "block", "block_structure": [128, 128]},
    r"re:.*[01]\.mlp\.down_proj": INT4 | {"group_size": 128, "symmetric": False},
    r"re:.*[23]\.mlp\.down_proj": INT4 | {"group_size": 32},
}
OTHER_WIDTHS = {
    r"re:.*(gate|up)_proj": INT4 | {"num_bits": 3, "group_size": 64},
    r"re:.*(in_proj_qkv|[qkv]_proj)": INT4 | {"num_bits": 3, "group_size": 32, "symmetric": False},
    r"re:.*(down|o|out)_proj": INT4 | {"num_bits": 8, "group_size": 128},
}
EXPERT_SCHEMES = {
    "nvfp4": {r"re:.*expert.*_proj": NVFP4},
    "fp8": {r"re:.*expert.*_proj": FP8 | {"strategy": "block", "block_structure": [128, 128]}},
    "int4": {r"re:.*experts.*_proj": INT4 | {"group_size": 32}},  # the shared one stays BF16
}


def compress(source, folder, schemes):
    """Writes the model quantised. Returns it in float32, with the values that the package means."""
    model, meant = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32) for _ in range(2)
    )
    places = dict(meant.named_parameters())
    for name, bank in [*meant.named_modules()]:
        if name.endswith(".experts"):
            places |= _one_module_each(model, name, bank)
    groups = {
        f"group_{index}": {"targets": [target], "weights": weights}
        for index, (target, weights) in enumerate(schemes.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    with torch.no_grad():
        for name, module in model.named_modules():
            if hasattr(module, "quantization_scheme"):
                places[f"{name}.weight"].copy_(_calibrate(module))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = {name: _as_released(name, tensor) for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(str(folder))
    return meant


def write_gptq(source, folder, bits, group=64):
    """As `compress`, with symmetric codes in GPTQ's layout, whose bits run down each column."""
    meant = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tensors = {name: _as_released(name, values) for name, values in meant.state_dict().items()}
    middle = 2 ** (bits - 1)
    for name, module in meant.named_modules():
        if not name.endswith(("_proj", "_qkv", "_z")):
            continue
        groups = module.weight.data.unflatten(1, (-1, group))
        scales = (groups.abs().amax(2, keepdim=True) / (middle - 1)).half()
        levels = (groups / scales).round().clamp(-middle, middle - 1)
        groups.copy_(levels * scales)
        codes = (levels.flatten(1) + middle).int().numpy()
        stream = np.packbits(codes[..., None] >> np.arange(bits) & 1, bitorder="little")
        words = torch.tensor(stream.view("<i4")).view(len(codes), -1)
        del tensors[f"{name}.weight"]
        tensors[f"{name}.qweight"] = words.T.contiguous()
        tensors[f"{name}.scales"] = scales[..., 0].T.contiguous()
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    method = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    return meant


def _one_module_each(model, name, bank):
    """Takes stacked experts apart, as quantisers do. Returns where each weight lies in the bank."""
    experts, places = torch.nn.ModuleList(), {}
    for number, (gate_up, down) in enumerate(
        zip(bank.gate_up_proj.data, bank.down_proj.data, strict=True)
    ):
        experts.append(expert := torch.nn.ModuleDict())
        for role, weight in zip(
            ("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True
        ):
            expert[role] = torch.nn.Linear(*reversed(weight.shape), bias=False)
            expert[role].weight.data = weight.clone()
            places[f"{name}.{number}.{role}.weight"] = weight
    model.set_submodule(name, experts)
    return places


def _calibrate(module):
    arguments, weight = module.quantization_scheme.weights, module.weight
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    scale = scale.bfloat16().float().view_as(module.weight_scale)
    module.weight_scale.data = scale
    zero = module.weight_zero_point.copy_(zero.view_as(scale))
    return fake_quantize(weight, scale, zero, arguments, global_scale=overall)


def _as_released(name, tensor):
    narrow = tensor.dtype == torch.float32 and not name.endswith("global_scale")
    return (tensor.bfloat16() if narrow else tensor).contiguous()


def read_tensor_list(folder):
    rows = (line.split("\t") for line in (folder / "tensors.tsv").read_text().splitlines())
    return {name: (dtype, [*map(int, shape.split(","))]) for name, dtype, shape in rows}


def write_hollow(listing, folder):
    """A release at full size in a sparse file: zeros, but for global scales of 1."""
    folder.mkdir(exist_ok=True)
    shutil.copy(listing / "config.json", folder)
    header, end = {}, 0
    for name, (dtype, shape) in read_tensor_list(listing).items():
        size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(start + end)
        for name, entry in header.items():
            if name.endswith("global_scale"):
                os.pwrite(file.fileno(), struct.pack("<f", 1), start + entry["data_offsets"][0])
    return folder
