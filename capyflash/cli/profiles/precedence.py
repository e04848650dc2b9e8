"""A typed flag beats a profile's, and takes with it those that it would contradict."""

from collections.abc import Iterator

from capyflash.flags.parser import Given
from capyflash.flags.table import DRAFT_FIELDS

_PLACEMENT = ("device", "devices", "vision_device")
_CACHE_SIZES = (
    *("device_state_slots", "host_state_slots", "host_kv_mib", "max_private_continuations"),
    *("disk_cache_dir", "disk_cache_gib", "slot_save_path"),
)


def not_overruled(profile: Given, typed: Given) -> Given:
    dropped = {*typed, *_contradicted(profile, typed)}
    return {field: value for field, value in profile.items() if field not in dropped}


def _contradicted(profile: Given, typed: Given) -> Iterator[str]:
    def changed(field: str) -> bool:
        return field in typed and typed[field] != profile.get(field)

    if _ranks(typed) not in (None, _ranks(profile) or 1):
        yield from ("tp", "tp_split", "tp_ar_payload", "devices", "vision_device")
    if changed("device") or changed("devices"):
        yield from _PLACEMENT

    if typed.get("spec") == "off":
        yield from DRAFT_FIELDS
    elif changed("spec"):
        yield "draft_tokens"
        if typed["spec"] == "mtp":
            yield "drafter"

    both = profile | typed
    pool = both.get("kv_capacity")
    if isinstance(pool, int) and pool < both.get("max_context", 0):
        yield from ("kv_capacity", "max_context")
    if isinstance(typed.get("kv_capacity"), int):
        yield "vram_headroom_mib"

    if typed.get("vision") is False:
        yield from ("vision_device", "max_vision_tokens")
    if typed.get("prefix_reuse") is False:
        yield from _CACHE_SIZES
    if typed.keys() & {"api_key", "api_key_file"}:
        yield from ("api_key", "api_key_file")
    if typed.get("thinking") is False:
        yield from ("reasoning_effort", "default_reasoning_effort", "thinking_budget")
    if typed.keys() & {"reasoning_effort", "default_reasoning_effort", "thinking_budget"}:
        yield "thinking"


def _ranks(given: Given) -> int | None:
    return given.get("tp") or len(given.get("devices") or given.get("tp_split", ())) or None
