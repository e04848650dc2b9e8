"""The prefix cache and saved chats, as clients see them."""

import os
import re

import pytest

from tests.server.dialects import DIALECTS, NO_THINKING
from tests.server.harness import real_server

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "The code for Bob is 90577. " + "Be concise. " * 40}
OPENING = [SYSTEM, {"role": "user", "content": "What is 3+4?"}]
QUESTION = {"role": "user", "content": "What is the code for Bob?"}


def start(capy_tiny, folder):
    flags = [
        "--greedy",
        "--no-thinking",
        "--max-context",
        "2048",
        "--slot-save-path",
        folder / "slots",
    ]
    return real_server(capy_tiny / "model", folder, *flags)


def act(server, slot, action, **body):
    return server.post(f"/slots/{slot}?action={action}", **body)


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture(scope="module")
def restarted(capy_tiny, tmp_path_factory):
    """A new server, whose forerunner answered `OPENING` and saved that chat."""
    folder = tmp_path_factory.mktemp("slots")
    with start(capy_tiny, folder) as server:
        last = server.events(CHAT, messages=OPENING, stream_options={"include_usage": True})[-1]
        slot, digest = last["id_slot"], last["session_digest"]
        saved = act(server, slot, "save", filename="Chat-1.BIN", if_digest=digest).json()
    (folder / "slots" / ".capyflash-killed.draft").write_bytes(b"CAPY")
    with start(capy_tiny, folder) as server:
        server.last, server.saved, server.slots = last, saved, folder / "slots"
        yield server


def test_a_saved_chat_outlives_a_restart(restarted):
    server, saved = restarted, restarted.saved
    assert re.fullmatch("[0-9a-f]{16}", saved["session_digest"])
    assert not list(server.slots.glob(".*")), "the draft of a killed save is still there"
    assert saved["n_written"] == (server.slots / "chat-1.bin").stat().st_size
    (server.slots / "copy").write_bytes((server.slots / saved["filename"]).read_bytes())
    restored = act(server, 0, "restore", filename="copy").json()
    assert restored["n_restored"] == saved["n_saved"] >= server.last["usage"]["prompt_tokens"]
    listed = server.http.get("/slots").json()[0]
    assert listed["retained"] and listed["session_digest"] == server.last["session_digest"]

    turn = server.post(
        CHAT, messages=[*OPENING, {"role": "assistant", "content": "3+4 = 7."}, QUESTION]
    ).json()
    new_chat = server.post(CHAT, messages=[SYSTEM, QUESTION]).json()
    for reply in (turn, new_chat):
        assert reply["choices"][0]["message"]["content"] == "The code for Bob is 90577."
    assert turn["usage"]["prompt_tokens_details"]["cached_tokens"] >= saved["n_saved"] - 1
    system_tokens = len(server.post("/tokenize", content=SYSTEM["content"]).json()["tokens"])
    assert new_chat["timings"]["cache_n"] >= system_tokens - 64
    assert turn["id_slot"] == 0 != new_chat["id_slot"]

    stale = act(server, 0, "save", filename="stale", if_digest=saved["session_digest"])
    assert code_of(stale) == (409, "slot_session_mismatch")
    assert act(server, 0, "erase").json()["n_erased"] > saved["n_saved"]
    assert not server.http.get("/slots").json()[0]["retained"]
    assert code_of(act(server, 0, "save", filename="empty")) == (400, "slot_save_failed")


def test_a_name_cannot_leave_the_folder_and_a_bad_file_is_never_used(restarted, tmp_path):
    server, good = restarted, (restarted.slots / "chat-1.bin").read_bytes()
    for name in ("../x", "/x", "..", ".x", "x.", "", "x\n", "é", "x" * 129, 7, None):
        assert code_of(act(server, 1, "save", filename=name)) == (400, "invalid_filename")
    outside = tmp_path / "outside"
    outside.write_bytes(good)
    (server.slots / "link").symlink_to(outside)
    os.mkfifo(server.slots / "pipe")
    (server.slots / "cut").write_bytes(good[:-9])
    (server.slots / "flipped").write_bytes(good[:-99] + bytes([good[-99] ^ 1]) + good[-98:])
    for name in ("link", "pipe", "cut", "flipped", "missing"):
        assert code_of(act(server, 1, "restore", filename=name)) == (400, "slot_restore_failed"), (
            name
        )

    slot = server.post(CHAT, messages=[{"role": "user", "content": "Hello"}]).json()["id_slot"]
    assert act(server, slot, "save", filename="link").status_code == 200
    assert outside.read_bytes() == good
    assert (
        code_of(act(server, 99, "erase"))
        == code_of(act(server, "x", "erase"))
        == (400, "invalid_slot")
    )
    assert code_of(act(server, 0, "copy")) == (400, "invalid_action")


def test_saving_needs_its_flag(capy):
    assert code_of(act(capy, 0, "save", filename="x")) == (501, "slot_persistence_disabled")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_next_turn_is_cached_in_every_protocol(capy, dialect):
    client = dialect(capy, stream=True)
    animal = ["fox", "cat", "owl"][DIALECTS.index(dialect)]
    history = [{"role": "user", "content": f"Tell me a story about a {animal}."}]
    first = client.ask(history, limit=24, **NO_THINKING)
    second = client.ask([*history, *first.turn, QUESTION], limit=1, **NO_THINKING)
    assert first.usage[0] < second.usage[1] < second.usage[0]


def test_claude_codes_attribution_and_marks_do_not_affect_the_lookup(capy):
    def usage(nonce, mark):
        texts = [f"x-anthropic-billing-header: v={nonce};", "Answer in English. " * 40]
        system = [{"type": "text", "text": text, "cache_control": mark} for text in texts]
        return capy.post("/v1/messages", system=system, messages=[QUESTION], max_tokens=1).json()[
            "usage"
        ]

    cold, warm = usage(1, None), usage(2, {"type": "ephemeral"})
    assert warm["cache_read_input_tokens"] > 0.9 * cold["input_tokens"]
