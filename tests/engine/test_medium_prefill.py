"""Pieces of 129 to 512 tokens, which are padded and replayed from graphs."""

import functools

import pytest
import torch

from capyflash.device.graphs import Graphs
from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import GPU
from capyflash.executor.medium_prefill import MediumPrefill, medium_shapes
from capyflash.executor.product_check import products_work
from capyflash.executor.workspace import count_interruptions
from tests import tiny_models
from tests.capy_tiny import text_cases
from tests.driver import as_row, generate, setups, start

PROMPT = torch.randint(200, (4096,), generator=torch.Generator().manual_seed(0)).tolist()
GPUS = ("gpu-tp1", "gpu-peer", "gpu-mailbox", "gpu-nccl")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    depth = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return tiny_models.write_qwen(tmp_path_factory.mktemp("dense"), **depth)


@pytest.fixture
def replays(monkeypatch):
    """The width of each medium prefill that rank 0 has replayed."""
    widths, run = [], Graphs.run

    def watched(self, key, enqueue):
        if key[0] == "prefill" and key[1] in medium_shapes(512):
            widths.append(key[1].width)
        run(self, key, enqueue)

    monkeypatch.setattr(Graphs, "run", watched)
    return widths


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr("capyflash.ranks.leader.warm_up_steps", lambda *_: [])


@pytest.fixture
def one_room(monkeypatch):
    """The emulator has no allocator that hands out the same memory again."""
    monkeypatch.setattr(MediumPrefill, "_claim_room", functools.cache(MediumPrefill._claim_room))


def last_rows(model, lengths, **settings):
    with start(model, prefix_reuse=False, **settings) as core:
        replies = [generate(core, PROMPT[:n], 1, top_logprobs=core.token_count) for n in lengths]
    return torch.stack([as_row(reply.logprobs[0]) for reply in replies])


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "nvfp4"])
@pytest.mark.usefixtures("no_warm_up", "one_room")
def test_a_replay_serves_another_length_at_another_start(model, precision, replays):
    if precision != "bf16" and not products_work(precision, GPU):
        pytest.skip(f"this GPU has no {precision} products")
    settings = {"quantize": "nvfp4", "prefill_precision": precision, "kv_dtype": "int8"}
    read = functools.partial(last_rows, model, (131, 256 + 150), prefill_chunk=256, **settings)
    replayed = read(device=0)
    assert replays == [160, 256, 160]
    assert torch.equal(replayed, read(device=0, cuda_graph=False))
    assert error(replayed, read(device="cpu")) < (0.15 if precision == "nvfp4" else 0.05)


@pytest.mark.gpu
@pytest.mark.emulated
@pytest.mark.usefixtures("no_warm_up")
def test_a_room_that_has_moved_does_without_graphs(model, replays, monkeypatch):
    rooms, claim = [], MediumPrefill._claim_room

    def claim_another(self):
        rooms.append(claim(self))
        return rooms[-1]

    monkeypatch.setattr(MediumPrefill, "_claim_room", claim_another)
    first, second = last_rows(model, (130, 130), device=0)
    assert torch.equal(first, second) and replays == [160]


@pytest.mark.parametrize("payload", ["bf16", "int8"])
@setups(*GPUS[1:], emulated=["gpu-peer"])
@pytest.mark.usefixtures("one_room")
def test_two_ranks_exchange_large_sums_between_graphs(model, setup, payload, replays):
    read = functools.partial(last_rows, model, (300, 257), tp_ar_payload=payload, prefill_chunk=384)
    replayed = read(**setup)
    assert replays[-2:] == [320, 320]
    assert torch.equal(replayed, read(**setup, cuda_graph=False))
    assert error(replayed, read(device="cpu", tp=2)) < 0.02


@setups("gpu-tp1", "gpu-mailbox", emulated=["gpu-tp1", "gpu-mailbox"])
@pytest.mark.usefixtures("no_warm_up", "one_room")
def test_the_plan_counts_where_graphs_are_interrupted(model, setup):
    with start(model, prefix_reuse=False, prefill_chunk=384, **setup) as core:
        for shape in medium_shapes(384):
            generate(core, PROMPT[: shape.width], 1)
        worker = core._ranks.worker
        recordings = worker.runner._replay.__self__._recordings.values()
        counted = count_interruptions(worker.assembly.model, core.settings.tp, 384)
        assert sum(len(recording.steps) // 2 for recording in recordings) == counted > 0


@pytest.mark.parametrize("experts", [0, 4])
@setups(*GPUS[:3])
def test_every_width_in_any_order_between_longer_pieces(tmp_path, setup, experts, replays):
    model = tiny_models.write_qwen(tmp_path, experts=experts)
    widths = [129, 160, 161, 209, 256, 257, 383, 385, 512]
    lengths = [before + width for before in (0, 2048, 1024) for width in widths]
    settings = {"prefill_precision": "int8", "kv_dtype": "int8", "max_context": 4096}
    read = functools.partial(last_rows, model, lengths, **settings)
    replayed = read(**setup)
    assert len(replays) == 1 + len(lengths)  # One is the warm-up's.
    assert torch.equal(replayed, read(**setup, cuda_graph=False))
    assert max(map(error, replayed, read(device="cpu"))) < (0.1 if experts else 0.05)


@pytest.mark.parametrize("spec", ["mtp", "dflash2"])
@setups(*GPUS[:3])
def test_drafters_get_the_features_of_a_replayed_piece(capy_tiny, setup, spec, replays):
    case = text_cases()["needle_1k_think"]
    drafter = {"drafter": str(capy_tiny / spec)} if spec == "dflash2" else {}
    settings = {"spec": spec, "ngram_draft_tokens": 0, "max_context": 2048, **drafter, **setup}
    accepted = []
    for chunk in (384, 2048):
        with start(capy_tiny / "model", prefill_chunk=chunk, **settings) as core:
            reply = generate(core, case["prompt_ids"], len(case["greedy_ids"]))
        assert reply.tokens == case["greedy_ids"]
        accepted.append(reply.outcome.accepted)
    assert replays.count(384) >= 3  # One is the warm-up's.
    assert accepted[0] >= 0.9 * accepted[1] > 0
