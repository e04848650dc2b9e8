"""Prompts that skip the chat template: text, token ids, lists of those, and gaps to fill."""

from collections.abc import Iterable, Sequence
from typing import Any

from capyflash.frontend.fields import invalid
from capyflash.frontend.prepare import Frontend

MAX_REPLIES = 2048

RawPrompt = Sequence[str | int]
"""Markup and token ids, which together make one prompt."""

# Qwen puts bars around these names, and StarCoder's family does not.
_SPELLINGS = ("<|{}|>", "<{}>")


def read_prompts(value: Any, choices: int) -> list[RawPrompt]:
    """An array that holds a token id is one prompt, and any other array is a list of prompts."""
    is_list = isinstance(value, list) and not any(type(item) is int for item in value)
    prompts = [
        [item] if isinstance(item, str) else item for item in (value if is_list else [value])
    ]
    if not prompts or not all(map(_is_prompt, prompts)):
        problem = "must be a non-empty string or array of token ids, or an array of those"
        raise invalid("prompt", problem, "invalid_prompt")
    if len(prompts) * choices > MAX_REPLIES:
        raise invalid("prompt", f"asks for over {MAX_REPLIES} replies; send fewer prompts")
    return prompts


def _is_prompt(value: Any) -> bool:
    is_pieces = isinstance(value, list) and all(type(piece) in (str, int) for piece in value)
    return is_pieces and any(piece != "" for piece in value)


def encode_prompts(frontend: Frontend, prompts: list[RawPrompt], start: bool) -> list[list[int]]:
    """With `start`, a prompt that opens with text gets the model's BOS token, if it has one."""
    frontend.check_size(piece for prompt in prompts for piece in prompt if isinstance(piece, str))
    encoded = []
    for prompt in prompts:
        tokens = [*frontend.tokenizer.start] if start and isinstance(prompt[0], str) else []
        for piece in prompt:
            tokens += frontend.encode(piece) if isinstance(piece, str) else [piece]
        frontend.check_ids("prompt", tokens, "invalid_prompt")
        encoded.append(tokens)
    return encoded


class FillInTheMiddle:
    """Asks for the text between a prefix and a suffix, in the form that code models learn."""

    def __init__(self, frontend: Frontend, param: str) -> None:
        """`param` is the field to blame if the model cannot do it."""
        self._tokenizer = frontend.tokenizer
        if not all(map(self._token, ("fim_prefix", "fim_suffix", "fim_middle"))):
            problem = "needs fill-in-the-middle tokens, which this model lacks"
            raise invalid(param, problem, "unsupported_parameter")
        # A model that has filled the gap goes on to another file, if it does not end the text.
        ends = map(self._token, ("fim_pad", "file_sep", "repo_name"))
        self.stop_tokens = [self._tokenizer.controls[end] for end in ends if end]

    def prompt(
        self, prefix: RawPrompt, suffix: RawPrompt, files: Sequence[tuple[str, str]] = ()
    ) -> RawPrompt:
        """`files` are the names and texts of other files, to show first. All text stays text."""
        return [
            self._files(files) + self._token("fim_prefix"),
            *self.as_text(prefix),
            self._token("fim_suffix"),
            *self.as_text(suffix),
            self._token("fim_middle"),
        ]

    def as_text(self, pieces: Iterable[str | int]) -> RawPrompt:
        return [self._tokenizer.escape(p) if isinstance(p, str) else p for p in pieces]

    def _files(self, files: Sequence[tuple[str, str]]) -> str:
        repository, separator = self._token("repo_name"), self._token("file_sep")
        escape = self._tokenizer.escape
        if not (files and repository and separator):
            return "".join(escape(text) for _, text in files)
        listed = "".join(separator + escape(f"{name}\n{text}") for name, text in files)
        # The request names neither the project nor the file to fill, so these are llama-server's.
        return f"{repository}myproject\n{listed}{separator}filename\n"

    def _token(self, name: str) -> str:
        """The token's spelling in this model, or nothing."""
        spellings = (spelling.format(name) for spelling in _SPELLINGS)
        return next((text for text in spellings if text in self._tokenizer.controls), "")
