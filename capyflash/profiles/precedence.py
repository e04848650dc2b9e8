"""An explicit flag beats a profile's, and takes with it those that it would contradict."""

from collections.abc import Iterator

from capyflash.flags.parser import FlagValues
from capyflash.flags.table import DRAFT_FIELDS

_PLACEMENT = ("device", "devices", "vision_device")
_CACHE_SIZES = (
    *("device_state_slots", "host_state_slots", "host_kv_mib", "max_private_continuations"),
    *("host_cache_mib", "disk_cache_dir", "disk_cache_gib", "slot_save_path"),
)


def not_overruled(profile: FlagValues, explicit: FlagValues) -> FlagValues:
    dropped = {*explicit, *_contradicted(profile, explicit)}
    return {field: value for field, value in profile.items() if field not in dropped}


def _contradicted(profile: FlagValues, explicit: FlagValues) -> Iterator[str]:
    def changed(field: str) -> bool:
        return field in explicit and explicit[field] != profile.get(field)

    if _ranks(explicit) not in (None, _ranks(profile) or 1):
        yield from ("tp", "tp_split", "tp_ar_payload", "devices", "vision_device")
    if changed("device") or changed("devices"):
        yield from _PLACEMENT

    if explicit.get("spec") == "off":
        yield from DRAFT_FIELDS
    elif changed("spec"):
        yield "draft_tokens"
        if explicit["spec"] == "mtp":
            yield "drafter"

    both = profile | explicit
    pool = both.get("kv_capacity")
    if isinstance(pool, int) and pool < both.get("max_context", 0):
        yield from ("kv_capacity", "max_context")
    if isinstance(explicit.get("kv_capacity"), int):
        yield "vram_headroom_mib"

    if explicit.get("vision") is False:
        yield from ("vision_device", "max_vision_tokens")
    if explicit.get("prefix_reuse") is False:
        yield from _CACHE_SIZES
    if explicit.keys() & {"api_key", "api_key_file"}:
        yield from ("api_key", "api_key_file")
    if explicit.get("thinking") is False:
        yield from ("reasoning_effort", "default_reasoning_effort", "thinking_budget")
    if explicit.keys() & {"reasoning_effort", "default_reasoning_effort", "thinking_budget"}:
        yield "thinking"


def _ranks(flags: FlagValues) -> int | None:
    return flags.get("tp") or len(flags.get("devices") or flags.get("tp_split", ())) or None
