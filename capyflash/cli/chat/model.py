"""What a conversation needs from whatever answers it."""

from dataclasses import dataclass
from typing import Any, Protocol

from capyflash.cli.display import ReplyDisplay

Messages = list[dict[str, Any]]
"""In the shape of OpenAI's Chat Completions."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    decode_tok_s: float
    cut: bool
    """The reply met its limit or the end of the context."""


class Model(Protocol):
    name: str
    context: int
    vision: bool

    def reply(self, messages: Messages, display: ReplyDisplay) -> Usage:
        """Shows the reply as it arrives. `KeyboardInterrupt` cancels it."""
