"""The one table of command-line options. Importing it loads nothing heavy, so --help is quick.

An option is named after the field that it sets, in `Settings`, `Options`, `Policy` or
`ServerSettings`. An option that is not given leaves that field's default.
"""

import os
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from capyflash.frontend.options import EFFORTS
from capyflash.runtime.settings import KvDtype, Payload, PrefillPrecision

ANSWER, CHAT, SERVE = "answer", "chat", "serve"
BENCH, PLAN, DOCTOR = "bench", "plan", "doctor"
CONVERT, INSPECT, PERPLEXITY, UPGRADE = "convert", "inspect", "perplexity", "upgrade"
LOG_LEVELS = ("trace", "debug", "info", "warning", "error", "critical", "off")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_NEW = 128
DEFAULT_SERVER_CONCURRENCY = 4
DEFAULT_WINDOW = 8192
LOOKUP_DRAFTS = 15
INPUT_FIELDS = ("prompt", "messages", "prompt_ids")
DRAFT_FIELDS = ("draft_tokens", "draft_tree", "drafter", "lm_head_draft", "ngram_draft_tokens")


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    keywords: dict[str, Any]

    @property
    def field(self) -> str:
        return str(self.keywords.get("dest", self.names[0].removeprefix("--").replace("-", "_")))

    @property
    def takes_value(self) -> bool:
        return "metavar" in self.keywords

    @property
    def repeats(self) -> bool:
        return self.keywords.get("action") == "append"


@dataclass(frozen=True)
class Group:
    title: str
    commands: tuple[str, ...]
    flags: list[Flag]

    def is_for(self, command: str) -> bool:
        """`plan` takes a server's whole command line, though its help shows only what matters."""
        return command in self.commands or (command == PLAN and SERVE in self.commands)


def _value(names: str, metavar: str, parse: Callable[[str], Any], help: str, **more: Any) -> Flag:
    return Flag(tuple(names.split()), {"metavar": metavar, "type": parse, "help": help, **more})


def _switch(name: str, help: str, **more: Any) -> Flag:
    """`--no-x` sets the field `x` to False."""
    field = name.removeprefix("--").removeprefix("no-").replace("-", "_")
    keywords = {"action": "store_const", "const": not name.startswith("--no-"), "dest": field}
    return Flag((name,), {**keywords, "help": help, **more})


def _parser(wording: str, parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise ArgumentTypeError(f"takes {wording}, not {text!r}") from None

    return checked


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if int(text) < least:
            raise ValueError
        return int(text)

    return _parser(f"an integer of at least {least}", parse)


def _effort_pairs(text: str) -> dict[str, str]:
    pairs = dict(pair.split("=") for pair in text.split(","))
    if not {*pairs, *pairs.values()} <= {*EFFORTS[1:]}:
        raise ValueError
    return pairs


def _origin_list(text: str) -> tuple[str, ...]:
    origins = tuple(origin.strip().rstrip("/").lower() for origin in text.split(","))
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in origins):
        raise ValueError
    return origins


class _Spec(Action):
    """`--spec off` also drops the draft flags before it, so it can be added to any command."""

    def __call__(self, _: ArgumentParser, flags: Namespace, value: Any, __: Any = None) -> None:
        flags.spec = "off" if value == "none" else value
        if flags.spec == "off":
            for field in DRAFT_FIELDS:
                vars(flags).pop(field, None)


_path = os.path.expanduser
_int = _parser("an integer", int)
_float = _parser("a number", float)
_positive = _at_least(1)
_ints = _parser("integers joined by commas", lambda text: tuple(map(int, text.split(","))))
_sizes = _parser("sizes joined by commas", lambda text: tuple(map(_positive, text.split(","))))
_floats = _parser("numbers joined by commas", lambda text: tuple(map(float, text.split(","))))
_device = _parser("cpu or a CUDA device number", lambda text: text if text == "cpu" else int(text))
_capacity = _parser("auto or a token count", lambda text: text if text == "auto" else int(text))
_origins = _parser("origins such as https://chat.example,http://localhost:3000", _origin_list)
_efforts = _parser("pairs of efforts such as high=medium,max=xhigh", _effort_pairs)

_ALL = (ANSWER, CHAT, SERVE, BENCH, PLAN, PERPLEXITY)
_KV_DTYPES = get_args(KvDtype)
_SPECS = ("off", "none", "auto", "mtp", "dflash", "dflash2")

# fmt: off
GROUPS = [
    Group("input (give one to answer once; give none to serve HTTP)", (ANSWER,), [
        _value("--prompt", "TEXT", str, "one user message; - reads it from standard input"),
        _value("--messages", "FILE", _path, "a JSON chat, with tools if need be"),
        _value("--prompt-ids", "1,2,3", _ints, "token ids, with no template"),
    ]),
    Group("conversation", (ANSWER, CHAT), [
        _value("--system", "TEXT", str, "a system prompt"),
        _value("--image", "FILE", _path, "a picture for the first message; repeatable",
               action="append", dest="images"),
    ]),
    Group("a running server, in place of MODEL", (CHAT,), [
        _value("--url", "URL", str, "its address, such as http://127.0.0.1:8080"),
        _value("--api-key", "KEY", str, "its key (default: $CAPYFLASH_API_KEY)"),
        _value("--api-key-file", "FILE", _path, "read the key from a file"),
    ]),
    Group("profile", (ANSWER, CHAT, SERVE, BENCH, PLAN), [
        _value("--profile", "NAME", str,
               "auto picks flags for these cards and this model; also 27b, 27b-16gb or FILE.toml. "
               "Flags that you give win (default: none)"),
    ]),
    Group("devices", _ALL, [
        _value("--tp", "N", _int, "ranks that share the model: 1 or 2 (default 1)"),
        _value("--device", "ID", _device, "a CUDA device, or cpu (default 0; cpu with no GPU)"),
        _value("--devices", "A,B", _ints, "a CUDA device per rank (default 0,1 at --tp 2)"),
        _value("--tp-split", "A,B", _floats, "each rank's share of the model (default 1,1)"),
        _switch("--no-tp-mailbox", "all-reduce by NCCL, not through pinned host memory"),
        _switch("--no-tp-peer-access", "send sums through the host, never from card to card"),
        _value("--tp-ar-payload", "FORMAT", str,
               "bf16, or int8: less traffic in prefill, and lossy (default bf16)",
               choices=get_args(Payload)),
        _switch("--no-cuda-graph", "decode eagerly"),
        _value("--random-weights", "RECIPE", str, "make weights up from a config, for timing"),
        _value("--quantize", "RECIPE", str, "quantise BF16 weights as they are loaded"),
    ]),
    Group("context and memory", _ALL, [
        _value("--max-context", "N", _int,
               "prompt plus output (default: the request; on a server, what memory allows)"),
        _value("--kv-capacity", "N|auto", _capacity, "tokens of KV (default: the context)"),
        _value("--vram-headroom-mib --kv-headroom-mib", "MIB", _int,
               "left free by --kv-capacity auto (default 1024)"),
        _value("--kv-dtype", "FORMAT", str, f"{', '.join(_KV_DTYPES)} (default bf16)",
               choices=_KV_DTYPES),
        _value("--prefill-chunk", "N", _int,
               "prompt tokens a step, a multiple of 128 (default 1024)"),
        _value("--prefill-precision", "NAME", str,
               "bf16, or the faster and lossy int8, fp8 and nvfp4; auto is the fastest that the "
               "weights permit and the card runs (default auto)",
               choices=get_args(PrefillPrecision)),
        _switch("--gdn-state-fp16", "keep the recurrent state in 16 bits"),
        _switch("--embedding-host", "keep the embedding in pinned host memory"),
        _switch("--embedding-q4", "cut the embedding to 4 bits at load"),
        _value("--rope-yarn-factor", "X", _float, "1-4; multiplies the context (default 1.0)"),
    ]),
    Group("speculation", _ALL, [
        _value("--spec", "DRAFTER", str, "off, auto, mtp, dflash or dflash2 (default off)",
               choices=_SPECS, action=_Spec),
        _value("--draft-tokens", "N", _int,
               "the depth; mtp: 1-5 (default 3); the others: 1-15 (default 7)"),
        _value("--draft-tree", "N", _int,
               "verify a tree of N drafts, 1-15; 0 keeps to chains (default: auto chooses)"),
        _value("--drafter", "PATH_OR_ID", _path, "a DFlash or DFlash2 checkpoint"),
        _switch("--lm-head-draft", "draft with the small proposal head"),
        _value("--ngram-draft-tokens", "N", _int,
               f"drafts copied from earlier text, 0-63 (default 0; --spec auto: {LOOKUP_DRAFTS})"),
        _switch("--prompt-lookup", f"the same as --ngram-draft-tokens {LOOKUP_DRAFTS}",
                dest="ngram_draft_tokens", const=LOOKUP_DRAFTS),
    ]),
    Group("vision", (ANSWER, CHAT, SERVE, PLAN), [
        _switch("--vision", "load the vision tower, to read images and video"),
        _switch("--no-vision", "leave it out (the default)"),
        _value("--mmproj", "FILE", _path, "a GGUF model's vision file (default: one beside it)"),
        _value("--vision-device", "ID", _int, "the device that holds it (default: the first)"),
        _value("--max-vision-tokens --vision-max-merged", "N", _int,
               "larger images and videos are scaled down, 64-16384 (default 16384)"),
    ]),
    Group("sampling (a request beats a flag, which beats the preset)", (ANSWER, CHAT, SERVE), [
        _switch("--greedy", "take the likeliest token, whatever else is asked"),
        _value("--temperature", "T", _float, "0-2 (default 1.0 thinking, else 0.7)"),
        _value("--top-p", "P", _float, "0-1 (default 0.95 thinking, else 0.8)"),
        _value("--top-k", "K", _int, "-1 keeps every token (default, or 0: 20)"),
        _value("--min-p", "P", _float, "0-1 (default 0)"),
        _value("--presence-penalty", "X", _float, "-2 to 2 (default 0 thinking, else 1.5)"),
        _value("--frequency-penalty", "X", _float, "-2 to 2 (default 0)"),
        _value("--repetition-penalty", "X", _float, "above 1 discourages repeats (default 1)"),
        _value("--seed", "N", _int, "(default: 0 for one answer, else random)"),
    ]),
    Group("template and thinking", (ANSWER, CHAT, SERVE), [
        _value("--chat-template", "FILE", _path, "a Jinja template in place of the model's"),
        _switch("--no-thinking", "answer at once; on a server, unless a request asks otherwise"),
        _switch("--preserve-thinking",
                "keep earlier turns' reasoning in the prompt (default: the template's way)"),
        _switch("--no-preserve-thinking", "drop it"),
        _switch("--no-reasoning-eos-guard", "let an end token open the reasoning"),
        _switch("--no-reasoning-close-retry", "let a reply end inside its reasoning"),
    ]),
    Group("each reply", (ANSWER, CHAT), [
        _value("--max-new", "N", _positive,
               "output tokens (default: the rest of the context; for one answer into a file or "
               f"a pipe, {DEFAULT_MAX_NEW})"),
        _value("--reasoning-effort", "TIER", str, f"{', '.join(EFFORTS)} (default: the template's)",
               choices=EFFORTS),
        _value("--thinking-budget", "N", _positive,
               "wrap the reasoning up after N tokens (default: never)"),
        _value("--stop", "TEXT", str, "end at this text in the answer; repeatable",
               action="append"),
        _value("--reasoning-stop", "TEXT", str, "end at this text in the reasoning; repeatable",
               action="append"),
        _value("--stop-token-id", "ID", _int, "end at this token; repeatable", action="append",
               dest="stop_token_ids"),
        _switch("--ignore-eos", "do not end at the model's end tokens"),
    ]),
    Group("one answer", (ANSWER,), [
        _switch("--raw-output", "print reasoning and control tokens on stdout as they come"),
        _switch("--print-token-ids", "add the output's token ids to the report"),
        _value("--report-json", "FILE", _path, "write the report as JSON too"),
    ]),
    Group("server: access", (SERVE,), [
        _value("--host", "ADDRESS", str, "(default 127.0.0.1)"),
        _value("--port", "N", _int, "0 picks a free one (default 8080)"),
        _value("--model-id", "NAME", str, "the model's public name (default: its own)"),
        _value("--api-key", "KEY", str, "demand this key (default: $CAPYFLASH_API_KEY)"),
        _value("--api-key-file", "FILE", _path, "read the key from a file"),
        _switch("--cors", "allow web pages of any origin, or of those in a list that follows"),
        _value("--cors-origins", "A,B", _origins, "allow web pages of only these origins"),
        _switch("--allow-private-media-urls", "fetch media from private and loopback addresses"),
    ]),
    Group("server: scheduling", (SERVE, PLAN), [
        _value("--max-concurrency", "N", _int,
               f"replies that run at once, 1-16 (default {DEFAULT_SERVER_CONCURRENCY})"),
        _value("--max-pending-requests", "N", _int, "requests that may wait (default 256)"),
        _value("--pending-timeout-ms", "MS", _int, "how long they may wait (default 600000)"),
        _value("--decode-share", "X", _float,
               "decode time granted per unit of another request's prefill time (default 0.5)"),
        _value("--kv-lease-window", "N", _int, "output KV reserved ahead; 0 is all (default 4096)"),
    ]),
    Group("server: running all day", (SERVE,), [
        _value("--idle-unload-seconds", "S", _positive,
               "free the GPUs after so long without a request (default: never)"),
        _value("--stall-timeout-seconds", "S", _float,
               "exit with status 2 if a rank is silent for so long (default 30)"),
    ]),
    Group("prefix cache", (CHAT, SERVE, BENCH, PLAN), [
        _switch("--no-prefix-reuse", "compute every prompt whole"),
        _switch("--no-endpoint-reuse", "compute the last reply again, so warm output equals cold"),
        _value("--device-state-slots", "N", _int, "snapshots kept on the GPU (default: planned)"),
        _value("--host-state-slots", "N", _int, "snapshots kept in host memory (default: planned)"),
        _value("--host-kv-mib", "MIB", _int, "KV kept in host memory (default: planned)"),
        _value("--host-cache-mib", "MIB", _int,
               "the most host memory for snapshots and KV together (default: planned)"),
        _value("--disk-cache-dir", "FOLDER", _path, "keep prefixes on disk, across restarts"),
        _value("--disk-cache-gib", "GIB", _float, "the most that folder may hold"),
    ]),
    Group("server: saved chats", (SERVE, BENCH, PLAN), [
        _value("--max-private-continuations", "N", _int,
               "chats that have a slot id (default: twice the concurrency, and at least 8)"),
        _value("--slot-save-path", "FOLDER", _path, "where /slots saves and restores chats"),
    ]),
    Group("server: defaults for requests", (SERVE,), [
        _value("--default-max-tokens", "N", _positive, "(default: the rest of the context)"),
        _value("--default-thinking-budget", "N", _positive, "(default: none)"),
        _value("--default-reasoning-effort", "TIER", str, "(default: the template's)",
               choices=EFFORTS),
        _value("--reasoning-effort-map", "A=B,...", _efforts, "treat a request for effort A as B",
               dest="effort_map"),
    ]),
    Group("server: limits and logs", (SERVE,), [
        _value("--max-request-mib", "MIB", _positive, "(default 384)"),
        _value("--max-request-json-depth", "N", _positive, "up to 2000 (default 1000)"),
        _value("--response-store-max-records", "N", _at_least(0), "(default 1024)"),
        _value("--response-store-max-mib", "MIB", _at_least(0), "(default 256)"),
        _value("--keep-alive-ms", "MS", _positive, "longest silence in a stream (default 5000)"),
        _value("--request-log-jsonl", "FILE", _path, "append each request's record, with no text"),
        _value("--log-stats-interval-ms", "MS", _at_least(0),
               "between throughput lines; 0 is none (default 5000)"),
    ]),
    Group("benchmark", (BENCH,), [
        _value("--prompt-tokens", "N", _positive, "(default 512)", default=512),
        _value("--new-tokens", "N", _at_least(2), "(default 128)", default=128),
        _value("--concurrency", "C", _positive, "requests at once (default 1)", default=1),
        _switch("--json", "print JSON", default=False),
    ]),
    Group("plan", (PLAN,), [
        _value("--vram-mib", "A,B", _sizes, "each card's free memory (default: this machine's)"),
        _value("--bandwidth-gb-s", "A,B", _sizes,
               "each card's memory bandwidth, for --profile auto (default: all alike)"),
    ]),
    Group("perplexity", (PERPLEXITY,), [
        _value("--text", "FILE", _path, "what to score (default: a short built-in corpus)"),
        _value("--window", "N", _at_least(2),
               f"tokens seen at once (default: {DEFAULT_WINDOW}, or the context if less)"),
        _value("--stride", "N", _positive, "tokens between windows (default: half a window)"),
        _value("--max-tokens", "N", _at_least(2), "score only the start of the text"),
        _value("--against", "MODEL", str, "add KL divergence from, and top-1 agreement with, it"),
        _switch("--json", "print JSON", default=False),
    ]),
    Group("conversion", (CONVERT,), [
        _value("--recipe", "RECIPE", str,
               "groupwise-int, nvfp4, nvfp4-fp8, fp8, bf16 or a .toml file", required=True),
        _value("--out", "FILE", _path, "the .ninfer file to write; it must not exist"),
        _value("--components", "A,B", lambda text: text.split(","),
               "of text, mtp, vision, proposal, dflash and dflash2 (default: all there are)"),
        _value("--drafter", "PATH_OR_ID", _path, "a DFlash or DFlash2 checkpoint to include"),
        _value("--device", "ID", _device, "what quantises: a CUDA device, or cpu"),
        _value("--random-weights", "RECIPE", str, "make weights up from a config, for timing"),
        _switch("--dry-run", "print the sizes; fetch no weights, write nothing", default=False),
        _switch("--json", "print JSON", default=False),
    ]),
    Group("inspection", (INSPECT,), [
        _value("--drafter", "PATH_OR_ID", _path, "a DFlash or DFlash2 checkpoint to include"),
        _value("--quantize", "RECIPE", str, "show the model as this recipe would load it"),
        _switch("--parameters", "list every parameter", default=False),
        _switch("--json", "print JSON", default=False),
    ]),
    Group("checks", (DOCTOR,), [
        _value("--devices", "A,B", _ints, "one card or two (default: the first two that can run)"),
        _switch("--json", "print JSON", default=False),
    ]),
    Group("logging", (*_ALL, CONVERT, INSPECT, UPGRADE, DOCTOR), [
        _value("--log-level", "LEVEL", str, f"{', '.join(LOG_LEVELS)} (default info)",
               choices=LOG_LEVELS),
    ]),
]
# fmt: on


def flag_for(field: str) -> str | None:
    return next((f.names[0] for group in GROUPS for f in group.flags if f.field == field), None)


def by_name(*commands: str) -> dict[str, Flag]:
    """The flags of these commands, or of all."""
    groups = [group for group in GROUPS if not commands or any(map(group.is_for, commands))]
    return {name: flag for group in groups for flag in group.flags for name in flag.names}


def fields_for(command: str) -> set[str]:
    return {flag.field for flag in by_name(command).values()}


def spell(flags: dict[str, Any]) -> list[str]:
    """The words that would give these options to an answer or a server."""
    known, words = by_name(ANSWER, SERVE).values(), []
    for field, value in flags.items():
        flag = next(
            f for f in known if f.field == field and (f.takes_value or f.keywords["const"] == value)
        )
        for item in value if flag.repeats else [value]:
            words += [flag.names[0], _spelled(item)] if flag.takes_value else [flag.names[0]]
    return words


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(map("=".join, value.items()))
    if isinstance(value, tuple):
        return ",".join(map(_spelled, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
