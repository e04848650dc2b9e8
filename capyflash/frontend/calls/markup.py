"""The tags around a call, and patterns for markup that arrives in pieces."""

import re
from collections.abc import Sequence

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
OPEN, CLOSE = "\ud800", "\ud801"
"""Those two tags are control tokens. They reach the parser as characters that no text can hold."""

GAP = r"\s{0,64}"
NEWLINE = r"\n?"
NAME = r"([^<>\n\ud800\ud801]{1,256})"


def spelled_out(text: str) -> str:
    return text.replace(OPEN, OPEN_TAG).replace(CLOSE, CLOSE_TAG)


def names_in(match: re.Match[str]) -> list[str]:
    return [name.strip(" \"'") for name in match.groups() if name]


class Markup:
    """Alternative forms, each a sequence of literal text, `GAP`, `NEWLINE` and `NAME`."""

    def __init__(self, *forms: Sequence[str]) -> None:
        atoms = [[atom for step in form for atom in self._atoms(step)] for form in forms]
        self.whole = re.compile("|".join("".join(form) for form in atoms))
        cut_short = ("".join(rf"(?:{atom}|\Z)" for atom in form) for form in atoms)
        self.begun = re.compile(rf"(?:{'|'.join(cut_short)})\Z")
        """Matches where the text ends in the start of a form."""

    @staticmethod
    def _atoms(step: str) -> list[str]:
        return [step] if step in (GAP, NAME, NEWLINE) else [re.escape(char) for char in step]
