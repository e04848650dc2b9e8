"""The regular expressions of schemas, as far as a lexer can follow them."""

import re

_TOKEN = re.compile(r"\(\?<?[=!]|\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[-+][0-9]{2}:[0-9]{2})?"
_UUID = "^{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}$"
_HEX = "[0-9a-fA-F]"

FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": _UUID.format(_HEX, _HEX, _HEX),
    **{f"uuid{version}": _UUID.format(_HEX, version, "[89abAB]") for version in range(1, 9)},
}

DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
PYDANTIC_DECIMAL_START = "^(?!^[-+.]*$)"
"""Some versions of pydantic spell `DECIMAL` with this lookahead."""


def without_lookarounds(pattern: str) -> str:
    """A pattern that matches all that this one does, and perhaps more."""
    kept, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOKAROUNDS:
            depth += token.startswith("(") - (token == ")")
        else:
            kept.append(token)
    return "".join(kept)


def for_whole_text(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored; a lexer's must match all."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    padded = []
    for tokens in alternatives:
        tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        padded.append("".join(tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]))
    return f"({'|'.join(padded)})"
