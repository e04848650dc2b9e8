"""Drafts copied from earlier in the same sequence."""


class NgramIndex:
    """Finds what followed the latest earlier occurrence of a sequence's last few tokens."""

    def __init__(self, tokens: list[int], match_lengths: tuple[int, ...]):
        """`tokens` is the live list, which only grows. Longer matches are tried first."""
        self._tokens = tokens
        self._ends: dict[int, dict[int, int]] = {length: {} for length in match_lengths}
        self._indexed = 0

    def catch_up(self, stop: int) -> None:
        """Indexes the runs that end before `stop`; prefill does so while the GPU is busy."""
        for length, ends in self._ends.items():
            first = max(self._indexed, length)
            if first < stop:
                columns = (self._tokens[first - i : stop - i] for i in range(length, 0, -1))
                runs = map(hash, zip(*columns, strict=True))
                ends.update(zip(runs, range(first, stop), strict=True))
        self._indexed = max(self._indexed, stop)

    def propose(self, count: int) -> list[int]:
        tokens = self._tokens
        self.catch_up(len(tokens))
        for length, ends in self._ends.items():
            suffix = tokens[-length:]
            end = ends.get(hash(tuple(suffix)))
            if end is not None and tokens[end - length : end] == suffix:
                # If the copy reaches the end of the tokens, it repeats what it has copied.
                period = len(tokens) - end
                return [tokens[end + i % period] for i in range(count)]
        return []
