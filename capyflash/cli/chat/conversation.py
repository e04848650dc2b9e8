"""The messages of a chat: taking a turn, attaching pictures, saving and loading."""

import base64
import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from capyflash.cli.arguments import read_text
from capyflash.cli.chat.model import Messages, Model, Usage
from capyflash.cli.display import ReplyDisplay
from capyflash.errors import CapyflashError, RequestError, SettingsError
from capyflash.frontend.chat import read_chat
from capyflash.frontend.fields import parse_json
from capyflash.frontend.media.limits import Budget
from capyflash.runtime.settings import MAX_VISION_TOKENS

_PICTURES_PER_CONTEXT = 4


class Conversation:
    def __init__(self, model: Model, system: str) -> None:
        self.model = model
        self.system = system
        self._turns: Messages = []
        self._picture_urls: list[str] = []
        """For the next message."""
        self._own_files: set[Path] = set()

    def ask(self, text: str, display: ReplyDisplay) -> Usage | None:
        """None if Ctrl-C stopped the reply. A question that is refused is not remembered."""
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in self._picture_urls]
        content = [*pictures, {"type": "text", "text": text}] if pictures else text
        question = {"role": "user", "content": content}
        try:
            usage = self.model.reply([*self._messages(), question], display)
        except KeyboardInterrupt:
            usage = None
        except CapyflashError:
            if display.reasoning or display.answer:
                self._remember(question, display)
            raise
        self._remember(question, display)
        return usage

    def attach(self, path: str) -> str:
        """Adds a picture to the next message, scaled to leave room. Returns a line that says so."""
        # Pillow is slow to import, and most chats never see a picture.
        from PIL import Image

        from capyflash.frontend.media.image import decode_image

        if not self.model.vision:
            raise SettingsError(f"cannot attach {path}: the model was started without --vision")
        most_tokens = min(self.model.context // _PICTURES_PER_CONTEXT, MAX_VISION_TOKENS)
        try:
            file, budget = Path(os.path.expanduser(path)), Budget()
            if file.exists() and not file.is_file():
                raise RequestError("is not a file")
            budget.check_bytes(file.stat().st_size)
            clip = decode_image(file.read_bytes(), most_tokens, budget)
        except OSError as error:
            raise SettingsError(f"cannot read {path}: {error.strerror}; check the path") from None
        except RequestError as error:
            raise SettingsError(f"{path} {error}") from None
        picture = Image.frombytes("RGB", clip.grid.size, clip.pixels[0])
        picture.save(png := io.BytesIO(), "PNG", compress_level=1)
        self._picture_urls.append(
            f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        )
        return (
            f"Attached {path} at {picture.width} x {picture.height}: {clip.grid.tokens:,} tokens."
        )

    def clear(self) -> None:
        self._turns, self._picture_urls, self._own_files = [], [], set()

    def save(self, path: str) -> None:
        """Replaces only a file that this conversation saved, and only once the new one is whole."""
        file = Path(os.path.expanduser(path)).absolute()
        text = json.dumps({"messages": self._messages()}, ensure_ascii=False, indent=2) + "\n"
        if os.path.lexists(file) and file not in self._own_files:
            raise SettingsError(f"{path} exists; choose another name")
        try:
            with tempfile.TemporaryDirectory(dir=file.parent) as folder:
                Path(folder, "chat").write_text(text, "utf-8", errors="replace")
                Path(folder, "chat").replace(file)
        except OSError as error:
            raise SettingsError(f"cannot write {path}: {error.strerror}") from None
        self._own_files.add(file)

    def load(self, path: str) -> int:
        """Takes a file in the shape of `--messages`, and returns how many messages it has."""
        try:
            content = parse_json(read_text("the chat", path))
            messages = content.get("messages", []) if isinstance(content, dict) else content
            read_chat({"messages": messages}).refuse_unreadable(self.model.vision)
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"{path} is not valid JSON: {error}") from None
        except RequestError as error:
            raise SettingsError(f"{path}: {error}") from None
        self.clear()
        self.system, self._turns = "", [*messages]
        if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
            self.system = self._turns.pop(0)["content"]
        return len(messages)

    def _messages(self) -> Messages:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self._turns]

    def _remember(self, question: dict[str, Any], display: ReplyDisplay) -> None:
        self._turns.append(question)
        self._picture_urls = []
        if display.reasoning or display.answer:
            reasoning = {"reasoning_content": display.reasoning} if display.reasoning else {}
            self._turns.append({"role": "assistant", "content": display.answer, **reasoning})
