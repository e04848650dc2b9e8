"""python -m bench.replay MODEL [--device cpu] [--tp 2]: how much the prefix cache recomputes.

Four agents share a system text and take turns. Two get their reasoning back on the next turn and
two lose it; a title request follows every reply; the device's cache holds about one chat. A token
is really new if no earlier prompt or reply began the same way up to it.
"""

import argparse
import random

from capyflash.engine.core import Core
from capyflash.runtime.settings import Settings
from tests.driver import generate

CHATS, TURNS = 4, 8
SYSTEM_TOKENS, REASONING_TOKENS, ANSWER_TOKENS = 1500, 24, 12
CONTEXT = 5120


def common_prefix(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def replay(core: Core) -> tuple[int, int, int]:
    """Prompt tokens sent, computed, and really new."""
    rng, opener = random.Random(0), core._ranks.vocabulary.turn_token
    seen: list[list[int]] = [[]]
    totals = [0, 0, 0]

    def turn(length: int) -> list[int]:
        return [opener, *rng.choices(range(3, 200), k=length)]

    def ask(prompt: list[int], length: int) -> list[int]:
        outcome = generate(core, prompt, length).outcome
        known = max(common_prefix(prompt, earlier) for earlier in seen)
        for index, skipped in enumerate((0, outcome.cached_tokens, known)):
            totals[index] += len(prompt) - skipped
        seen.append(prompt + outcome.token_ids[:-1])
        return outcome.token_ids

    system, opening, title_system = turn(SYSTEM_TOKENS), turn(4), turn(40)
    chats = [list(system) for _ in range(CHATS)]
    for _ in range(TURNS):
        for index in rng.sample(range(CHATS), CHATS):
            chat = chats[index]
            chat += turn(rng.randrange(50, 400)) + opening
            reply = ask(chat, REASONING_TOKENS + ANSWER_TOKENS)
            chat += reply if index % 2 else reply[REASONING_TOKENS:]
            ask(title_system + turn(60) + opening, 4)
    return totals[0], totals[1], totals[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu"])
    parser.add_argument("--tp", type=int, default=1)
    with Core(Settings(**vars(parser.parse_args()), max_context=CONTEXT)) as core:
        sent, computed, new = replay(core)
    print(f"sent {sent}, computed {computed}, really new {new}: {computed / new:.3f} times")


if __name__ == "__main__":
    main()
