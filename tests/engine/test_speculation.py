"""Speculation never changes the text, and the drafts themselves are right."""

import itertools
import json

import pytest

from capyflash.engine.request import FinishReason, Thinking
from capyflash.errors import ModelError, SettingsError
from capyflash.runtime.sampling import Sampling
from tests import tiny_models
from tests.capy_tiny import STOP_TOKENS, drafted_cases, text_cases
from tests.driver import generate, on_gpu, setups, start, submit

DRAFTERS = ("mtp", "dflash", "dflash2")
TWO_RANK_CASES = (
    "repeat_noise",
    "repeat_think",
    "repeat_unicode",
    "needle_1k_think",
    "tool_weather",
    "tool_weather_result_think",
)
SAMPLED = Sampling(temperature=1.0, top_p=0.95, presence_penalty=0.5, frequency_penalty=0.1, seed=5)


@pytest.fixture(scope="module")
def cases():
    return text_cases()


def drafting(capy_tiny, spec, **settings):
    folder = {"drafter": str(capy_tiny / spec)} if spec.startswith("dflash") else {}
    return {"spec": spec, **folder, **settings}


def record_rounds(core):
    """The inputs of every later step of a lone request, and how many of them were kept."""
    settle, kept = core._scheduler._settle, []

    def recording_settle(sequence, row, columns, path, forced):
        kept.append((columns.tokens[1:], len(path)))
        settle(sequence, row, columns, path, forced)

    core._scheduler._settle = recording_settle
    return kept


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-peer", "gpu-mailbox")
@pytest.mark.parametrize("spec", DRAFTERS)
def test_drafts_are_those_of_the_reference(capy_tiny, spec, setup):
    # On a CPU the long prompts only take time: 1k is already far past DFlash's window.
    chosen = drafted_cases(10_000 if on_gpu(setup) else 2048)
    if "tp" in setup and not on_gpu(setup):
        chosen = {name: chosen[name] for name in TWO_RANK_CASES}
    tokens = rounds = expected_rounds = 0
    with start(capy_tiny / "model", max_context=8448, **drafting(capy_tiny, spec), **setup) as core:
        recorded = record_rounds(core)
        for case in chosen.values():
            recorded.clear()
            outcome = generate(core, case["prompt_ids"], None, stop_tokens=STOP_TOKENS).outcome
            expected = case["speculative"][spec]
            assert outcome.token_ids == case["greedy_ids"], case["name"]
            assert outcome.rounds == len(recorded)
            tokens += len(outcome.token_ids) - 1
            rounds += outcome.rounds
            expected_rounds += len(expected["round_tokens"])
            if not on_gpu(setup):
                assert recorded[0][0] == expected["first_draft_ids"], case["name"]
                assert [kept for _, kept in recorded] == expected["round_tokens"], case["name"]
    print(f"{tokens / rounds:.3f} tokens a round; the reference has {tokens / expected_rounds:.3f}")
    assert expected_rounds / rounds == pytest.approx(1, abs=0.05)


@setups("cpu-tp1", "cpu-tp2")
@pytest.mark.parametrize("name", ["dense-groupwise", "dense-nvfp4"])
def test_mtp_rounds_of_ninfer_files(third_party, name, setup):
    expected = json.loads((third_party / f"ninfer/{name}.expected.json").read_text())
    assert expected["cases"]
    with start(third_party / f"ninfer/{name}.ninfer", spec="mtp", **setup) as core:
        recorded = record_rounds(core)
        for case in expected["cases"]:
            recorded.clear()
            reply = generate(core, case["prompt_ids"], len(case["greedy_ids"]) + 8)
            assert reply.tokens[:-8] == case["greedy_ids"]
            rounds = [(r["draft_ids"], r["accepted"] + 1) for r in case["mtp_rounds"]]
            assert recorded[: len(rounds)] == rounds


@setups("gpu-tp1", emulated=["gpu-tp1"])
def test_the_kernels_make_the_same_mtp_drafts(third_party, setup):
    cases = json.loads((third_party / "ninfer/dense-groupwise.expected.json").read_text())["cases"]
    with start(
        third_party / "ninfer/dense-groupwise.ninfer", spec="mtp", max_context=64, **setup
    ) as core:
        recorded = record_rounds(core)
        generate(core, cases[0]["prompt_ids"], len(cases[0]["greedy_ids"]) + 8)
    rounds = [(r["draft_ids"], r["accepted"] + 1) for r in cases[0]["mtp_rounds"]]
    assert recorded[: len(rounds)] == rounds


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox", emulated=["gpu-tp1"])
def test_drafting_for_a_mixture_of_experts(tmp_path, setup):
    model = tiny_models.write_qwen(tmp_path / "model", experts=7)
    drafters = {"mtp": {}}
    if "tp" not in setup:
        drafters["dflash2"] = {"drafter": str(tiny_models.write_dflash2(tmp_path / "drafter"))}

    def reply(**settings):
        with start(model, max_context=64, **settings, **setup) as core:
            return generate(core, [5, 6, 7], 8, sampling=SAMPLED, top_logprobs=1)

    plain = reply()
    for spec, settings in drafters.items():
        drafted = reply(spec=spec, **settings)
        assert drafted.tokens == plain.tokens and drafted.outcome.drafted
        assert drafted.logprobs == plain.logprobs or not on_gpu(setup)


def mixed_requests(core, cases, length, together):
    """Long sampled stories, and replies that are cut in every way that a round can be."""
    budget = cases["arith_budget"]
    wrap_up = tuple(budget["greedy_ids"][8 : budget["greedy_ids"].index(1925) + 2])
    thinking = Thinking(1925, budget=8, wrap_up=wrap_up)
    wide = Sampling(temperature=1.2, top_k=500, repetition_penalty=1.1, seed=9)
    requests = [
        ("story_a", length, {"sampling": SAMPLED}),
        ("story_b_think", length // 2, {"sampling": Sampling(temperature=0.8, seed=2**63)}),
        ("story_c_system", 14, {"sampling": wide}),
        ("repeat_noise", 43, {}),
        ("repeat_noise", None, {"stop_after": 19}),
        ("arith_budget", None, {"thinking": thinking, "stop_tokens": STOP_TOKENS}),
    ]
    replies = []
    for name, max_new, fields in requests:
        replies.append(submit(core, cases[name]["prompt_ids"], max_new, **fields))
        if not together:
            replies[-1].wait()
    outcomes = [reply.wait().outcome for reply in replies]
    assert outcomes[-1].token_ids == budget["greedy_ids"]
    assert (outcomes[-2].finish_reason, len(outcomes[-2].token_ids)) == ("stop-string", 19)
    return outcomes


VARIANTS = [
    ("off", {}),
    ("mtp", {"draft_tokens": 1}),
    ("mtp", {"draft_tree": 15, "lm_head_draft": True, "ngram_draft_tokens": 15}),
    ("dflash", {"draft_tokens": 15, "ngram_draft_tokens": 7}),
    ("dflash2", {"draft_tree": 11, "lm_head_draft": True}),
    ("auto", {}),
    ("off", {"ngram_draft_tokens": 40}),
    ("dflash2", {}),
]


@setups()
def test_text_is_that_of_plain_decoding(capy_tiny, cases, setup):
    # Two ranks are slow on two cores, so there they run fewer and shorter variants, as batches.
    slow = "tp" in setup and not on_gpu(setup)
    variants, length = (VARIANTS[2:5], 120) if slow else (VARIANTS, 200)
    batching = itertools.cycle((True,) if slow else (True, False))
    room = {"max_concurrency": 6, "kv_capacity": 8192}
    with start(capy_tiny / "model", **room, **setup) as core:
        plain = mixed_requests(core, cases, length, together=slow)
    assert plain[0].token_ids[:100] != cases["story_a"]["greedy_ids"][:100]
    for (spec, settings), together in zip(variants, batching, strict=False):
        settings = drafting(capy_tiny, spec, **room, **settings)
        with start(capy_tiny / "model", **settings, **setup) as core:
            outcomes = mixed_requests(core, cases, length, together)
        assert [o.token_ids for o in outcomes] == [o.token_ids for o in plain], settings
        assert [o.finish_reason for o in outcomes] == [o.finish_reason for o in plain]
        assert bool(outcomes[3].accepted) == (spec != "off" or "ngram_draft_tokens" in settings)
        if spec != "off":
            assert outcomes[0].accepted > 50, "sampled drafts must share the target's noise"


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
def test_stored_drafter_and_proposal_head(capy_ninfer, cases, setup):
    case = cases["repeat_think"]
    with start(capy_ninfer, spec="auto", lm_head_draft=True, **setup) as core:
        outcome = generate(core, case["prompt_ids"], None, stop_tokens=STOP_TOKENS).outcome
        assert core.drafter == "dflash2"
    assert outcome.token_ids == case["greedy_ids"] and outcome.accepted > 10


@setups("cpu-tp1", "gpu-tp1")
def test_a_round_stops_at_the_end_of_the_context(tmp_path, setup):
    model, prompt, outcomes = tiny_models.write_qwen(tmp_path), [5, 6, 7, 8] * 12, []
    for settings in ({}, {"spec": "mtp", "ngram_draft_tokens": 31}):
        with start(model, max_context=64, **settings, **setup) as core:
            outcomes.append(generate(core, prompt, 100, sampling=SAMPLED).outcome)
    assert outcomes[0].token_ids == outcomes[1].token_ids and outcomes[1].drafted
    assert len(outcomes[1].token_ids) == 16
    assert outcomes[1].finish_reason is FinishReason.CONTEXT_CAPACITY


def test_a_drafter_that_is_absent_or_foreign_stops_the_start(capy_tiny, tmp_path):
    with pytest.raises(SettingsError, match=r"no dflash2 drafter.*--drafter"):
        start(capy_tiny / "model", device="cpu", spec="dflash2")
    with pytest.raises(ModelError, match=r"drafter's .* does not fit"):
        start(tiny_models.write_qwen(tmp_path), device="cpu", **drafting(capy_tiny, "dflash"))
