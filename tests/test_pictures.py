"""The trained model's pictures and video, from a user's file to the answer."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import capyflash
from bench.server import launched
from tests.capy_tiny import FOLDER, picture_cases
from tests.cli.conftest import command as command
from tests.driver import on_gpu, setups
from tests.frontend.media_files import data_uri, file_server, image_file
from tests.server.dialects import DIALECTS
from tests.server.harness import MODEL, Clients

EXAMPLE = Path(__file__).parents[1] / "docs/examples/picture.json"
PLACEMENTS = setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-mailbox")


@pytest.fixture(scope="module")
def model(capy_tiny):
    return capy_tiny / "model"


def flags_of(setup):
    spelled = {k: ",".join(map(str, v)) if k == "devices" else v for k, v in setup.items()}
    flags = (f"--no-{k}" if v is False else f"--{k}={v}" for k, v in spelled.items())
    return ["--vision", "--greedy", *(flag.replace("_", "-") for flag in flags)]


def answer_of(case):
    return case["greedy_text"].removesuffix("<|im_end|>").rpartition("</think>\n\n")[2]


@PLACEMENTS
def test_the_command(model, command, tmp_path, monkeypatch, setup):
    cases, file = picture_cases(), tmp_path / "chat.json"
    if "tp" in setup and not on_gpu(setup):  # Each start of a second rank takes seconds.
        cases = {"video_last": cases["video_last"]}
    monkeypatch.chdir(FOLDER)
    for case in cases.values():
        file.write_text(json.dumps(case["messages"]).replace(f"{FOLDER}/", ""))
        thinking = [] if case["enable_thinking"] else ["--no-thinking"]
        out = command(model, "--messages", file, *thinking, *flags_of(setup))
        assert out == f"{answer_of(case)}\n"


@PLACEMENTS
def test_the_protocols_in_turn(model, tmp_path, setup):
    flags = ["--model-id", MODEL, "--max-context", "1024", *flags_of(setup)]
    with launched(model, tmp_path, *flags) as real:
        real.wait_for_log("Serving")
        server = Clients(real.port)
        assert server.http.get("/props").json()["modalities"]["vision"]
        for index, case in enumerate(picture_cases().values()):
            medium, question = case["messages"][0]["content"]
            kind = medium["type"]
            uri = data_uri(Path(medium[kind]).read_bytes())
            client = DIALECTS[index % len(DIALECTS)](server, stream=index % 2)
            parts = [client.media(kind, uri), client.text(question["text"])]
            reply = client.ask(
                [{"role": "user", "content": parts}],
                chat_template_kwargs={"enable_thinking": case["enable_thinking"]},
            )
            prompt, _, output = reply.usage
            assert reply.text == answer_of(case)
            assert (prompt, output) == (len(case["prompt_ids"]), len(case["greedy_ids"]))


def test_python_takes_paths_bytes_and_urls_of_files_as_people_have_them(model):
    case = picture_cases()["image_left_right"]
    medium, question = case["messages"][0]["content"]
    clean, sideways = Image.open(medium["image"]).convert("RGB"), Image.Exif()
    sideways[0x0112] = 6
    with (
        capyflash.Engine(model, device="cpu", vision=True, max_context=512) as engine,
        file_server({"/a.webp": image_file(clean, "WEBP")}) as files,
    ):

        def ask(messages):
            return engine.generate(messages, thinking=False, temperature=0).text

        for source in [
            Path(medium["image"]),
            image_file(np.rot90(np.asarray(clean)), "JPEG", exif=sideways),
            data_uri(image_file(clean.convert("CMYK"), "JPEG")),
            f"{files.url}/a.webp",
        ]:
            parts = [{"type": "image", "image": source}, question]
            assert ask([{"role": "user", "content": parts}]) == answer_of(case)
        assert ask(json.loads(EXAMPLE.read_text())) == "The shape is blue."
