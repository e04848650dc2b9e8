"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through up to the first stop string to be completed."""

    def __init__(self, stops: Sequence[str], keeps_match: bool = False) -> None:
        self.enabled = True
        self._keeps_match = keeps_match
        self._stops = stops
        self._prefixes = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if not (self._stops and self.enabled):
            return text
        if self.matched is not None:
            return ""
        text = self.flush() + text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return text[: end if self._keeps_match else start]
        starts = range(max(0, len(text) - self._longest), len(text))
        cut = next((at for at in starts if text[at:] in self._prefixes), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
