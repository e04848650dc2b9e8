"""Runs a chat template, and knows which control tokens in its output the template wrote.

A template sees messages exactly as they are, so a user's "<|im_end|>" looks like the template's
own. It is therefore the template's spellings that are marked: in its string literals, the first
character of each control token is swapped for a lone surrogate, which no well-formed text holds.
A mark travels through any concatenation, and comparisons and searches look through it, so that
`'</think>' in content` keeps its meaning. Only marked spellings become control tokens.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

# The surrogates below these are the tokenizer's escapes.
_FIRST_WHOLE_MARK, _FIRST_PARTIAL_MARK = 0xDA00, 0xDC00
_QUESTIONS = ("startswith", "endswith", "find", "rfind", "index", "rindex", "count")
_SPLITS = ("split", "rsplit", "partition", "rpartition")
_SEARCHES = (
    *_QUESTIONS,
    *_SPLITS,
    "replace",
    "removeprefix",
    "removesuffix",
    "strip",
    "lstrip",
    "rstrip",
)
_COMPARING_TESTS = ("eq", "equalto", "==", "ne", "!=", "in")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Marks:
    """A whole mark opens a control token. A partial one opens a piece of one, such as `<|`."""

    def __init__(self, controls: Collection[str]) -> None:
        openers = sorted({control[0] for control in controls})
        self._whole = {opener: chr(_FIRST_WHOLE_MARK + i) for i, opener in enumerate(openers)}
        self._partial = {opener: chr(_FIRST_PARTIAL_MARK + i) for i, opener in enumerate(openers)}
        pairs = (*self._whole.items(), *self._partial.items())
        self._openers = {mark: opener for opener, mark in pairs}
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # A piece that opens with a letter could as well be a key or an ordinary word.
        tags = [control for control in controls if not control[0].isalnum()]
        self._prefixes = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._longest = max(map(len, tags), default=0)

    def marked(self, literal: str) -> str:
        text = self._control.sub(lambda found: self._whole[found[0][0]] + found[0][1:], literal)
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._prefixes:
                return text[:start] + self._partial[text[start]] + text[start + 1 :]
        return text

    def plain(self, value: Any) -> Any:
        """Without marks. Each is one character for one, so positions stay as they are."""
        if not isinstance(value, str):
            return type(value)(map(self.plain, value)) if type(value) in (list, tuple) else value
        if not value.isascii():
            for mark, opener in self._openers.items():
                value = value.replace(mark, opener)
        return value

    def controls_in(self, output: str, plain: str) -> Iterator[tuple[re.Match[str], bool]]:
        """Each control token that begins at a mark, and whether a literal held all of it."""
        for start in sorted(start for mark in self._openers for start in _places(mark, output)):
            if control := self._control.match(plain, start):
                yield control, ord(output[start]) < _FIRST_PARTIAL_MARK

    def search(self, text: str, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `str` as if nothing were marked. Pieces of `text` keep their marks."""
        if method == "replace":
            old, new, *count = args
            return new.join(self.search(text, "split", old, *count))
        if method == "strip":
            return self.search(self.search(text, "lstrip", *args), "rstrip", *args)
        result = getattr(self.plain(text), method)(*self.plain(args), **kwargs)
        if method in _QUESTIONS:
            return result
        if method in ("removeprefix", "lstrip"):
            return text[len(text) - len(result) :]
        if method in ("removesuffix", "rstrip"):
            return text[: len(result)]
        pieces, start = [], 0
        for piece in result:
            pieces.append(text[start : start + len(piece)])
            start += len(piece) + (len(args[0]) if method.endswith("split") else 0)
        return type(result)(pieces)


class Sandbox(ImmutableSandboxedEnvironment):
    """The environment that `transformers` gives a template, with marks added."""

    def __init__(self, marks: Marks, constants: Mapping[str, str]) -> None:
        extensions = [_Generation, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._marks = marks
        self.filters.update(tojson=_to_json, without_marks=marks.plain, replace=self._replace)
        self.tests.update({name: self._unmarked(self.tests[name]) for name in _COMPARING_TESTS})
        self.globals.update({name: marks.marked(text) for name, text in constants.items()})
        self.globals.update(raise_exception=_refuse, strftime_now=_format_now)

    def load(self, source: str) -> jinja2.Template:
        """Raises `jinja2.TemplateSyntaxError`."""
        tree = self.parse(source)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self._marks.marked(constant.value)
        for text in tree.find_all(nodes.TemplateData):
            text.data = self._marks.marked(text.data)
        operands: list[Any] = [*tree.find_all((nodes.Compare, nodes.Operand))]
        for operand in operands:
            plain = nodes.Filter(operand.expr, "without_marks", [], [], None, None)
            operand.expr = plain.set_lineno(operand.expr.lineno).set_environment(self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja reaches a message's keys only by way of an exception, which slows a long chat."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None) if callable(function) else None
        if isinstance(text, str) and function.__name__ in _SEARCHES and self._is_marked(args):
            options = {name: value for name, value in kwargs.items() if name == "maxsplit"}
            return self._marks.search(text, function.__name__, *args, **options)
        return super().call(context, function, *args, **kwargs)

    def _is_marked(self, args: tuple[Any, ...]) -> bool:
        return bool(self._marks.plain(args[:1]) != args[:1])

    def _replace(self, text: Any, old: Any, new: Any, count: int | None = None) -> str:
        args = (str(old), str(new), -1 if count is None else count)
        if self._is_marked(args):
            return str(self._marks.search(str(text), "replace", *args))
        return str(text).replace(*args)

    def _unmarked(self, test: Any) -> Callable[..., bool]:
        return lambda *operands: test(*self._marks.plain(operands))


def _places(character: str, text: str) -> Iterator[int]:
    """On a long chat this is many times faster than a regular expression."""
    place = -1
    while (place := text.find(character, place + 1)) >= 0:
        yield place


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model never saw in training."""
    text = json.dumps(value, ensure_ascii=False, **layout)
    if ensure_ascii:  # Marks are not escaped.
        return re.sub("[^\0-\x7f\ud800-\udfff]+", lambda run: json.dumps(run[0])[1:-1], text)
    return text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Generation(Extension):
    """`{% generation %}` marks what to train on; here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
