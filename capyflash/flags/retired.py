"""Flags of other servers that capyflash does not have. docs/migrating.md lists the same."""

from dataclasses import dataclass

from capyflash.errors import SettingsError


@dataclass(frozen=True)
class Ignored:
    reason: str
    takes_value: bool = False


def _ignored(reason: str, switches: str = "", with_values: str = "") -> dict[str, Ignored]:
    flags = dict.fromkeys(switches.split(), Ignored(reason))
    return flags | dict.fromkeys(with_values.split(), Ignored(reason, takes_value=True))


# fmt: off
# These flags of ninfer and its forks only tune that engine, so a command line starts without them.
IGNORED = {
    **_ignored("--prefill-precision chooses a long prefill's products", "--prefill-cublas"),
    **_ignored(
        "that is always on",
        "--structured-output --unload-endpoints --kv-lease-growth --disk-kv-restore "
        "--adaptive-mtp --lenient-assistant-history --lenient-image-detail "
        "--unconstrained-response-format",
    ),
    **_ignored(
        "the kernels need no tuning",
        "--fast-prefill-kernel --no-prefill-cublas-projections --no-prefill-a8 --mlp-a8-decode "
        "--wddm-evictable-budget",
        "--device-profile --device-profile-path --cuda-graph-allowance-mib --gpu-clock-floor "
        "--context-cost-presets",
    ),
    **_ignored(
        "weights keep their format unless --quantize is given",
        "--lm-head-q4 --lm-head-q6 --embedding-q6 --mtp-experts-q4",
    ),
    **_ignored(
        "the cache chooses its own snapshots, and keeps those that are worth most",
        "--auto-long-anchors --branch-anchors --no-endpoint-anchors --auto-prefix-grid "
        "--derive-session-keys --release-diverged-checkpoints --thorough-admission-search "
        "--recency-eviction --value-aware-demote --use-alt-prefix-caching "
        "--use-original-prefix-caching --disk-kv-directstorage",
        "--max-shared-prefixes --max-long-anchors-per-continuation --long-anchor-spacing "
        "--progress-anchor-tokens --max-cache-markers-per-request --context-cache-policy "
        "--device-snapshot-slots --cache-taps-per-request --cache-tap-ladder --cache-tap-min-gap",
    ),
    **_ignored(
        "--host-cache-mib alone sizes the host cache",
        with_values="--host-cache-reserve-mib --host-cache-max-mib --host-cache-percent",
    ),
    **_ignored(
        "--decode-share divides the time between prompts and replies",
        "--concurrent-prefill", "--decode-rounds-per-prefill",
    ),
    **_ignored(
        "drafts are tuned by --draft-tokens, --lm-head-draft and --ngram-draft-tokens",
        "--full-draft-head --ngram-native-sessions",
        "--draft-min-p --mtp-attention-window --ngram-min-match --ngram-archive-mib "
        "--ngram-session-mib --lookup-ngram",
    ),
    **_ignored(
        "the request workers have fixed budgets for media",
        with_values="--media-cache-mib --media-live-mib --media-preprocess-threads",
    ),
    **_ignored(
        "the log, the chat page and the handling of faults have one form",
        "--no-webui --recover-invariant-failures",
        "--log-colours --log-stats-panel --request-log-max-mib --request-log-keep",
    ),
}

# Ignoring these would change what the server does, so each names what to use instead.
_INSTEAD = {
    # ninfer and its forks
    "--disk-cache-dir and --disk-cache-gib":
        "--auto-save-evicted --disk-kv-path --disk-kv-gib --prefix-cache-file",
    "--kv-dtype rk4v4": "--kv-dtype=rk4v4-e8 --kv-dtype=rk2v4-e8",
    "--rope-yarn-factor":
        "--rope-yarn --rope-scaling-factor --rope-scaling-original-context --rope-scaling "
        "--rope-scale --yarn-orig-ctx",
    "--idle-unload-seconds":
        "--unload-idle-seconds --sleep-idle-seconds --model-suspend --enable-sleep-mode",
    "--vision and --vision-device":
        "--vision-cpu --vision-residency --vision-offload --limit-mm-per-prompt",
    "the request field continue_final_message": "--assistant-prefill --prefill-assistant",
    # llama-server and vLLM
    "MODEL, with no flag before it": "-m --model -hf -hfr --hf-repo --hf-file --model-path",
    "--max-context": "-c --ctx-size --max-model-len --context-length",
    "--tp 2 for two cards or --device cpu for none, since a model's layers are never divided":
        "-ngl --n-gpu-layers --gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe --cpu-offload-gb",
    "--tp": "-tp --tensor-parallel-size --tp-size -sm --split-mode -pp --pipeline-parallel-size",
    "--tp-split": "-ts --tensor-split",
    "--device or --devices": "-mg --main-gpu -dev",
    "--max-concurrency": "-np --parallel --max-num-seqs",
    "--prefill-chunk": "-b --batch-size -ub --ubatch-size --max-num-batched-tokens",
    "--kv-dtype": "-ctk --cache-type-k -ctv --cache-type-v --kv-cache-dtype",
    "--kv-capacity auto and --vram-headroom-mib": "--gpu-memory-utilization --fit",
    "--host-cache-mib": "-cram --cache-ram --swap-space",
    "--no-prefix-reuse": "--no-cache-prompt --no-enable-prefix-caching",
    "--no-cuda-graph": "--enforce-eager",
    "--quantize": "-q --quantization",
    "--spec": "--spec-type --speculative-config",
    "--drafter": "-md --model-draft --spec-draft-model",
    "--draft-tokens": "--draft --draft-max --spec-draft-n-max --num-speculative-tokens",
    "--model-id": "-a --alias --served-model-name",
    "--cors": "--allowed-origins",
    "--chat-template": "--chat-template-file",
    "--no-thinking or --default-reasoning-effort":
        "-rea --reasoning --chat-template-kwargs --default-chat-template-kwargs",
    "--default-thinking-budget": "--reasoning-budget",
    "--default-max-tokens or --max-new": "-n --predict --n-predict",
    "--prompt": "-p",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--seed": "-s",
    "--log-level": "-v --verbose",
    "no flag, since capyflash does that by itself":
        "--jinja -fa --flash-attn -cb --cont-batching --metrics --slots --reasoning-format -t "
        "--threads --no-mmap --mlock --cache-reuse --dtype --trust-remote-code "
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
        "--tool-call-parser --reasoning-parser",
}
# fmt: on
REFUSED = {
    flag.replace("=", " "): instead for instead, flags in _INSTEAD.items() for flag in flags.split()
}


def sift(words: list[str]) -> tuple[list[str], list[str]]:
    """The words to parse, and a notice for each flag left out. Values follow an `=`."""
    kept, notices = [], []
    for word in words:
        name, has_value, value = word.partition("=")
        # vLLM takes underscores as well as hyphens.
        for spelling in (name.replace("_", "-"), f"{name} {value}"):
            if spelling in REFUSED:
                raise SettingsError(f"{spelling} is not supported; use {REFUSED[spelling]}")
        if word == "--host-cache-mib=auto":
            notices.append("--host-cache-mib auto leaves the host cache at its default size")
        elif name not in IGNORED:
            kept.append(word)
        elif IGNORED[name].takes_value and not has_value:
            raise SettingsError(f"{name} lacks its value; it has no effect here, so drop it")
        else:
            notices.append(f"{name} has no effect here: {IGNORED[name].reason}")
    return kept, notices
