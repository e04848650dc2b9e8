"""Draws Markdown on a terminal while it is being written.

A finished block is printed once. The unfinished one is redrawn beneath it, and only as much of it
as the screen holds, so the cost of a redraw does not grow with the reply.
"""

from typing import ClassVar

from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from capyflash.cli.display import printable
from capyflash.frontend.markdown import Parser, split_blocks

_REDRAWS_PER_SECOND = 12
_SHORT_BLOCK_CHARACTERS = 2000
_LONG_BLOCK_GROWTH = 1 / 16
# Only the terminal's own colours and background are used, so that light and dark themes both work.
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})


class MarkdownWriter:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(theme=_THEME)
        self._parser = Parser()
        self._unprinted = ""
        self._next_parse_length = 0
        self._live = Live(
            console=self._console,
            get_renderable=self._preview,
            refresh_per_second=_REDRAWS_PER_SECOND,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def write(self, text: str) -> None:
        self._unprinted += printable(text)
        self._live.start()
        if "\n" not in text or len(self._unprinted) < self._next_parse_length:
            return
        blocks = split_blocks(self._parser, self._unprinted)
        self._unprinted = self._unprinted[blocks.finished_length :]
        self._print(blocks.finished)
        # A long block is parsed again only once it has grown by a fixed fraction.
        length = len(self._unprinted)
        is_long = length > _SHORT_BLOCK_CHARACTERS
        self._next_parse_length = int(length * (1 + _LONG_BLOCK_GROWTH)) if is_long else 0

    def finish(self) -> None:
        rest, self._unprinted = self._unprinted, ""
        self._live.stop()
        self._print(self._parser.parse(rest))

    def _print(self, tokens: list[Token]) -> None:
        if tokens:
            self._live.refresh()  # Printing redraws the last preview, which still has these blocks.
            self._console.print(Text("\n").join([*self._lines(tokens), Text()]))

    def _preview(self) -> Text:
        width, height = self._console.size
        lines = self._unprinted.split("\n")
        # The first two lines say what the block is: a fence's language, or a table's columns.
        visible = [line[-width * height :] for line in (*lines[:2], *lines[2:][-height:])]
        drawn = self._lines(self._parser.parse("\n".join(visible)))
        return Text("\n").join(drawn[-max(1, height - 2) :])

    def _lines(self, tokens: list[Token]) -> list[Text]:
        lines: list[Text] = []
        for segments in self._console.render_lines(_Markdown(tokens), pad=False):
            # Parsing can make control characters anew, as from %1b in a link.
            line = Text.assemble(*((printable(s.text), s.style or "") for s in segments))
            line.rstrip()
            if line or lines:
                lines.append(line)
        while lines and not lines[-1]:
            lines.pop()
        return lines


class _Code(CodeBlock):
    """Without a margin, so that it can be copied from the screen."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    """It wraps a word that is too long for its cell, where Rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    """Rich's renderer, on the tokens of our own parser."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = tokens
