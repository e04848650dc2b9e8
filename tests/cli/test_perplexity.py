import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from capyflash.cli.perplexity import default_corpus
from capyflash.cli.scoring import windows
from tests.capy_tiny import FOLDER
from tests.tiny_models import TOKEN_COUNT, write_qwen
from tests.weights.test_huggingface import take_tensors

CPU = ["--device", "cpu", "--json"]
LENGTH = 300


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


def corpus_tokens(folder, count):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return torch.tensor(tokenizer.encode(default_corpus()).ids[:count])


def log_probabilities(folder, tokens, count=TOKEN_COUNT):
    """Of each token after the first, by `transformers`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(tokens[None]).logits[0, :-1, :count].log_softmax(1)


def losses(folder, tokens, count=TOKEN_COUNT):
    return -log_probabilities(folder, tokens, count).gather(1, tokens[1:, None]).flatten()


def perplexity(losses):
    return losses.mean().exp().item()


def test_windows_score_every_token_once_with_context():
    for length, window, stride in itertools.product(range(2, 12), range(2, 8), range(1, 8)):
        spans = list(windows(length, window, stride))
        assert [token for _, scored in spans for token in scored] == list(range(1, length))
        assert all(len(seen) <= window and seen.start < new.start for seen, new in spans)


@pytest.mark.parametrize("flags", [[], ["--tp", 2, "--prefill-chunk", 128, "--spec", "mtp"]])
def test_sliding_windows_agree_with_transformers(command, qwen, flags):
    tokens = corpus_tokens(qwen, LENGTH)
    expected = torch.cat([losses(qwen, tokens[:200]), losses(qwen, tokens[150:])[49:]])
    flags = [*flags, "--window", 200, "--stride", 150, "--max-tokens", LENGTH]
    figures = command("perplexity", qwen, *flags, *CPU)
    assert figures["tokens"] == len(expected) == LENGTH - 1
    assert figures["perplexity"] == pytest.approx(perplexity(expected), rel=1e-4)


def test_against_agrees_with_transformers(command, qwen, tmp_path):
    other, tokens = tmp_path / "other", corpus_tokens(qwen, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(qwen)
    model.model.layers[3].mlp.down_proj.weight.data *= 0.2
    model.save_pretrained(shutil.copytree(qwen, other))
    ours, theirs = log_probabilities(other, tokens), log_probabilities(qwen, tokens)
    figures = command("perplexity", other, "--against", qwen, "--max-tokens", LENGTH, *CPU)
    divergence = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    agreement = (theirs.argmax(1) == ours.argmax(1)).float().mean().item()
    assert figures["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    assert figures["top1_agreement"] == pytest.approx(agreement) and 0.3 < agreement < 0.95
    assert figures["against_perplexity"] == pytest.approx(perplexity(losses(qwen, tokens)), 1e-4)


def test_lossy_flags_spare_the_reference_and_two_ranks_quantise_alike(command, qwen):
    def against_itself(*flags):
        return command("perplexity", qwen, "--against", qwen, "--max-tokens", 100, *flags, *CPU)

    plain, quantised = against_itself(), against_itself("--quantize", "nvfp4")
    assert plain["kl_divergence"] < 1e-6 and plain["top1_agreement"] == 1
    for lossy in (quantised, against_itself("--kv-dtype", "nvfp4")):
        assert lossy["against_perplexity"] == plain["perplexity"]
        assert lossy["kl_divergence"] > 1e-4
    pair = command("perplexity", qwen, "--max-tokens", 100, "--quantize", "nvfp4", "--tp", 2, *CPU)
    assert pair["perplexity"] == pytest.approx(quantised["perplexity"], rel=1e-4)


def test_the_reference_need_not_reach_a_context_that_yarn_lengthens(command, qwen):
    flags = ["--rope-yarn-factor", 2, "--max-context", 8000, "--max-tokens", 50]
    assert command("perplexity", qwen, "--against", qwen, *flags, *CPU)["kl_divergence"] > 0


def test_weights_that_give_nans_are_an_error_and_not_a_figure(command, qwen, tmp_path):
    damaged = shutil.copytree(qwen, tmp_path / "damaged")
    tensors = take_tensors(damaged)
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, damaged / "model.safetensors")
    line = ["perplexity", damaged, "--max-tokens", 50, *CPU]
    assert "no finite perplexity" in command(*line, fails=True)


def test_capy_tiny_has_its_reference_perplexity(command, capy_tiny):
    expected = json.loads((FOLDER / "perplexity.json").read_text())
    figures = command("perplexity", capy_tiny / "model", "--text", FOLDER / "eval.txt", *CPU)
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_smollm2_agrees_with_transformers(command, smollm2):
    expected = perplexity(losses(smollm2, corpus_tokens(smollm2, 128), None))
    figures = command("perplexity", smollm2, "--max-tokens", 128, *CPU)
    assert figures["perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--text {tmp}/absent", "cannot read --text"),
        ("--text {tmp}/empty", "fewer than two tokens"),
        ("--window 1", "--window"),
        ("--window 5000", "--window 5000 exceeds the context of 4096"),
        ("--window 64 --stride 65", "--stride 65 would skip text"),
        ("--against {tmp}/absent", "no such file"),
        ("--against {tmp}/retokenised", "has another tokenizer"),
        ("--against {qwen}", "cannot keep the logits"),
        ("--quantize int3", "no recipe 'int3'"),
    ],
)
def test_bad_command_lines(command, qwen, tmp_path, monkeypatch, flags, cause):
    (tmp_path / "empty").touch()
    path = shutil.copytree(qwen, tmp_path / "retokenised") / "tokenizer.json"
    path.write_text(path.read_text().replace("<think>", "river"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    flags = flags.format(tmp=tmp_path, qwen=qwen).split()
    assert cause in command("perplexity", qwen, *flags, *CPU, fails=True)
