"""How the server is set up, apart from its engine."""

from dataclasses import dataclass, field

from capyflash.errors import SettingsError

MAX_JSON_DEPTH = 2000


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Fields are named after their flags."""

    version: str
    host: str = "127.0.0.1"
    port: int = 8080
    model_id: str | None = None
    api_key: str | None = field(default=None, repr=False)
    cors: bool = False
    cors_origins: tuple[str, ...] = ()
    """The only web pages that may call. Empty leaves the choice to `cors`."""
    max_request_mib: int = 384
    max_request_json_depth: int = 1000
    response_store_max_records: int = 1024
    response_store_max_mib: int = 256
    keep_alive_ms: int = 5000
    request_log_jsonl: str | None = None
    log_stats_interval_ms: int = 5000
    idle_unload_seconds: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise SettingsError(f"--port must be 0 to 65535, not {self.port}")
        if self.max_request_json_depth > MAX_JSON_DEPTH:
            raise SettingsError(f"--max-request-json-depth must be at most {MAX_JSON_DEPTH}")
        if self.model_id == "":
            raise SettingsError("--model-id is empty; give a name, or drop the flag")

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_mib * 2**20
