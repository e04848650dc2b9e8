"""Masks, penalties and log-probabilities inside the round, against a plain sampler."""

import json
import threading
import time

import pytest
import torch

from capyflash.engine import guide
from capyflash.engine.request import Request, Thinking
from capyflash.errors import RequestError
from capyflash.frontend.options import Options, OutputFormat
from capyflash.ops.rule import Rule
from capyflash.runtime.messages import Plan
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Sampling
from tests.capy_tiny import STOP_TOKENS, TOKEN_COUNT, text_cases
from tests.driver import Recorder, as_row, generate, on_gpu, setups, start, submit
from tests.engine.simulation import TURN, Simulation
from tests.frontend.loading import chat, load_frontend

STORY = text_cases()["story_a"]["prompt_ids"]
SCHEMA = {
    "type": "object",
    "properties": {
        "once_upon_a_time_there_was": {"type": "string", "maxLength": 50},
        "n": {"enum": [1, 2]},
    },
    "required": ["once_upon_a_time_there_was", "n"],
    "additionalProperties": False,
}


class Rotating:
    """Bans a fifth of the tokens, and which fifth depends on every token so far."""

    reversible = True

    def __init__(self, hook=lambda heard: None):
        self.heard, self._hook = [], hook

    def allows(self):
        return (torch.arange(TOKEN_COUNT) + sum(self.heard)) % 5 > 0

    def allowed(self):
        self._hook(self.heard)
        bits = torch.nn.functional.pad(self.allows(), (0, -TOKEN_COUNT % 8)).view(-1, 8)
        return bytes((bits << torch.arange(8)).sum(1).tolist())

    def certain(self):
        return []

    def advance(self, token):
        self.heard.append(token)

    def retreat(self):
        self.heard.pop()


def expected_token(logprobs, history, sampling, allowed, window):
    """Sorts the whole row. Its log-probabilities will do wherever a shift of the logits would."""
    logits, outputs = logprobs.double(), history[max(len(STORY), len(history) - window) :]
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    counts = torch.tensor(outputs, dtype=torch.int64).bincount(minlength=TOKEN_COUNT)
    logits -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
    values, ids = logits.masked_fill(~allowed, -torch.inf).sort(descending=True)
    scaled = values[: sampling.top_k] / sampling.temperature
    chances = scaled.softmax(0)
    kept = int((chances.cumsum(0) - chances < sampling.top_p).sum())
    noise = Rule(seed=sampling.seed).noise(ids[:kept], len(history))
    return int(ids[(scaled[:kept] + noise).argmax()])


def constraint_of(frontend, kind, definition):
    """As a request gets it."""
    options = Options(thinking=False, output_format=OutputFormat(kind, definition))
    return frontend.constraint(frontend.prepare(chat("Hi"), options))


def drafters(capy_tiny):
    yield {"spec": "mtp", "draft_tree": 9}
    yield {"spec": "dflash2", "drafter": str(capy_tiny / "dflash2"), "draft_tree": 15}
    yield {"spec": "dflash", "drafter": str(capy_tiny / "dflash"), "ngram_draft_tokens": 9}


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-peer", "gpu-mailbox", "gpu-nccl")
def test_every_kind_of_draw_is_the_oracles_with_every_drafter(capy_tiny, setup):
    penalties = {
        "presence_penalty": 0.7,
        "frequency_penalty": 0.4,
        "logit_bias": {5: 9.0, 1500: 11.0},
    }
    requests = [
        (Sampling(temperature=1.5, top_k=30, top_p=0.98, seed=1, **penalties), 4, True),
        (Sampling(temperature=2.5, top_k=300, top_p=0.9, seed=2, **penalties), None, True),
        (Sampling(temperature=2.0, top_k=10**6, seed=3), None, False),
    ]

    def replies(core, top):
        started = [
            submit(
                core,
                STORY,
                24,
                sampling=sampling,
                penalty_window=window,
                top_logprobs=top,
                constraint=Rotating() if masked else None,
            )
            for sampling, window, masked in requests
        ]
        return [reply.wait() for reply in started]

    room = {
        "max_concurrency": 3,
        "max_context": 64,
        "kv_capacity": 256,
        "prefix_reuse": False,
        **setup,
    }
    with start(capy_tiny / "model", **room) as core:
        plain = replies(core, TOKEN_COUNT)
    for reply, (sampling, window, masked) in zip(plain, requests, strict=True):
        mask = Rotating()
        for token, logprobs in zip(reply.tokens, reply.logprobs, strict=True):
            allowed = mask.allows() | (not masked)
            assert token == expected_token(
                as_row(logprobs), STORY + mask.heard, sampling, allowed, window or 99
            )
            mask.advance(token)

    slow = "tp" in setup and not on_gpu(setup)
    for settings in [*drafters(capy_tiny)][: 1 if slow else None]:
        with start(capy_tiny / "model", **settings, **room) as core:
            drafted = replies(core, 3)
        assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
        assert drafted[0].outcome.accepted
        for ours, whole in zip(drafted[1].logprobs, plain[1].logprobs, strict=True):
            assert [token for token, _ in ours.top] == [token for token, _ in whole.top[:3]]
            assert (ours.chosen, ours.top[2][1]) == pytest.approx(
                (whole.chosen, whole.top[2][1]), abs=2e-4
            )


@setups("cpu-tp1", "gpu-tp1")
def test_the_repetition_penalty_sees_the_prompt_within_its_window(capy_tiny, setup):
    harsh = Sampling(repetition_penalty=1e3)
    with start(capy_tiny / "model", spec="mtp", draft_tree=7, **setup) as core:
        everything, recent = (
            generate(core, STORY, 40, sampling=harsh, penalty_window=w).tokens for w in (None, 6)
        )
    assert len({*everything}) == 40 and not {*everything} & {*STORY}
    text = STORY + recent
    assert all(text[at] not in text[at - 6 : at] for at in range(len(STORY), len(text)))
    assert len({*recent}) < 40


@setups("cpu-tp1", "gpu-tp1")
def test_a_temperature_too_small_for_float32_is_greedy(capy_tiny, setup):
    with start(capy_tiny / "model", **setup) as core:
        reply = generate(core, STORY, 5, sampling=Sampling(temperature=1e-50, top_k=10**6))
    assert reply.tokens == text_cases()["story_a"]["greedy_ids"][:5]


@setups("cpu-tp1", "gpu-tp1")
def test_forced_and_early_stop_tokens_with_drafts(capy_tiny, setup):
    prompt, replies = text_cases()["hello"]["prompt_ids"], []
    closing = Thinking(close=7, close_on_stop=(8, 7, 9))
    for settings in ({}, {"spec": "mtp", "draft_tree": 15}):
        with start(capy_tiny / "model", prefix_reuse=False, **settings, **setup) as core:
            usual = generate(core, prompt, 30, stop_tokens=STOP_TOKENS).tokens
            longer = generate(core, prompt, 30, stop_tokens=STOP_TOKENS, min_new=15).tokens
            closed = generate(
                core, prompt, 15, stop_tokens=STOP_TOKENS, thinking=closing, top_logprobs=0
            )
            whole = generate(
                core,
                prompt,
                15,
                stop_tokens=STOP_TOKENS,
                thinking=closing,
                top_logprobs=TOKEN_COUNT,
            )
        assert len(usual) < 15 <= len(longer) and not STOP_TOKENS & {*longer[:15]}
        assert closed.tokens[: len(usual) + 2] == [*usual[:-1], 8, 7, 9]
        chosen = [[logprobs.chosen for logprobs in reply.logprobs] for reply in (closed, whole)]
        assert chosen[0] == pytest.approx(chosen[1], abs=1e-4)
        replies.append((longer, closed.tokens))
    assert replies[0] == replies[1]


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
def test_a_grammars_certain_tokens_are_drafts(capy_tiny, setup):
    frontend, outcomes = load_frontend(capy_tiny / "model"), []
    for settings in ({}, {"ngram_draft_tokens": 15}, {"spec": "mtp", "draft_tree": 15}):
        with start(capy_tiny / "model", **settings, **setup) as core:
            fields = {"sampling": Sampling(temperature=1.0, seed=4), "stop_tokens": STOP_TOKENS}
            constraint = constraint_of(frontend, "json", SCHEMA)
            outcomes.append(generate(core, STORY, 99, constraint=constraint, **fields).outcome)
    plain, *drafted = outcomes
    answer = json.loads(frontend.tokenizer.decode(plain.token_ids[:-1]))
    assert answer.keys() == SCHEMA["properties"].keys()
    assert all(o.token_ids == plain.token_ids and o.rounds <= plain.rounds - 8 for o in drafted)


@pytest.mark.parametrize("limit", ['stop="."', "max_tokens=9"])
def test_a_grammar_that_cannot_roll_back_gives_the_same_text_with_drafts(capy_tiny, limit):
    frontend, replies = load_frontend(capy_tiny / "model"), []
    grammar = f'start: text " The end"\ntext[{limit}]: /[A-Za-z ,]*/'
    for settings in ({}, {"spec": "mtp", "draft_tree": 7}):
        with start(capy_tiny / "model", device="cpu", **settings) as core:
            constraint = constraint_of(frontend, "grammar", grammar)
            replies.append(
                generate(core, STORY, 30, constraint=constraint, stop_tokens=STOP_TOKENS).tokens
            )
    assert replies[0] == replies[1] and not constraint.reversible


def test_a_draft_that_is_too_much_for_a_grammar_does_not_end_the_reply(capy_tiny):
    frontend, ways = load_frontend(capy_tiny / "model"), range(2100)  # A parser's row holds 2,000.
    rules = "\n".join(f'r{n}: "<{n}>" | "<{n}>" r{n}' for n in ways)
    grammar = f'start: "ok" | "a b c d" ({" | ".join(f"r{n}" for n in ways)})\n{rules}'
    constraint, drafts = constraint_of(frontend, "grammar", grammar), frontend.encode("a b c d")
    before = constraint.allowed()
    for token in drafts:
        constraint.advance(token)
    with pytest.raises(RequestError, match="cannot be enforced"):
        constraint.allowed()
    for _ in drafts:
        constraint.retreat()
    assert constraint.allowed() == before


@setups("cpu-tp1", "gpu-mailbox")
def test_a_constraint_that_stalls_or_fails_holds_up_no_other_request(capy_tiny, setup, monkeypatch):
    released = threading.Event()

    def stall(heard):
        if len(heard) >= 4:
            assert released.wait(120)

    def fail(heard):
        if len(heard) >= 4:
            raise RequestError("out of fuel")

    monkeypatch.setattr(guide, "LIMIT_SECONDS", 120)
    settings = {
        "spec": "mtp",
        "draft_tree": 7,
        "max_concurrency": 3,
        "max_context": 128,
        "kv_capacity": 512,
    }
    with start(capy_tiny / "model", prefix_reuse=False, **settings, **setup) as core:
        expected = generate(core, STORY, 30, constraint=Rotating()).tokens
        stalled, failing = (
            submit(core, STORY, 30, constraint=Rotating(hook)) for hook in (stall, fail)
        )
        assert stalled.started.wait(60) and len(generate(core, STORY, 60).tokens) == 60
        with pytest.raises(RequestError, match="out of fuel"):
            failing.wait()
        assert len(stalled.tokens) <= 4
        released.set()
        assert stalled.wait().tokens == expected
        dawdling = Rotating(lambda heard: time.sleep(0.15 * (len(heard) % 7 == 3)))
        assert generate(core, STORY, 30, constraint=dawdling).tokens == expected

        released.clear()
        monkeypatch.setattr(guide, "LIMIT_SECONDS", 0.5)
        with pytest.raises(RequestError, match="took over"):
            generate(core, STORY, 30, constraint=Rotating(stall))
        released.set()
        with pytest.raises(RequestError, match="allows no token"):
            generate(core, STORY, 30, stop_tokens=frozenset(range(TOKEN_COUNT)), min_new=2)


def test_a_constraint_that_slows_down_little_by_little_is_left_behind():
    simulation = Simulation(Plan(8, 256), max_concurrency=2)
    finish = simulation.ranks.finish
    simulation.ranks.finish = lambda: time.sleep(0.01) or finish()
    slowing = Rotating(lambda heard: time.sleep(0.004 * len(heard)))
    guided, plain = (
        simulation.submit(Request([5], Recorder(), max_new=50, constraint=constraint))
        for constraint in (slowing, None)
    )
    while not plain.done:
        simulation.scheduler.step()
    assert len(guided.outcome.token_ids) < 35


def pass_a_stalled_first_mask(simulation, prompt_of, **fields):
    """The outcome of a plain request, which must end while an earlier one still lacks its mask."""
    released = threading.Event()
    stalled, plain = (
        simulation.submit(
            Request(prompt_of(token), Recorder(), max_new=3, constraint=constraint, **fields)
        )
        for token, constraint in ((6, Rotating(lambda _: released.wait(60))), (7, None))
    )
    while not plain.done:
        simulation.scheduler.step()
    released.set()
    simulation.drain()
    assert len(stalled.request.listener.wait().tokens) == 3
    return plain.outcome


@pytest.mark.parametrize(("head_length", "cached"), [(600, 512), (100, 0)])
def test_a_stalled_first_mask_holds_up_no_prompt_with_the_same_head(head_length, cached):
    simulation = Simulation(Plan(40, 1024, 8), max_concurrency=2, prefill_chunk=128)
    head = [*[5] * head_length, TURN]
    outcome = pass_a_stalled_first_mask(simulation, lambda token: head + [token] * 20)
    assert outcome.cached_tokens >= cached


def test_a_stalled_first_mask_holds_up_no_other_prompt_with_a_picture():
    simulation = Simulation(Plan(8, 256), max_concurrency=2)
    pictures = (Picture(1, 1, 1, bytes(3 * 32 * 32)),)
    outcome = pass_a_stalled_first_mask(simulation, lambda token: [token] * 9, pictures=pictures)
    assert len(outcome.token_ids) == 3
