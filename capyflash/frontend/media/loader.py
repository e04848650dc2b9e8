"""A request's images and videos, decoded within its budget."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence

from capyflash.errors import RequestError
from capyflash.frontend.chat import Media
from capyflash.frontend.fields import invalid
from capyflash.frontend.media.clip import Clip
from capyflash.frontend.media.limits import MAX_PARTS, Budget
from capyflash.frontend.media.sources import read_source
from capyflash.frontend.options import Policy

CACHE_BYTES = 256 * 2**20


class MediaLoader:
    """Caches the latest clips by their files' contents, since a chat resends them every turn."""

    def __init__(self, policy: Policy, cache_bytes: int = CACHE_BYTES) -> None:
        self._policy = policy
        self._free_bytes = cache_bytes
        self._cache: OrderedDict[tuple[str, bytes], Clip] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, parts: Sequence[Media]) -> list[Clip]:
        if len(parts) > MAX_PARTS:
            problem = f"takes the request over {MAX_PARTS} images and videos; send fewer"
            raise invalid(parts[MAX_PARTS].param, problem, "media_budget_exceeded")
        budget = Budget()
        return [self._load(part, budget) for part in parts]

    def _load(self, part: Media, budget: Budget) -> Clip:
        try:
            data = read_source(part.source, self._policy, budget)
            key = (part.kind, hashlib.sha256(data).digest())
            clip = self._cache.get(key) or self._decode(part.kind, data, budget)
            budget.check_pixels(pixels := clip.size // 3)
        except RequestError as error:
            raise invalid(part.param, str(error), error.code) from None
        budget.pixels -= pixels
        self._remember(key, clip)
        return clip

    def _decode(self, kind: str, data: bytes, budget: Budget) -> Clip:
        # Imported on first use: most processes never see a picture.
        if kind == "video":
            from capyflash.frontend.media.video import decode_video

            return decode_video(data, self._policy.max_vision_tokens, budget)
        from capyflash.frontend.media.image import decode_image

        return decode_image(data, self._policy.max_vision_tokens, budget)

    def _remember(self, key: tuple[str, bytes], clip: Clip) -> None:
        with self._lock:
            if self._cache.pop(key, None) is None:
                self._free_bytes -= clip.size
            self._cache[key] = clip
            while self._free_bytes < 0:
                self._free_bytes += self._cache.popitem(last=False)[1].size
