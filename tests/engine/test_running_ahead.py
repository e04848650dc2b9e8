"""A lone plain reply's next round starts before the host has read its last. That changes no bit."""

import random
import time

import pytest

from capyflash.engine.jobs import Slice
from capyflash.engine.request import FinishReason, Request, Thinking
from capyflash.errors import RequestError
from capyflash.runtime import messages as m
from capyflash.runtime.sampling import Sampling
from tests.capy_tiny import STOP_TOKENS, text_cases
from tests.driver import Recorder, generate, setups, start, submit
from tests.engine.simulation import TURN, Simulation, reply_to
from tests.engine.test_constraints import STORY, Rotating


def test_an_undisturbed_reply_runs_ahead_across_pages_and_wastes_no_pass():
    simulation, prompt = Simulation(m.Plan(4, 256), kv_lease_window=1), [5] * 60
    reply = simulation.submit(Request(prompt, Recorder()))
    simulation.drain()
    assert reply.request.listener.wait().tokens == reply_to(prompt, 196)
    assert (simulation.ranks.rounds, simulation.ranks.ran_ahead) == (195, 194)


def test_no_pass_is_under_way_when_a_file_job_has_its_turn():
    simulation = Simulation(m.Plan(4, 256))
    simulation.allocator.jobs.start(iter([Slice.WORKED]))
    simulation.submit(Request([5], Recorder(), max_new=9))
    simulation.drain()
    assert (simulation.ranks.rounds, simulation.ranks.ran_ahead) == (8, 0)


@pytest.mark.parametrize("seed", range(4))
def test_stops_arrivals_and_cancellations_leave_the_right_states(seed):
    rng, sequences = random.Random(seed), []
    simulation = Simulation(m.Plan(10, 640, 4), max_concurrency=2, kv_lease_window=1)
    while len(sequences) < 100:
        if simulation.scheduler.idle or rng.random() < 0.01:
            history = [*sequences[-1].tokens] if sequences and rng.random() < 0.8 else []
            prompt = [*history * (len(history) < 500), TURN, *rng.choices(range(2, 1000), k=9)]
            stops = frozenset(rng.sample(range(2, 1002), 10))
            sequences.append(simulation.submit(Request(prompt, Recorder(), stop_tokens=stops)))
        if rng.random() < 0.005:
            sequences[-1].finish(FinishReason.CANCELLED)
        simulation.scheduler.step()
    simulation.drain()
    for sequence in sequences:
        tokens = sequence.request.listener.wait().tokens
        assert tokens == reply_to(sequence.request.prompt, len(tokens))
    assert simulation.ranks.ran_ahead > 500
    assert sum(s.outcome.cached_tokens == s.prompt_length - 11 for s in sequences) > 10


class DeadEnd(Rotating):
    def allows(self):
        return super().allows() & (len(self.heard) < 3)


def eventful_replies(core):
    """Each is cut short or sent another way just after the ranks have run ahead."""
    hello, story = text_cases()["hello"]["prompt_ids"], text_cases()["story_a"]["greedy_ids"]
    sampling = Sampling(temperature=1.5, seed=1, frequency_penalty=0.5, repetition_penalty=1.2)
    common = {"sampling": sampling, "penalty_window": 6, "top_logprobs": 2}

    stopped = generate(core, STORY, 40, stop_after=19)
    resumed = generate(core, STORY + stopped.tokens, 3, top_logprobs=2)
    assert resumed.outcome.cached_tokens == len(STORY) + 18
    assert stopped.tokens + resumed.tokens == story[:22]

    closing = Thinking(close=7, close_on_stop=(8, 7, 9))
    closed = generate(core, hello, 15, stop_tokens=STOP_TOKENS, thinking=closing, top_logprobs=2)
    budget = Thinking(close=7, budget=3, wrap_up=(8, 7))
    wrapped = generate(core, STORY, 10, thinking=budget, **common)
    assert 8 in closed.tokens and wrapped.tokens[3:5] == [8, 7]

    late = Rotating(lambda heard: time.sleep(0.5 * (len(heard) == 4)))
    masked = generate(core, STORY, 9, constraint=late, **common)

    with pytest.raises(RequestError, match="allows no token"):
        generate(core, STORY, 9, constraint=DeadEnd())

    interrupted, passing = Recorder(), []

    def interrupt(token, logprobs):
        Recorder.token(interrupted, token, logprobs)
        if len(interrupted.tokens) == 3:
            passing.append(submit(core, hello, 3, **common))

    interrupted.token = interrupt
    core.submit(Request(STORY, interrupted, max_new=12, **common))
    replies = (resumed, closed, wrapped, masked, interrupted.wait(), passing[0].wait())
    return [(reply.tokens, reply.logprobs) for reply in replies]


@setups(emulated=("gpu-tp1",))
def test_replies_have_the_bits_that_they_have_without_it(capy_tiny, setup):
    replies, under_way = [], []
    room = {"max_concurrency": 2, "max_context": 64, "kv_capacity": 512}
    for runs_ahead in (False, True):
        with start(capy_tiny / "model", gdn_state_fp16=True, **room, **setup) as core:
            ranks, steps = core._ranks, []
            ranks.run = lambda step, run=ranks.run, steps=steps: steps.append(step) or run(step)
            ranks.is_asynchronous = runs_ahead  # The CPU can too, though it gains nothing.
            replies.append(eventful_replies(core))
        under_way.append(sum(isinstance(step, m.Round) and step.is_under_way for step in steps))
    assert replies[0] == replies[1]
    assert under_way[0] == 0 and under_way[1] > 20
