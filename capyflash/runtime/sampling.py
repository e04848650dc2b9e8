"""How a request's tokens are drawn."""

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """Applied in the order of the fields. The draw depends only on seed, position and logits."""

    logit_bias: dict[int, float] = {}
    repetition_penalty: float = 1.0
    """Over the prompt and the output; the next two count the output alone."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 20
    """At least 1; the vocabulary size or more keeps every token."""
    temperature: float = 0.0
    """0 is greedy."""
    min_p: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    """Taken modulo 2**64."""
    repeatable: bool = False
    """The same prompt must give the same bits again, though it will then start from a snapshot."""


class Logprobs(msgspec.Struct, frozen=True):
    """The model's own distribution at one token, before penalties, masks and temperature."""

    chosen: float
    top: list[tuple[int, float]]
