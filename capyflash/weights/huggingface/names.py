"""Where each parameter lies among the tensors of a Hugging Face checkpoint."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capyflash.errors import ModelError
from capyflash.weights.architecture import DRAFTER_COMPONENTS
from capyflash.weights.families import DFLASH, family_of

Shape = tuple[int, ...]

# Each table maps a pattern of our names to theirs, below the prefix of a component.
# The names within a layer are in `families.py`.
TEXT = {"final_norm": "norm.weight"}
MTP = {
    "input_projection": "fc.weight",
    "(embedding|hidden)_norm": r"pre_fc_norm_\1.weight",
    "final_norm": "norm.weight",
}
DRAFTER = {
    "feature_projection": "fc.weight",
    "context_norm": "hidden_norm.weight",
    "final_norm": "norm.weight",
    "candidate_selector/hidden_projection": "candidate_selector.hidden_projection.weight",
    "candidate_selector/(predecessor|successor)_codebook": r"candidate_selector.\1_codebook",
}
VISION = {  # These name modules, each of which has a weight and a bias.
    "patch_embedding": "patch_embed.proj",
    "position_embedding": "pos_embed",
    r"layers/(\d+)/(norm[12])": r"blocks.\1.\2",
    r"layers/(\d+)/attention/(?:query|key|value)": r"blocks.\1.attn.qkv",
    r"layers/(\d+)/attention/output": r"blocks.\1.attn.proj",
    r"layers/(\d+)/mlp/(fc[12])": r"blocks.\1.mlp.linear_\2",
    "merger/norm": "merger.norm",
    "merger/(fc[12])": r"merger.linear_\1",
}
HEAD = "lm_head.weight"
QKV = ("query", "key", "value")


@dataclass(frozen=True)
class Source:
    """The stored tensor that holds a parameter, and the view of it that is the parameter."""

    tensor: str
    shape: Shape
    view: Callable[[Tensor], Tensor] = lambda stored: stored
    rows: Tensor | None = None
    """The parameter's rows in the view, where no slice describes them."""

    def take(self, stored: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.view(stored)[rows if self.rows is None else self.rows[rows]]


class Names:
    """The translation for one checkpoint, given its components and the names of its tensors."""

    def __init__(self, configs: dict[str, dict[str, Any]], stored: Collection[str]):
        self._configs = configs
        self._stored = stored
        text_prefix = _prefix(stored, r"(?=layers\.)") or "model."
        self.vision_prefix = _prefix(stored, r"visual\.") or "model.visual."
        self.embedding = text_prefix + "embed_tokens.weight"
        self._components = {
            "text": (text_prefix, TEXT),
            "mtp": ("mtp.", MTP),
            "dflash": ("", DRAFTER),
            "dflash2": ("", DRAFTER),
        }

    def locate(self, name: str, shape: Shape) -> Source | None:
        """None for a parameter that such checkpoints never hold."""
        if name in ("text/output_head", "text/token_embedding"):
            if not self._configs["text"]["tie_word_embeddings"]:
                return Source(HEAD if name == "text/output_head" else self.embedding, shape)
            only_head = HEAD in self._stored and self.embedding not in self._stored
            return Source(HEAD if only_head else self.embedding, shape)
        component, _, name = name.partition("/")
        if component == "vision":
            return self._in_vision(name, shape)
        if component not in self._components:
            return None
        prefix, table = self._components[component]
        if block := re.fullmatch(r"layers/(\d+)/(.+)", name):
            return self._in_block(component, f"{prefix}layers.{block[1]}.", block[2], shape)
        tensor = translate(table, name)
        return Source(prefix + tensor, shape) if tensor else None

    def _in_block(self, component: str, prefix: str, name: str, shape: Shape) -> Source | None:
        is_drafter = component in DRAFTER_COMPONENTS
        family = DFLASH if is_drafter else family_of(self._configs["text"].get("model_type"))
        if (suffix := translate(family.tensors, name)) is None:
            return None
        tensor = prefix + suffix
        match name.split("/"):
            case ["attention", "query" | "gate" as half] if family.output_gate:
                # Each head's query rows are followed by its gate rows.
                rows = torch.arange(2 * shape[0], device="cpu")
                rows = rows.view(-1, 2, self._size("text", "head_dim"))[:, int(half == "gate")]
                return Source(tensor, (2 * shape[0], *shape[1:]), rows=rows.flatten())
            case ["gdn", "query" | "key" | "value" as third]:
                keys, values = (
                    self._size("text", f"linear_num_{kind}_heads")
                    * self._size("text", f"linear_{kind}_head_dim")
                    for kind in ("key", "value")
                )
                return _band(tensor, shape, 2 * keys + values, first=QKV.index(third) * keys)
            case ["gdn", "convolution"]:
                return Source(tensor, (shape[-1], 1, shape[0]), lambda stored: stored[:, 0].T)
            case ["moe", "experts", expert, role] if tensor not in self._stored:
                return self._in_expert_bank(f"{prefix}mlp.experts.", int(expert), role, shape)
        return Source(tensor, shape)

    def _in_expert_bank(self, prefix: str, expert: int, role: str, shape: Shape) -> Source:
        experts, (height, width) = self._size("text", "num_experts"), shape
        if role == "down":
            return Source(f"{prefix}down_proj", (experts, *shape), lambda stored: stored[expert])
        return Source(
            f"{prefix}gate_up_proj",
            (experts, 2 * height, width),
            lambda stored: stored[expert].chunk(2)[role == "up"],
        )

    def _in_vision(self, name: str, shape: Shape) -> Source | None:
        kind = "bias" if name.endswith("_bias") else "weight"
        name = name.removesuffix(f"_{kind}")
        if (module := translate(VISION, name)) is None:
            return None
        tensor = f"{self.vision_prefix}{module}.{kind}"
        if (third := name.rpartition("/")[2]) in QKV:
            return _band(tensor, shape, 3 * shape[0], first=QKV.index(third) * shape[0])
        if (name, kind) == ("patch_embedding", "weight"):
            side = self._size("vision", "patch_size")
            kernel = (shape[0], 3, shape[-1] // (3 * side * side), side, side)
            return Source(tensor, kernel, lambda stored: stored.flatten(1))
        return Source(tensor, shape)

    def _size(self, component: str, field: str) -> int:
        size = self._configs.get(component, {}).get(field)
        if not isinstance(size, int) or size <= 0:
            raise ModelError(f"config.json has no valid {field}; download it again")
        return size


def _prefix(stored: Collection[str], ending: str) -> str | None:
    """The commonest prefix. Some trainers add a `language_model.` each time that they save."""
    pattern = re.compile(rf"model\.(?:language_model\.)*{ending}")
    found = Counter(match[0] for name in stored if (match := pattern.match(name)))
    return max(sorted(found), key=found.__getitem__, default=None)


def translate(table: dict[str, str], name: str) -> str | None:
    for pattern, template in table.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(template)
    return None


def _band(tensor: str, shape: Shape, height: int, first: int) -> Source:
    """Consecutive rows of a tensor that stacks several parameters."""
    return Source(tensor, (height, *shape[1:]), lambda stored: stored[first : first + shape[0]])
