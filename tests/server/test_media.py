"""Images and video in each protocol, as far as the engine's door."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from capyflash.server.workers import WORKERS
from tests.frontend.loading import call, load_frontend, tool
from tests.frontend.media_files import (
    TEMPLATE,
    data_uri,
    file_server,
    image_file,
    noise,
    video_file,
)
from tests.server.dialects import DIALECTS
from tests.server.harness import MODEL, scripted_server, wait_for

FIRST, SECOND = noise(256, 256, seed=1), noise(256, 256, seed=2)
PADS = f"<|vision_start|>{'<|image_pad|>' * 64}<|vision_end|>"
CHAT_PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def seeing(byte_model):
    with scripted_server(load_frontend(byte_model, TEMPLATE, vision=True)) as server:
        yield server


@pytest.fixture(scope="module")
def trusting(byte_model):
    policy = {"vision": True, "allow_private_media_urls": True, "max_vision_tokens": 64}
    with scripted_server(load_frontend(byte_model, TEMPLATE, **policy)) as server:
        yield server


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def uri(pixels):
    return data_uri(image_file(pixels))


def pixels_heard(server):
    return [picture.pixels for picture in server.core.requests[-1].pictures]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_pictures_in_questions_and_tool_results_give_one_prompt(seeing, dialect):
    client, tools = dialect(seeing, stream=False), [tool("look")]
    history = user(client.text("A"), client.media("image", uri(FIRST)), client.text("B"))
    seeing.core.say(f"{call('look')}{call('look')}<|im_end|>")
    reply = client.ask(history, tools)
    one, two = reply.call_ids
    results = [
        (two, [client.media("image", uri(FIRST))]),
        (one, [client.media("image", uri(SECOND)), client.text("C")]),
    ]
    client.ask(history + reply.turn + client.results(results), tools)
    turns = [f"user\nA{PADS}B", "assistant\n", f"tool\n{PADS}C", f"tool\n{PADS}"]
    assert seeing.core.prompt == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert pixels_heard(seeing) == [FIRST.tobytes(), SECOND.tobytes(), FIRST.tobytes()]


def test_every_route_that_counts_includes_the_pads(seeing):
    clip = data_uri(video_file([noise(64, 64)] * 12))
    chat, responses, messages = (
        user(client.media("video", clip), client.media("image", uri(FIRST)))
        for client in (dialect(seeing, stream=False) for dialect in DIALECTS)
    )
    seeing.post(CHAT_PATH, messages=chat)
    prompt = seeing.core.requests[-1].prompt
    assert len(pixels_heard(seeing)) == 4
    counts = [
        seeing.post("/v1/responses/input_tokens", input=responses),
        seeing.post("/v1/messages/count_tokens", messages=messages),
    ]
    assert [count.json()["input_tokens"] for count in counts] == [len(prompt)] * 2
    markup = seeing.post("/apply-template", messages=chat).json()["prompt"]
    assert seeing.post("/tokenize", content=markup).json()["tokens"] == [*prompt]


def test_a_stored_response_keeps_its_picture(seeing):
    create = seeing.openai.responses.create
    first = create(model=MODEL, input=user({"type": "input_image", "image_url": uri(FIRST)}))
    create(model=MODEL, input="And?", previous_response_id=first.id)
    assert pixels_heard(seeing) == [FIRST.tobytes()]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_request_reaches_neither_files_nor_loopback(seeing, dialect, tmp_path):
    client, path = dialect(seeing, stream=False), tmp_path / "private.png"
    path.write_bytes(image_file(FIRST))
    field = "input" if client.path == "/v1/responses" else "messages"
    with file_server({"/a": image_file(FIRST)}) as files:
        for source in (str(path), path.as_uri(), f"{files.url}/a", data_uri(b"broken")):
            response = seeing.post(client.path, **{field: user(client.media("image", source))})
            error = response.json()["error"]
            assert response.status_code == 400
            assert error["message"].startswith(f"{field}[0].content[0] ")
            assert client.path == "/v1/messages" or error["code"] == "invalid_media"
    assert not files.asked


def test_the_flag_allows_private_addresses_but_not_files(trusting, tmp_path):
    def ask(source):
        return trusting.post(CHAT_PATH, messages=user({"type": "image_url", "image_url": source}))

    (tmp_path / "private.png").write_bytes(image_file(FIRST))
    with file_server({"/a": "/b", "/b": image_file(noise(900, 900))}) as files:
        assert ask(f"{files.url}/a").status_code == 200
    assert PADS in trusting.core.prompt
    assert ask(str(tmp_path / "private.png")).json()["error"]["code"] == "invalid_media"


def test_slow_downloads_leave_a_worker_for_text(trusting):
    released = threading.Event()

    def held(out):
        released.wait()
        out.write(b"HTTP/1.1 200 OK\r\n\r\n" + image_file(FIRST))

    with file_server({"/a": held}) as files, ThreadPoolExecutor(WORKERS) as pool:
        slow = user({"type": "image_url", "image_url": f"{files.url}/a"})
        replies = [pool.submit(trusting.post, CHAT_PATH, messages=slow) for _ in range(WORKERS)]
        try:
            wait_for(lambda: len(files.asked) >= WORKERS - 1)
            assert trusting.post("/tokenize", content="a").status_code == 200
            assert not any(reply.done() for reply in replies)
        finally:
            released.set()
        assert [reply.result().status_code for reply in replies] == [200] * WORKERS


def test_what_cannot_be_seen_becomes_a_line_of_notice(scripted, seeing):
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    parts = [{"type": "text", "text": "A"}, pdf, {"type": "text", "text": "B"}]
    seeing.post("/v1/messages", messages=user(*parts))
    notice = "[document omitted: this model reads only text, images and video]"
    assert f"A\n{notice}\nB" in seeing.core.prompt
    with file_server({}) as files:
        parts[1] = {"type": "image_url", "image_url": files.url}
        scripted.post(CHAT_PATH, messages=user(*parts))
    assert "A\n[image omitted: this model reads only text]\nB" in scripted.core.prompt
    assert not files.asked and not pixels_heard(scripted)
