"""Two ranks whose cards round differently still choose the same tokens."""

import functools
import importlib.util
import os
import sys

import pytest

from capyflash.device.devices import Device
from capyflash.errors import EngineError
from capyflash.executor import sampler
from capyflash.model import dflash, experts, mtp
from capyflash.ranks import peer
from tests import tiny_models
from tests.capy_tiny import drafted_cases, text_cases
from tests.driver import GPU_SETUPS, generate, setups, start, submit


@pytest.fixture
def in_rank_one(monkeypatch):
    """Has rank 1 call a function before anything else."""

    def arrange(prepare):
        spawn = peer.spawn

        def prepared(target, *args, **options):
            return spawn(functools.partial(call_after, prepare, target), *args, **options)

        monkeypatch.setattr(peer, "spawn", prepared)

    return arrange


def call_after(prepare, target, *args):
    prepare()
    target(*args)


def spoil_choices(admitted):
    """All that a rank works out for itself comes out otherwise, as it might on another card."""
    pick, select, scores = sampler.pick, dflash.Selector, experts.linear_logits

    def other_pick(candidates, draws, out):
        pick(candidates, draws, out)
        out.add_(1)

    sampler.pick = mtp.pick = other_pick
    dflash.Selector = lambda hidden, *codebooks: select(-9 * hidden, *codebooks)
    experts.linear_logits = lambda x, router: -scores(x, router)
    if admitted:
        setattr(Device, "arithmetic", property(lambda _: "other", lambda *_: None))  # noqa: B010


@setups("cpu-tp2", "gpu-peer", "gpu-mailbox", "gpu-nccl")
def test_a_rank_that_would_choose_otherwise_follows_rank_zero(
    capy_tiny, tmp_path, in_rank_one, setup
):
    moe, long_prompt = tiny_models.write_qwen(tmp_path, experts=7), [*range(150)] * 2
    with start(moe, spec="mtp", device=setup.get("device", 0)) as core:
        alone = generate(core, long_prompt, 1, top_logprobs=1).logprobs[0].chosen
    in_rank_one(functools.partial(spoil_choices, admitted=True))
    with start(moe, spec="mtp", **setup) as core:
        reply = generate(core, long_prompt, 8, top_logprobs=1)
        # The prefill's last token, and the same token in a round.
        assert reply.logprobs[0].chosen == pytest.approx(alone, abs=0.1)
        again = generate(core, long_prompt + reply.tokens[:1], 1, top_logprobs=1)
        assert again.logprobs[0].chosen == pytest.approx(reply.logprobs[1].chosen, abs=0.1)

    case = text_cases()["repeat_noise"]
    with start(
        capy_tiny / "model",
        spec="dflash2",
        draft_tree=9,
        drafter=str(capy_tiny / "dflash2"),
        **setup,
    ) as core:
        reply = generate(core, case["prompt_ids"], len(case["greedy_ids"]))
    assert reply.tokens == case["greedy_ids"] and reply.outcome.accepted


@setups("cpu-tp2", "gpu-mailbox")
def test_a_disagreement_is_an_error_and_not_text(tmp_path, in_rank_one, setup):
    model = tiny_models.write_qwen(tmp_path)
    in_rank_one(functools.partial(spoil_choices, admitted=False))
    reply = None
    with pytest.raises(EngineError, match="chose different tokens"), start(model, **setup) as core:
        reply = submit(core, [1, 2, 3], 8)
        reply.wait()
    assert reply is None or not reply.tokens  # A GPU notices in its warm-up.


def load_other_build(path):
    # The whole card against a half, since cuBLAS gives wrong products on shares such as 30 or 70.
    os.environ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = "100"
    spec = importlib.util.spec_from_file_location("capyflash._C", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["gpu-mailbox", "gpu-nccl"])
@pytest.mark.parametrize("spec", ["off", "mtp", "dflash", "dflash2"])
def test_one_rank_of_each_build_gives_the_answers(capy_tiny, in_rank_one, spec, link):
    other = os.environ.get("CAPYFLASH_OTHER_BUILD") or pytest.skip("no CAPYFLASH_OTHER_BUILD")
    in_rank_one(functools.partial(load_other_build, other))
    drafter = {"drafter": str(capy_tiny / spec)} if spec.startswith("dflash") else {}
    settings = {"spec": spec, "max_context": 8448, **drafter, **GPU_SETUPS[link]}
    with start(capy_tiny / "model", **settings) as core:
        print(kinds := [budget.arithmetic for budget in core.budgets])
        assert kinds[0].split(", ")[-1] != kinds[1].split(", ")[-1]
        for case in drafted_cases(10_000).values():
            reply = generate(core, case["prompt_ids"], len(case["greedy_ids"]))
            assert reply.tokens == case["greedy_ids"], case["name"]
