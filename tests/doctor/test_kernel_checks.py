"""The doctor's comparisons: they pass, they can fail, and they leave no kernel out."""

import pytest
import torch

from capyflash.device.extension import kernels
from capyflash.doctor.agreement import agreement
from capyflash.doctor.kernels.deviation import near
from capyflash.doctor.kernels.suite import FAMILIES, judge, judge_family
from capyflash.doctor.pinning import locked_memory

GPU = torch.device("cuda", 0)
WITHOUT_A_TORCH_VERSION = {
    *("bind_device", "set_device_flags", "set_stack_bytes", "load_kernels"),  # no kernels
    *("allocate_pinned", "free_pinned", "create_shareable", "map_shareable", "unmap_shareable"),
    "read_all",  # only reads, to time the memory
}


def lacks_tensor_cores_for(family):
    return family == "NVFP4 prefill" and torch.cuda.get_device_capability(GPU) < (10, 0)


@pytest.mark.gpu
@pytest.mark.emulated
def test_every_bound_kernel_is_compared(monkeypatch):
    unused = {name for name, value in vars(kernels()).items() if callable(value)}
    unused -= {"Format", "Epilogue", "Codec"}

    def watch(name, bound):
        monkeypatch.setattr(kernels(), name, lambda **args: unused.discard(name) or bound(**args))

    for name in [*unused]:
        watch(name, getattr(kernels(), name))
    for name, family in FAMILIES.items():
        if lacks_tensor_cores_for(name):
            continue
        verdict = judge(dict([next(iter(family.items()))]))
        assert verdict.status == "ok", (name, verdict.detail)
    assert unused == WITHOUT_A_TORCH_VERSION


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_comparison_passes(family):
    verdict = judge_family(family, GPU)
    assert verdict.status == ("warning" if lacks_tensor_cores_for(family) else "ok"), verdict.detail


@pytest.mark.gpu
@pytest.mark.emulated
def test_a_wrong_kernel_is_named(monkeypatch):
    right = kernels().add_norm

    def without_residual(**args):
        right(**args | {"residual": None})

    monkeypatch.setattr(kernels(), "add_norm", without_residual)
    verdict = judge_family("norms", GPU)
    assert verdict.status == "failed" and "576: sum of 1 parts, off by 0.7" in verdict.detail


def test_nan_fails():
    assert not near("", torch.tensor([torch.nan]), torch.ones(1), 1.0).passes


@pytest.mark.gpu
@pytest.mark.emulated
def test_pinning_is_tried(monkeypatch):
    assert locked_memory(GPU).status == "ok"

    def refuse(size):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(kernels(), "allocate_pinned", refuse)
    status, detail, _ = locked_memory(GPU)
    assert status == "warning" and "cannot pin 1024 MiB" in detail and "limit" in detail


@pytest.mark.gpu
def test_the_small_model_agrees_with_the_cpu():
    verdict = agreement({"device": 0}, {"device": "cpu"})
    assert verdict.status == "ok", verdict.detail
