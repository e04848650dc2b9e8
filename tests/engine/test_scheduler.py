"""The scheduler and the prefix cache on simulated ranks."""

import random

import pytest

from capyflash.engine.draft_policy import Acceptance, DraftPolicy
from capyflash.engine.ngram import NgramIndex
from capyflash.engine.request import FinishReason, Request
from capyflash.runtime import messages as m
from tests.driver import Recorder
from tests.engine.simulation import TURN, Simulation, reply_to


def turn(rng, length):
    return [TURN, *rng.choices(range(2, 1000), k=length)]


def ask(simulation, prompt, length=20):
    recorder = Recorder()
    simulation.submit(Request(prompt, recorder, max_new=length))
    simulation.drain()
    assert recorder.wait().tokens == reply_to(prompt, length)
    return recorder.outcome


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_gets_right_answers_and_leaks_nothing(seed):
    rng = random.Random(seed)
    pages, max_sequences = rng.choice((10, 14, 30)), rng.choice((2, 4, 7))
    tiers = (rng.choice((0, 1, 4)), rng.choice((0, 2, 6)), rng.choice((0, 3, 40)))
    simulation = Simulation(
        m.Plan(pages, 640, *tiers),
        max_concurrency=max_sequences,
        prefill_chunk=128,
        kv_lease_window=rng.choice((1, 1, 100, 0)),
        spec=rng.choice(("off", "mtp", "auto")),
        ngram_draft_tokens=rng.choice((0, 9)),
    )
    histories, sequences = [turn(rng, rng.randrange(200)) for _ in range(3)], []
    while len(sequences) < 400:
        if len(simulation.scheduler.waiting) < 3 and rng.random() < 0.3:
            history = rng.choice(histories[:3] + histories[-6:])
            prompt = [*history, *turn(rng, rng.randrange(70)), TURN, 5][
                : rng.choice((639, 639, 64, 129))
            ]
            length = rng.choice((0, 1, 5, 30, 30, 150))
            sequences.append(simulation.submit(Request(prompt, Recorder(), max_new=length)))
            histories.append(prompt + reply_to(prompt, length) * rng.randrange(2))
        if sequences and rng.random() < 0.02:
            rng.choice(sequences[-6:]).finish(FinishReason.CANCELLED)
        simulation.scheduler.step()
    simulation.drain()

    for sequence in sequences:
        outcome = sequence.request.listener.wait().outcome
        assert outcome.token_ids == reply_to(sequence.request.prompt, len(outcome.token_ids))
        assert outcome.finish_reason == "cancelled" or len(outcome.token_ids) == sequence.limit
    cache = simulation.allocator.cache
    assert any(s.outcome.cached_tokens for s in sequences) == bool(cache.capacity)
    for snapshot in list(cache.snapshots):
        cache.drop(snapshot)
    free = (*cache.free_states.values(), *reversed(cache.pool.free.values()))
    assert [sorted(rows) for rows in free] == [list(range(n)) for n in (*tiers, pages)]
    assert cache.pool.available == pages and not simulation.ranks.swapped
    assert sorted(simulation.allocator.free_seq_ids) == list(range(max_sequences))


def test_replies_that_outgrow_the_pool_take_turns():
    simulation = Simulation(m.Plan(8, 512), max_concurrency=3, kv_lease_window=1)
    requests = [Request([2 + n] * 50, Recorder()) for n in range(3)]
    for request in requests:
        simulation.submit(request)
    simulation.drain()
    assert simulation.ranks.swaps and simulation.ranks.prefilled == 150
    assert all(r.listener.wait().tokens == reply_to(r.prompt, 462) for r in requests)


def test_a_short_prompt_passes_a_long_one_but_cannot_starve_it(monkeypatch):
    rng = random.Random(0)
    simulation = Simulation(m.Plan(400, 16384, 8), False, max_concurrency=3, prefill_chunk=256)
    monkeypatch.setattr("time.perf_counter", lambda: simulation.ranks.prefilled)  # a token a second
    long = simulation.submit(Request(turn(rng, 8000), Recorder(), max_new=1))
    simulation.scheduler.step()
    short = simulation.submit(
        Request([*turn(rng, 20), *turn(rng, 20), TURN], Recorder(), max_new=1)
    )
    while not short.done:
        simulation.scheduler.step()
    assert long.consumed == 256
    while not long.done:
        if not simulation.scheduler.waiting:
            simulation.submit(Request(turn(rng, 100), Recorder(), max_new=1))
        simulation.scheduler.step()
    assert simulation.ranks.prefilled < 2 * 8000 + 500


@pytest.mark.parametrize("boundary", [[TURN], []], ids=["at a turn", "inside one"])
def test_prompts_that_arrive_together_compute_their_common_head_once(boundary):
    rng = random.Random(0)
    simulation = Simulation(m.Plan(200, 4096, 16), max_concurrency=4, prefill_chunk=256)
    head = turn(rng, 1030)
    prompts = [[*head, *boundary, 2 + n, *turn(rng, 40)[1:]] for n in range(4)]
    sequences = [simulation.submit(Request(prompt, Recorder(), max_new=3)) for prompt in prompts]
    simulation.drain()
    shared = len(head) if boundary else 1024
    assert [s.outcome.cached_tokens for s in sequences] == [0, shared, shared, shared]
    assert [s.outcome.token_ids for s in sequences] == [reply_to(p, 3) for p in prompts]


def test_chats_reuse_the_system_text_and_survive_a_rewritten_reply():
    rng, simulation = random.Random(0), Simulation(m.Plan(100, 4096, 2, 4, 50))
    system, opening = turn(rng, 700), [TURN, 5, 6]
    first = system + turn(rng, 99)
    reply = ask(simulation, first + opening, 40).token_ids
    assert ask(simulation, system + turn(rng, 50) + opening).cached_tokens == len(system)
    assert ask(simulation, first + opening, 40).cached_tokens == len(first)
    kept = first + opening + reply + turn(rng, 30)
    assert ask(simulation, kept + opening).cached_tokens == len(first) + 3 + 39
    rewritten = kept + turn(rng, 8) + turn(rng, 30)
    assert ask(simulation, rewritten + opening).cached_tokens == len(kept)


def test_short_requests_spare_a_long_chat_until_it_is_stale():
    rng, simulation = random.Random(0), Simulation(m.Plan(400, 16384, 2, 2), checks_pages=False)
    chat = [*turn(rng, 5000), TURN, 5]
    for titles, survives in ((0, False), (20, True), (20, True), (2500, False)):
        for _ in range(titles):
            ask(simulation, [*turn(rng, 100), TURN, 5], 3)
        assert (ask(simulation, chat, 3).cached_tokens == 5001) == survives


def test_two_chats_trade_places_between_the_device_and_the_host():
    rng, simulation = random.Random(0), Simulation(m.Plan(16, 1024, 4, 4, 16))
    chats = [[*turn(rng, 800), TURN, 5] for _ in range(2)]
    assert [ask(simulation, chat, 3).cached_tokens for chat in chats * 3] == [0, 0, *[801] * 4]


def test_a_cancelled_prefill_serves_the_retry():
    simulation = Simulation(m.Plan(40, 2048, 2), prefill_chunk=256)
    prompt = turn(random.Random(0), 1500)
    sequence = simulation.submit(Request(prompt, Recorder()))
    for _ in range(3):
        simulation.scheduler.step()
    sequence.finish(FinishReason.CANCELLED)
    assert ask(simulation, prompt).cached_tokens == 768


def test_a_request_that_waits_too_long_fails_alone():
    simulation = Simulation(m.Plan(8, 512), pending_timeout_ms=1000)
    first, second = (simulation.submit(Request([7], Recorder(), max_new=9)) for _ in range(2))
    simulation.scheduler.step()
    second.arrived -= 2
    simulation.drain()
    assert second.request.listener.error.code == "request_queue_timeout"
    assert len(first.request.listener.wait().tokens) == 9


def test_ngrams_copy_the_longest_match_and_continue_loops():
    tokens = [1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4]
    assert NgramIndex(tokens, (4, 2)).propose(3) == [5, 9, 3]
    assert NgramIndex(tokens, (2,)).propose(2) == [6, 1]
    assert NgramIndex(tokens, (5,)).propose(2) == []
    assert NgramIndex([7, 8, 7, 8], (2,)).propose(5) == [7, 8, 7, 8, 7]


@pytest.mark.parametrize(("rate", "least"), [(0.0, 0.98), (0.5, 1.45), (0.9, 3.1)])
def test_auto_never_loses_much_on_hard_text_and_gains_on_easy(rate, least):
    rng, policy, acceptance = random.Random(0), DraftPolicy(tuple(range(6))), Acceptance()
    for depth in [*range(6)] * 2:  # timings from a slow moment, which must not stick
        policy.observe(1, depth, 1.3 if depth == 3 else 10)
    for _ in range(400):
        depth = policy.depth([Acceptance()], 1)
        policy.observe(1, depth, 1 + 0.07 * depth)
    tokens = steps = 0
    for _ in range(1500):
        depth = policy.depth([acceptance], 1)
        accepted = next((n for n in range(depth) if rng.random() >= rate), depth)
        policy.observe(1, depth, 1 + 0.07 * depth)
        acceptance.observe(depth, accepted)
        tokens, steps = tokens + accepted + 1, steps + 1 + 0.07 * depth
    assert tokens / steps > least
