"""Markdown into the HTML that the page shows. All text in it is escaped."""

from collections.abc import Sequence
from functools import cache
from html import escape

from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments import highlight  # type: ignore[import-untyped]
from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]

from capyflash.frontend.markdown import Parser, split_blocks


def render(text: str) -> dict[str, str | int]:
    """The page keeps `finished`, and next time sends only what follows `finished_length`."""
    parser, renderer = _parser(), _Renderer()
    blocks = split_blocks(parser, text)
    return {
        "finished": renderer.render(blocks.finished, parser.options, {}),
        "unfinished": renderer.render(blocks.unfinished, parser.options, {}),
        # JavaScript counts a string's length in UTF-16 units.
        "finished_length": len(text[: blocks.finished_length].encode("utf-16-le")) // 2,
    }


class _Renderer(RendererHTML):
    """markdown-it calls each method for the tokens of that name."""

    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        language = next(iter(tokens[idx].info.split()), "")
        return (
            f'<figure class="code"><figcaption><span>{escape(language)}</span>'
            '<button type="button" class="copy-code">Copy</button></figcaption>'
            f"<pre><code>{_highlighted(tokens[idx].content, language)}</code></pre></figure>"
        )

    code_block = fence

    def link_open(
        self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType
    ) -> str:
        address = escape(str(tokens[idx].attrs["href"]))
        return f'<a href="{address}" title="{address}" target="_blank" rel="noopener noreferrer">'

    def th_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The page's content security policy forbids the style attribute that aligns a cell."""
        alignment = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{alignment}">'

    td_open = th_open


@cache
def _parser() -> Parser:
    return Parser()


def _highlighted(code: str, language: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return escape(code)
    return str(highlight(code, lexer, HtmlFormatter(nowrap=True)))
