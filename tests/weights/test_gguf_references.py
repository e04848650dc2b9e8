"""Files that llama.cpp's own tools wrote, against the outputs recorded with them."""

import json

import pytest
from msgspec.structs import replace

from capyflash.frontend.options import Options
from capyflash.frontend.tokenizer import Tokenizer
from capyflash.weights.open import open_checkpoint
from tests.capy_tiny import picture_cases
from tests.driver import as_row, generate, on_gpu, setups, start
from tests.engine.test_speculation import record_rounds
from tests.frontend.loading import chat, load_frontend

RANDOM = ("qwen35-Q5_K_M", "qwen35moe-Q4_K_M", "qwen3-Q4_0", "llama-Q5_1")
TRAINED = ("capy-tiny-Q4_K_M", "capy-tiny-IQ3_XXS")
PLACEMENTS = setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")


def reference(third_party, name):
    expected = json.loads((third_party / f"gguf/{name}.expected.json").read_text())
    return third_party / "gguf" / min(expected["files"]), expected


def check_reply(core, case, setup, **fields):
    """The listed log-probabilities reach down to -16, where a GPU's BF16 is coarse."""
    prompt, expected = case["prompt_ids"], case["greedy_ids"]
    first = generate(core, prompt, 1, top_logprobs=core.token_count, **fields)
    top = as_row(first.logprobs[0])[case["top_ids"]].tolist()
    assert top == pytest.approx(case["top_logprobs"], abs=0.3 if on_gpu(setup) else 1e-3)
    rounds = record_rounds(core)
    assert generate(core, prompt, len(expected), **fields).tokens == expected
    return rounds


def test_no_file_is_left_out(third_party):
    names = {path.name.removesuffix(".expected.json") for path in third_party.glob("gguf/*.json")}
    assert names == {*RANDOM, *TRAINED, "dflash-capy-tiny-Q8_0", "mmproj-capy-tiny-F16"}


def test_token_ids(third_party):
    for name in (*RANDOM, *TRAINED):
        path, expected = reference(third_party, name)
        tokenizer = Tokenizer(open_checkpoint(str(path)).resource("tokenizer.json"), {})
        assert tokenizer.count == expected["token_count"] and expected["tokenisation"]
        for case in expected["tokenisation"]:
            ids = tokenizer.start + tokenizer.encode_markup(case["text"])
            assert ids == case.get("ids_with_nfc", case["ids"]), (name, case["text"])


@PLACEMENTS
@pytest.mark.parametrize("name", [*RANDOM, *TRAINED])
def test_tokens_logprobs_drafts_and_pictures(third_party, capy_tiny, name, setup):
    path, expected = reference(third_party, name)
    spec = "mtp" if "mtp_first_draft_ids" in expected["cases"][0] else "off"
    sees = name == "capy-tiny-Q4_K_M"
    with start(path, spec=spec, vision=sees, **setup) as core:
        replies = [check_reply(core, case, setup) for case in expected["cases"]]
        if spec == "mtp":
            drafts = [rounds[0][0] for rounds in replies]
            assert drafts == [case["mtp_first_draft_ids"] for case in expected["cases"]]
        if sees:
            check_pictures(core, third_party, capy_tiny, setup)


@PLACEMENTS
def test_dflash_drafts(third_party, setup):
    drafter, expected = reference(third_party, "dflash-capy-tiny-Q8_0")
    target = drafter.with_name(expected["target"])
    with start(target, drafter=str(drafter), spec="dflash", draft_tokens=7, **setup) as core:
        rounds = record_rounds(core)
        assert expected["draft_cases"]
        for case in expected["draft_cases"]:
            rounds.clear()
            assert generate(core, case["prompt_ids"], 9).tokens[0] == case["first_token"]
            if case["min_margin"] > 0.5 or not on_gpu(setup):
                assert rounds[0][0] == case["first_draft_ids"]


def check_pictures(core, third_party, capy_tiny, setup):
    frontend = load_frontend(capy_tiny / "model", vision=True, allow_media_files=True)
    cases = reference(third_party, "mmproj-capy-tiny-F16")[1]["image_cases"]
    assert cases
    for case in cases:
        # The recorded prompt has Qwen's own wording, which moves the picture.
        [picture] = frontend.prepare(
            chat(*picture_cases()[case["name"]]["messages"]), Options()
        ).pictures
        picture = replace(picture, start=case["prompt_ids"].index(1912))
        check_reply(core, case, setup, pictures=(picture,))
