"""The scheduler and the prefix cache on simulated ranks."""

import itertools
import random

import pytest

from capyflash.engine.cache.snapshot import as_key
from capyflash.engine.draft_policy import Acceptance, DraftPolicy
from capyflash.engine.ngram import Ngrams
from capyflash.engine.request import FinishReason, Request
from capyflash.runtime import messages as m
from capyflash.runtime.settings import Settings
from capyflash.runtime.speculation import choose_speculation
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
        draft_tree=(None, 0, 11)[seed % 3],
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


@pytest.mark.parametrize("spec", ["off", "mtp", "auto"])
def test_rounds_keep_to_the_shapes_that_the_plan_counts(spec):
    rng, shapes = random.Random(0), set()
    settings = {"spec": spec, "ngram_draft_tokens": 20, "max_concurrency": 11}
    simulation = Simulation(m.Plan(100, 512), False, **settings)
    speculation, run = (
        choose_speculation(Settings(model="", **settings), {"mtp"}),
        simulation.ranks.run,
    )

    def recording(step):
        if isinstance(step, m.Round):
            shapes.add((speculation.padded_batch(len(step.rows)), step.width))
        run(step)

    simulation.ranks.run = recording
    for _ in range(40):
        prompt = rng.choices(range(2, 1002), k=400)
        simulation.submit(Request(prompt, Recorder(), max_new=rng.randrange(1, 99)))
    simulation.drain()
    allowed = {*itertools.product(speculation.batch_sizes, speculation.widths)}
    assert len(shapes) > 4 and shapes <= allowed and len(allowed) <= 63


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


@pytest.mark.parametrize(("device_states", "passes"), [(8, 2), (2, 4), (0, 3)])
def test_short_prompts_share_steps_and_take_their_snapshots_inside_them(device_states, passes):
    rng = random.Random(0)
    simulation = Simulation(m.Plan(100, 1024, device_states, 8), max_concurrency=4)
    prompts = [[*turn(rng, 40), *turn(rng, 40), TURN, 5] for _ in range(4)]
    sequences = [simulation.submit(Request(prompt, Recorder(), max_new=3)) for prompt in prompts]
    simulation.drain()
    assert [s.outcome.token_ids for s in sequences] == [reply_to(p, 3) for p in prompts]
    assert simulation.ranks.passes == passes
    assert ask(simulation, prompts[-1]).cached_tokens == 82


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


def searched(tokens):
    ngrams = Ngrams(tokens, as_key(tokens), len(tokens) + 100)
    ngrams.search()
    return ngrams


def test_ngrams_prefer_long_matches_branch_at_others_and_continue_loops():
    ngrams = searched([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4])
    assert ngrams.matches == [(4, 4), (2, 8)] and ngrams.run(3) == [5, 9, 3]
    tree = ngrams.tree(5, least_chance=0.02)
    assert (tree.tokens, tree.parents) == ([5, 9, 3, 4, 6], [0, 1, 2, 3, 0])
    assert searched([1, 2, 3, 9, 3]).matches == [(1, 3)] and not searched([1, 2, 3]).matches
    assert searched([7, 8, 7, 8]).run(5) == [7, 8, 7, 8, 7]


def test_ngrams_learn_that_short_matches_fail():
    tokens = [1, 2, 3, 1, 2]
    ngrams = searched(tokens)
    trusted = ngrams.chance(2)
    for token in range(10, 40):
        tokens += [token, 1, 2]
        ngrams.search()
    assert ngrams.chance(2) < trusted / 4


@pytest.mark.parametrize(
    ("rate", "rescue", "column_cost", "least", "trees"),
    [
        (0.0, 0.0, 0.02, 0.98, False),
        (0.5, 0.0, 0.02, 1.45, False),
        (0.9, 0.0, 0.02, 3.1, False),
        (0.5, 0.8, 0.01, 1.9, True),
        (0.5, 0.8, 0.3, 0.98, False),
    ],
)
def test_auto_never_loses_much_and_takes_trees_where_they_pay(
    rate, rescue, column_cost, least, trees
):
    rng, policy, acceptance = random.Random(0), DraftPolicy(), Acceptance()
    efforts = choose_speculation(Settings(model="", spec="auto"), {"mtp"}).efforts

    def cost(effort):
        return 1 + 0.05 * effort.depth + column_cost * effort.drafts

    for effort in efforts * 2:  # timings from a slow moment, which must not stick
        policy.observe(1, effort, 10 * cost(effort) if effort.depth in (0, 5) else cost(effort))
    tokens = steps = with_trees = 0
    for turn in range(4500):
        effort = policy.choose(efforts, acceptance.expected_tokens, 1)
        policy.observe(1, effort, cost(effort))
        # A tree has room for a runner-up at each of its first depths, and follows it no further.
        hits = next((n for n in range(effort.depth) if rng.random() >= rate), effort.depth)
        missed, covered = (
            hits < effort.depth,
            effort.branches and hits < effort.drafts - effort.depth,
        )
        rescued = missed and covered and rng.random() < rescue
        acceptance.observe(hits, missed, rescued, missed and covered and not rescued)
        if turn >= 3000:
            tokens, steps = tokens + 1 + hits + rescued, steps + cost(effort)
            with_trees += effort.branches
    assert tokens / steps > least and (with_trees > 750) == trees


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
@pytest.mark.parametrize("size", [1, 2, 6, 15])
def test_auto_drafts_no_more_than_the_size_of_the_tree(drafter, size):
    settings = Settings(model="", spec="auto", draft_tree=size)
    assert max(effort.drafts for effort in choose_speculation(settings, {drafter}).efforts) == size
