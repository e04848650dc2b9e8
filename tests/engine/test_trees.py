"""Draft trees and shared prefills give the logits of plain, lone decoding."""

import random
from collections import Counter
from functools import partial

import pytest
import torch

from capyflash.device.devices import Device
from capyflash.executor.rounds import Rounds
from capyflash.executor.workspace import count_graphs
from capyflash.model.shortlist import Shortlist
from capyflash.ops.batch import Batch, Span, path_to
from capyflash.ops.draft_tree import LATTICE_WIDTH, Lattice, Offers, grow_tree
from capyflash.ranks.leader import Ranks
from capyflash.runtime import messages as m
from capyflash.runtime.sampling import Sampling
from capyflash.runtime.settings import Settings
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import open_checkpoint
from capyflash.weights.recipes import RECIPES
from tests import tiny_models
from tests.capy_tiny import text_cases
from tests.driver import as_row, generate, on_gpu, record_branches, setups, start, submit

SAMPLED = Sampling(temperature=1.0, top_p=0.95, presence_penalty=0.5, frequency_penalty=0.1, seed=5)


@pytest.fixture
def ranks(tmp_path, setup):
    """Driven step by step. Sequence 0 has pages 0 and 1, and sequence 1 has pages 2 and 3."""
    room = {"max_context": 128, "kv_capacity": 256, "max_concurrency": 2, "draft_tree": 15}
    ranks = Ranks(
        Settings(
            model=str(tiny_models.write_qwen(tmp_path)),
            kv_dtype="int8" if on_gpu(setup) else "bf16",
            **room,
            **setup,
        )
    )
    with ranks.bound():
        for seq_id in range(2):
            ranks.run(m.Admit(seq_id, Sampling()))
            ranks.run(m.MapPages(seq_id, 0, [2 * seq_id, 2 * seq_id + 1]))
        yield ranks
    ranks.close()


def run(ranks, step, rows):
    """The step's columns, and these rows of its logits."""
    ranks.run(step)
    ranks.run(m.Draw())
    columns = ranks.finish()
    return columns, [ranks.logits(m.GatherLogits(row)).cpu() for row in rows]


def assert_same(ours, plain, setup):
    torch.testing.assert_close(ours, plain, rtol=0, atol=0 if on_gpu(setup) else 1e-4)


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-peer", "gpu-mailbox", emulated=["gpu-tp1"])
def test_every_column_and_kept_path_of_a_random_tree(ranks, setup):
    rng, length = random.Random(0), 55  # The trees cross from one page to the next.
    prompt, base = rng.choices(range(200), k=length), (m.Store.STATE, 0)
    for seq_id in range(2):
        run(ranks, m.Prefill([m.Piece(seq_id, 0, prompt, sample=False)]), [])
    commit = skipped = 0
    for _ in range(3):
        parents = [node if rng.random() < 0.5 else rng.randrange(node + 1) for node in range(15)]
        drafts = m.Drafts(rng.choices(range(200), k=15), parents, [0.5] * 15)
        row = m.Row(0, length, rng.randrange(200), [], commit, skipped, count=16, offers=drafts)
        (tree,), logits = run(ranks, m.Round([row], 16, 0), range(16))
        assert any(tree.skipped)

        # Sequence 1 decodes every branch from a snapshot, and the path that is kept last.
        ranks.run(m.Copy([((m.Store.SEQUENCE, 1), base)]))
        leaves = [column for column, below in enumerate(tree.children()) if not below]
        for last in (*leaves, kept := rng.randrange(1, 16)):
            ranks.run(m.Copy([(base, (m.Store.SEQUENCE, 1))]))
            for depth, column in enumerate(path := path_to(last, tree.skipped[last])):
                row = m.Row(1, length + depth, tree.tokens[column], [], commit=min(depth, 1))
                assert_same(logits[column], *run(ranks, m.Round([row], 1, 0), [0])[1], setup)
        commit, skipped, length = len(path), tree.skipped[kept], length + len(path)
        ranks.run(m.Commit(1, length, [0]))


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox", emulated=["gpu-tp1"])
def test_a_piece_has_the_same_logits_alone_and_beside_another(ranks, setup):
    rng = random.Random(0)
    first, second = (
        m.Piece(n, 0, rng.choices(range(200), k=k), True) for n, k in ((0, 9), (1, 70))
    )
    alone = [run(ranks, m.Prefill([piece]), [0])[1][0] for piece in (first, second)]
    for seq_id in range(2):
        ranks.run(m.Admit(seq_id, Sampling()))
    assert_same(run(ranks, m.Prefill([second, first]), [1, 0])[1], alone, setup)


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize("spec", ["mtp", "dflash2"])
def test_snapshots_inside_a_piece_resume_well_and_a_seed_repeats_exactly(capy_tiny, spec, setup):
    drafter = str(capy_tiny / spec) if spec == "dflash2" else None
    with start(capy_tiny / "model", spec=spec, drafter=drafter, **setup) as core:
        for name, repeatable in (
            ("story_c_system", False),
            ("tool_weather", False),
            ("story_d_long_system", True),
        ):
            case, sampling = text_cases()[name], Sampling(repeatable=repeatable)
            cold, warm = (
                generate(core, case["prompt_ids"], 25, sampling=sampling, top_logprobs=1)
                for _ in range(2)
            )
            assert warm.outcome.cached_tokens > 50
            assert warm.tokens == cold.tokens == case["greedy_ids"][:25]
            assert warm.outcome.rounds <= cold.outcome.rounds + on_gpu(setup)
            assert warm.logprobs == cold.logprobs or not repeatable


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize("spec", ["mtp", "dflash2"])
def test_a_reply_that_ends_on_a_branch_is_stored_and_resumed(capy_tiny, tmp_path, spec, setup):
    drafter = str(capy_tiny / spec) if spec == "dflash2" else None
    settings = {"spec": spec, "drafter": drafter, "draft_tree": 15, **setup}
    prompt, file = text_cases()["story_a"]["prompt_ids"], tmp_path / "chat"
    with start(capy_tiny / "model", slot_save_path=str(tmp_path), **settings) as core:
        branches = record_branches(core)
        for length in range(20, 40):
            reply = generate(core, prompt, None, stop_after=length, sampling=SAMPLED)
            if branches[-1]:
                break
        assert branches[-1]
        slot, follow_up = reply.outcome.id_slot, prompt + reply.tokens
        core.save_slot(slot, file)
    with start(capy_tiny / "model", slot_save_path=str(tmp_path), **settings) as core:
        core.restore_slot(slot, file)
        warm = generate(core, follow_up, 20, top_logprobs=core.token_count)
    with start(capy_tiny / "model", prefix_reuse=False, **settings) as core:
        cold = generate(core, follow_up, 20, top_logprobs=core.token_count)
    assert warm.outcome.cached_tokens == len(follow_up) - 1
    difference = as_row(warm.logprobs[0]) - as_row(cold.logprobs[0])
    assert difference.abs().max() < (0.3 if on_gpu(setup) else 1e-3)
    # Equal rounds show that the drafter's memory followed the branch too.
    assert on_gpu(setup) or (warm.tokens, warm.outcome.rounds) == (cold.tokens, cold.outcome.rounds)


@setups("cpu-tp1", "gpu-tp1", "gpu-mailbox")
@pytest.mark.parametrize("spec", ["off", "mtp", "dflash", "dflash2"])
def test_trees_of_every_size_give_the_text_of_plain_decoding(capy_tiny, spec, setup):
    cases, drafter = text_cases(), str(capy_tiny / spec) if spec.startswith("dflash") else None
    requests = [("story_a", SAMPLED), ("repeat_noise", Sampling()), ("story_c_system", Sampling())]

    def outcomes(**settings):
        with start(
            capy_tiny / "model",
            max_concurrency=3,
            max_context=256,
            kv_capacity=1024,
            **settings,
            **setup,
        ) as core:
            replies = [
                submit(core, cases[name]["prompt_ids"], 30, sampling=rule)
                for name, rule in requests
            ]
            return [reply.wait().outcome for reply in replies]

    plain = [outcome.token_ids for outcome in outcomes()]
    for size in (
        range(1, 16) if on_gpu(setup) and "tp" not in setup else (1, 6, 15)[spec != "mtp" :]
    ):
        drafted = outcomes(spec=spec, drafter=drafter, draft_tree=size)
        assert [outcome.token_ids for outcome in drafted] == plain and drafted[1].accepted


def acceptance_of_rare_words(model, **settings):
    """The model is asked to repeat words that the shortlist, of the first 1,344 tokens, lacks."""
    case, rare = text_cases()["repeat_noise"], random.Random(0).sample(range(1400, 1860), 40)
    prompt, noise = case["prompt_ids"], case["greedy_ids"][1:-1]
    at = next(at for at in range(len(prompt)) if prompt[at : at + len(noise)] == noise)
    with start(model, **settings) as core:
        outcome = generate(core, [*prompt[:at], *rare, *prompt[at + len(noise) :]], 40).outcome
    assert len({*outcome.token_ids} & {*rare}) > 30
    return outcome.accepted / outcome.drafted


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")
def test_the_shortlist_takes_in_the_prompts_tokens(capy_tiny, setup, monkeypatch):
    if "tp" in setup:  # Rank 1's share of the shortlist then starts with rank 0's tokens.
        setup = setup | {"tp_split": (0.7, 0.3)}
    acceptance = partial(acceptance_of_rare_words, capy_tiny / "model", spec="mtp", **setup)
    full, shortlisted = acceptance(), acceptance(lm_head_draft=True)
    print(f"accepted: {full:.3f} with the full head, {shortlisted:.3f} with the shortlist")
    assert shortlisted >= 0.9 * full
    if "tp" not in setup:
        monkeypatch.setattr(Shortlist, "refill", lambda self: None)
        assert acceptance(lm_head_draft=True) < 0.3 * full


@pytest.mark.parametrize(("spec", "recipe"), [("mtp", "groupwise-int"), ("dflash2", "bf16")])
def test_so_does_the_shortlist_of_a_converted_file(capy_tiny, spec, recipe, tmp_path):
    source = open_checkpoint(str(capy_tiny / "model"), drafter=str(capy_tiny / "dflash2"))
    Conversion(source, RECIPES[recipe]).write(path := tmp_path / "tiny.ninfer")
    acceptance = partial(acceptance_of_rare_words, path, spec=spec, device="cpu")
    full, shortlisted = acceptance(), acceptance(lm_head_draft=True)
    print(f"accepted: {full:.3f} with the full head, {shortlisted:.3f} with the shortlist")
    assert shortlisted >= 0.9 * full > 0


def test_the_plan_counts_every_graph_that_serving_captures(capy_tiny, monkeypatch):
    keys, rng = set(), random.Random(0)
    monkeypatch.setattr(Device, "has_graphs", True)
    monkeypatch.setattr(Device, "replayer", lambda *_: lambda key, work: keys.add(key) or work())
    settings = {"spec": "mtp", "draft_tree": 5, "ngram_draft_tokens": 12, "max_concurrency": 3}
    with start(capy_tiny / "model", device="cpu", **settings) as core:
        prompts = [rng.choices(range(300, 305), k=rng.randrange(1, 150)) for _ in range(30)]
        prompts += [[310 + n] * n for n in (200, 500)]
        for reply in [submit(core, prompt, rng.randrange(1, 12)) for prompt in prompts[:12]]:
            reply.wait()
        for prompt in prompts[12:]:
            generate(core, prompt, 3)
        passes, drafts = count_graphs(core._ranks.speculation, 1024)
    kinds = Counter(key[0] for key in keys)
    assert kinds["prefill"] > 5 and kinds["verify"] > 1 and 2 < kinds["draft"] <= drafts
    assert kinds["prefill"] + kinds["verify"] <= passes


def test_offers_compete_with_the_drafters_candidates_and_may_go_deeper():
    """The drafter has one level of three tokens. The host offers a run, and a long shot."""
    tokens, chances = torch.full((1, 1, LATTICE_WIDTH), -1), torch.zeros(1, 1, 33, LATTICE_WIDTH)
    tokens[..., :3], chances[..., :3] = torch.tensor([10, 11, 12]), torch.tensor([0.6, 0.2, 0.01])
    offered = ([-1, 20, 21, 22, 30], [0, 0, 1, 2, 0], [0, 0.9, 0.9, 0.9, 0.05])
    offers = Offers(*(torch.tensor([row]) for row in offered))
    drafts, skipped = torch.zeros(2, 1, 6, dtype=torch.int32)
    batch = Batch(torch.tensor([Span(0, 0, 6)]), 6, skipped=skipped)
    grow_tree(Lattice(tokens, chances), torch.tensor([1]), offers, True, batch, drafts)
    paths = {tuple(drafts[0, path[1:]].tolist()) for path in batch.paths(slice(0, 6))}
    assert paths == {(), (10,), (11,), (20,), (20, 21), (20, 21, 22)}


def test_a_long_copied_run_skips_the_drafter(capy_tiny, monkeypatch):
    case, rounds, draft = text_cases()["repeat_noise"], [], Rounds.draft
    monkeypatch.setattr(Rounds, "draft", lambda *args: rounds.append(args[1]) or draft(*args))
    settings = {"spec": "mtp", "draft_tree": 7, "ngram_draft_tokens": 15}
    with start(capy_tiny / "model", device="cpu", **settings) as core:
        reply = generate(core, case["prompt_ids"], len(case["greedy_ids"]))
    assert reply.tokens == case["greedy_ids"]
    assert rounds[0].depth and any(not r.depth and r.rows[0].count > 8 for r in rounds)
