"""How an engine is set up. Every rank gets the same settings."""

from typing import Literal, get_args

import msgspec

from capyflash.errors import SettingsError

Spec = Literal["off", "auto", "mtp", "dflash", "dflash2"]
KvDtype = Literal["bf16", "int8", "fp8", "nvfp4", "k8v4", "rk8v4", "rk4v4"]
PrefillPrecision = Literal["auto", "bf16", "int8", "fp8", "nvfp4"]
Payload = Literal["bf16", "int8"]
CudaSync = Literal["spin", "blocking", "yield", "auto"]

MAX_CONCURRENCY = 16
MAX_MTP_DRAFTS = 5
MAX_BLOCK_DRAFTS = 15
MAX_NGRAM_DRAFTS = 63
MAX_VISION_TOKENS = 16384


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Fields are named after their flags. Impossible values raise `SettingsError`."""

    model: str
    """A local `.ninfer` or `.gguf` file, or Hugging Face folder."""
    random_weights: str | None = None
    quantize: str | None = None

    tp: int = 1
    device: int | Literal["cpu"] | None = None
    devices: tuple[int, ...] | None = None
    tp_split: tuple[float, ...] | None = None
    tp_mailbox: bool = True
    tp_peer_access: bool = True
    tp_ar_payload: Payload = "bf16"
    cuda_graph: bool = True
    cuda_sync: CudaSync = "spin"

    max_context: int | None = None
    """None takes the most that the model and the memory allow."""
    kv_capacity: int | Literal["auto"] | None = None
    vram_headroom_mib: int | None = None
    kv_dtype: KvDtype = "bf16"
    prefill_chunk: int = 1024
    prefill_precision: PrefillPrecision = "auto"
    max_concurrency: int = 1
    max_pending_requests: int = 256
    pending_timeout_ms: int = 600_000
    decode_share: float = 0.5
    kv_lease_window: int = 4096
    gdn_state_fp16: bool = False
    embedding_host: bool = False
    embedding_q4: bool = False
    rope_yarn_factor: float = 1.0

    prefix_reuse: bool = True
    endpoint_reuse: bool = True
    device_state_slots: int | None = None
    host_state_slots: int | None = None
    host_kv_mib: int | None = None
    host_cache_mib: int | None = None
    """The most that the two host tiers, snapshots and KV, may take together."""
    max_private_continuations: int | None = None
    disk_cache_dir: str | None = None
    disk_cache_gib: float | None = None
    slot_save_path: str | None = None

    spec: Spec = "off"
    draft_tokens: int | None = None
    draft_tree: int | None = None
    """Drafts in a round's tree. 0 keeps to chains; None leaves it to `spec`."""
    drafter: str | None = None
    """A local folder with a DFlash or DFlash2 checkpoint."""
    lm_head_draft: bool = False
    ngram_draft_tokens: int = 0

    vision: bool = False
    mmproj: str | None = None
    """The vision file of a GGUF model. None looks for one beside the model."""
    vision_device: int | None = None
    max_vision_tokens: int = MAX_VISION_TOKENS

    stall_timeout_seconds: float = 30.0

    def __post_init__(self) -> None:
        for name, choices in (
            ("spec", Spec),
            ("kv_dtype", KvDtype),
            ("cuda_sync", CudaSync),
            ("prefill_precision", PrefillPrecision),
            ("tp_ar_payload", Payload),
        ):
            _require(
                getattr(self, name) in get_args(choices),
                f"{_flag(name)} must be one of {', '.join(get_args(choices))}",
            )
        self._check_devices()
        self._check_capacity()
        self._check_cache()
        self._check_drafting()
        self._check_vision()
        _require(0 < self.stall_timeout_seconds < 1e6, "--stall-timeout-seconds must be positive")

    def _check_devices(self) -> None:
        _require(self.tp in (1, 2), "--tp must be 1 or 2")
        _require(
            self.device in (None, "cpu") or (isinstance(self.device, int) and self.device >= 0),
            "--device must be cpu or a CUDA device number",
        )
        if self.devices is not None:
            _require(self.device != "cpu", "--device cpu conflicts with --devices; drop one")
            _require(
                len(self.devices) == self.tp and min(self.devices) >= 0,
                f"--devices needs one CUDA device number per rank, and --tp is {self.tp}",
            )
            _require(
                self.device in (None, self.devices[0]),
                "--device must be the first of --devices; drop --device",
            )
        elif self.tp == 2:
            _require(
                self.device in (None, 0, "cpu"),
                "--tp 2 alone means devices 0,1; name others with --devices A,B",
            )
        _require(self.tp == 2 or self.tp_ar_payload == "bf16", "--tp-ar-payload int8 needs --tp 2")
        if self.tp_split is not None:
            _require(self.tp == 2, "--tp-split needs --tp 2")
            _require(
                len(self.tp_split) == 2 and all(0 < s < 1e9 for s in self.tp_split),
                "--tp-split takes two positive shares, such as 3,2",
            )

    def _check_capacity(self) -> None:
        _require(self.max_context is None or self.max_context > 1, "--max-context must be over 1")
        if self.kv_capacity not in (None, "auto"):
            _require(
                isinstance(self.kv_capacity, int) and self.kv_capacity >= (self.max_context or 2),
                "--kv-capacity must be auto or at least --max-context",
            )
        if self.vram_headroom_mib is not None:
            _require(self.vram_headroom_mib >= 0, "--vram-headroom-mib cannot be negative")
            _require(
                self.kv_capacity == "auto" or (self.kv_capacity, self.max_context) == (None, None),
                "--vram-headroom-mib needs --kv-capacity auto",
            )
        _require(
            self.prefill_chunk > 0 and self.prefill_chunk % 128 == 0,
            "--prefill-chunk must be a positive multiple of 128",
        )
        self._check_range("max_concurrency", 1, MAX_CONCURRENCY)
        _require(self.max_pending_requests >= 0, "--max-pending-requests cannot be negative")
        _require(self.pending_timeout_ms > 0, "--pending-timeout-ms must be positive")
        _require(0 <= self.decode_share < float("inf"), "--decode-share cannot be negative")
        _require(self.kv_lease_window >= 0, "--kv-lease-window cannot be negative")

    def _check_cache(self) -> None:
        _require(1 <= self.rope_yarn_factor <= 4, "--rope-yarn-factor must be 1 to 4")
        sizes = ("device_state_slots", "host_state_slots", "host_kv_mib", "host_cache_mib")
        for name in sizes:
            _require((getattr(self, name) or 0) >= 0, f"{_flag(name)} cannot be negative")
        if self.max_private_continuations is not None:
            self._check_range("max_private_continuations", 1, 1024)
        _require(
            (self.disk_cache_dir is None) == (self.disk_cache_gib is None),
            "--disk-cache-dir and --disk-cache-gib go together",
        )
        _require(
            self.disk_cache_gib is None or 0 < self.disk_cache_gib < float("inf"),
            "--disk-cache-gib must be positive",
        )
        for name in (*sizes, "max_private_continuations", "disk_cache_dir", "slot_save_path"):
            _require(
                self.prefix_reuse or getattr(self, name) is None,
                f"--no-prefix-reuse conflicts with {_flag(name)}; drop one",
            )
        none_on_host = 0 in (self.host_state_slots, self.host_cache_mib)
        _require(
            not (self.stores_files and self.device_state_slots == 0 and none_on_host),
            "files are restored into state slots; raise --device-state-slots or --host-state-slots",
        )

    @property
    def stores_files(self) -> bool:
        return bool(self.disk_cache_dir or self.slot_save_path)

    def _check_drafting(self) -> None:
        self._check_range("ngram_draft_tokens", 0, MAX_NGRAM_DRAFTS)
        if self.spec == "off":
            _require(self.draft_tokens is None, "--draft-tokens needs --spec")
            _require(self.drafter is None, "--drafter needs --spec dflash, dflash2 or auto")
            _require(not self.lm_head_draft, "--lm-head-draft needs --spec")
        if self.spec == "mtp":
            _require(self.drafter is None, "--drafter conflicts with --spec mtp; drop one")
        if self.draft_tokens is not None:
            most = MAX_MTP_DRAFTS if self.spec == "mtp" else MAX_BLOCK_DRAFTS
            self._check_range("draft_tokens", 1, most)
        if self.draft_tree is not None:
            self._check_range("draft_tree", 0, MAX_BLOCK_DRAFTS)

    def _check_vision(self) -> None:
        self._check_range("max_vision_tokens", 64, MAX_VISION_TOKENS)
        if self.vision_device is not None:
            _require(self.vision, "--vision-device needs --vision")
            _require(
                self.vision_device in self._device_numbers,
                "--vision-device must be one of the model's devices: "
                + ", ".join(map(str, self._device_numbers)),
            )

    @property
    def vision_rank(self) -> int:
        return 0 if self.vision_device is None else self._device_numbers.index(self.vision_device)

    @property
    def _device_numbers(self) -> tuple[int, ...]:
        """On the CPU, ranks stand in for devices."""
        first = self.device if isinstance(self.device, int) else 0
        return self.devices or tuple(range(first, first + self.tp))

    def _check_range(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        _require(least <= value <= most, f"{_flag(name)} must be {least} to {most}, not {value}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise SettingsError(message)
