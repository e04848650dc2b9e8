"""The Markdown of replies, as both the chat page and the terminal read it.

It is CommonMark with tables and strikethrough, changed in four ways. HTML is plain text. A link
must be http, https or mailto. An image is a link to it, so that showing a reply fetches nothing.
Link definitions are plain text, so that no later block can change one that has been shown.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_LINE_END = re.compile(r"\r\n?|\n")
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default")
        self.disable("reference")
        self.core.ruler.push("reply", _rewrite_inline_tokens)

    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


@dataclass(frozen=True)
class Blocks:
    """A text that may still grow, split where more text can no longer change it."""

    finished: list[Token]
    finished_length: int
    """Characters of the text that `finished` covers."""
    unfinished: list[Token]


def split_blocks(parser: Parser, text: str) -> Blocks:
    """A block is finished once the first line of the next one is whole.

    Before that the line may still join it: after a list, "2" is a paragraph but "2. b" is an item.
    """
    tokens = parser.parse(text)
    line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
    for index, token in reversed([*enumerate(tokens)]):
        if token.level == 0 and token.map and token.map[0] + 1 < len(line_starts):
            # A table cuts a paragraph short by its second line, so that must be whole too.
            if token.type == "table_open" and token.map[0] + 2 >= len(line_starts):
                continue
            return Blocks(tokens[:index], line_starts[token.map[0]], tokens[index:])
    return Blocks([], 0, tokens)


def _rewrite_inline_tokens(state: StateCore) -> None:
    for token in state.tokens:
        if token.children:
            token.children = [*_rewritten(token.children)]


def _rewritten(tokens: list[Token]) -> Iterator[Token]:
    in_link = False
    for token in tokens:
        if token.type in ("link_open", "link_close"):
            in_link = token.type == "link_open"
        if token.type == "image":
            label = Token("text", "", 0, content=f"image: {token.content or token.attrs['src']}")
            link = Token("link_open", "a", 1, attrs={"href": token.attrs["src"]})
            yield from [label] if in_link else [link, label, Token("link_close", "a", -1)]
        elif token.type == "softbreak":  # Models end a line where they mean to, as in a poem.
            yield Token("hardbreak", "br", 0)
        else:
            yield token
