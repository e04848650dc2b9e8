"""python -m bench.edits MODEL: tokens a round with n-gram drafts alone, on small edits of files.

It uses only the public interface, so it runs against any release.
"""

import argparse
import importlib
import inspect

from capyflash import Engine

# Functions of Python's standard library, and what to do to each.
_EDITS = (
    ("colorsys", "hsv_to_rgb", "rename the variable `f` to `fraction`"),
    ("bisect", None, "rename `lo` to `low`"),
    ("textwrap", "dedent", "rename the variable `margin` to `prefix`"),
    ("fnmatch", "filter", "rename the variable `result` to `matches`"),
    ("heapq", "_siftup", "rename `childpos` to `child`"),
)
_MOST_TOKENS = 500


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.edits", description=__doc__)
    parser.add_argument("model")
    tokens = rounds = 0
    with Engine(parser.parse_args().model, ngram_draft_tokens=15, max_context=4096) as engine:
        for name, function, edit in _EDITS:
            module = importlib.import_module(name)
            source = inspect.getsource(getattr(module, function) if function else module)
            prompt = f"```python\n{source}```\nReturn this whole file, but {edit}."
            reply = engine.generate(prompt, max_new=_MOST_TOKENS, temperature=0)
            own = len(reply.token_ids) - 1
            print(
                f"{name:<12}{own:>5} tokens, {own / reply.outcome.rounds:.2f} a round", flush=True
            )
            tokens, rounds = tokens + own, rounds + reply.outcome.rounds
    print(f"{'all':<12}{tokens:>5} tokens, {tokens / rounds:.2f} a round")


if __name__ == "__main__":
    main()
