"""`--messages` files as people save them."""

import json

import pytest

from tests.cli.conftest import command as command

TEXT = json.dumps([{"role": "user", "content": "café 🦫"}], ensure_ascii=False, indent=1)


@pytest.fixture
def ask(command, byte_model, tmp_path):
    """Saves the bytes and runs the command on a template that fails, quoting what it was given."""
    (tmp_path / "echo.jinja").write_text("{{ raise_exception('[' ~ messages[0].content ~ ']') }}")

    def run(data):
        (tmp_path / "chat.json").write_bytes(data)
        files = ["--messages", tmp_path / "chat.json", "--chat-template", tmp_path / "echo.jinja"]
        return command(byte_model, *files, fails=True)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_any_unicode_reads_the_same(ask, encoding):
    for text in (TEXT, f"\ufeff{TEXT}\n".replace("\n", "\r\n")):
        assert "[café 🦫]" in ask(text.encode(encoding))


def test_other_files_name_the_cause(ask):
    assert "save it as UTF-8" in ask(TEXT.encode("cp1252", errors="replace"))
    assert "not valid JSON" in (error := ask(TEXT.replace("}", "},").encode())) and "line" in error
