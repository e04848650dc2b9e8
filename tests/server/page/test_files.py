"""Attached pictures and text files."""

import io

import pytest
from PIL import Image

from tests.server.page.user import labelled


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    Image.new("RGB", (4032, 3024), "teal").save(folder / "photo.jpg")
    Image.new("RGB", (3000, 10)).save(folder / "thin.png")
    Image.new("RGB", (64, 64)).save(whole := io.BytesIO(), "PNG")
    (folder / "cut.png").write_bytes(whole.getvalue()[:20])
    (folder / "notes.md").write_text("```\ncafé \ufffd\n```\n")
    (folder / "other.txt").write_text("Not this one")
    (folder / "program.bin").write_bytes(bytes(range(256)))
    (folder / "latin.txt").write_text("café", "latin-1")
    (folder / "empty.txt").touch()
    (folder / "huge.log").write_text("x" * 2_000_000)
    return folder


def test_a_photo_is_scaled_to_fit_and_text_files_are_quoted(anyone, server, folder):
    server.core.max_context = 2048
    anyone.tab.value("document.dispatchEvent(new Event('visibilitychange'))")
    anyone.wait_for_text("#context-text", "2,048")
    add = anyone.drop if anyone.way == "mouse" else anyone.attach
    add(folder / "photo.jpg", folder / "other.txt", folder / "notes.md")
    anyone.wait_for_text("#attachments", "notes.md")
    assert "photo.jpgscaled to 837 × 628" in anyone.read("#attachments")  # noqa: RUF001
    anyone.press(labelled("Remove other.txt"))
    anyone.send("See these")
    reply = server.core.next_reply()
    (picture,) = reply.request.pictures
    assert (picture.columns, picture.rows) == (26, 20)
    assert reply.turns[0].endswith(
        "<|vision_end|>notes.md:\n````\n```\ncafé \ufffd\n```\n````\n\nSee these"
    )
    assert anyone.texts(".file summary") == ["notes.md"] and anyone.sees(".user img")


def test_an_unreadable_file_is_refused_by_name_and_the_rest_are_kept(user, folder):
    reasons = {
        "cut.png": "is damaged",
        "thin.png": "is too thin",
        "program.bin": "is neither a picture nor UTF-8 text",
        "latin.txt": "is neither a picture nor UTF-8 text",
        "empty.txt": "is empty",
        "huge.log": "is too large",
        "gone.txt": "could not be read",
    }
    user.write("#prompt", "A draft")
    user.attach(*(folder / name for name in (*reasons, "notes.md")))
    user.wait_for_text("#attachments", "notes.md")
    for notice, (name, reason) in zip(user.texts("#notices span"), reasons.items(), strict=True):
        assert notice.startswith(f"“{name}” {reason}")
    user.tab.open()
    user.wait_for_text("#attachments", "notes.md")
    assert len(user.texts("#attachments li")) == 1 and user.read("#prompt", "value") == "A draft"
