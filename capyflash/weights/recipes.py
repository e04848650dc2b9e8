"""Which format each parameter takes, by recipe."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from capyflash.errors import SettingsError
from capyflash.formats.matrix import GGUF_FORMATS, Format


@dataclass(frozen=True)
class Recipe:
    """Patterns of whole parameter names. The first match wins; the rest stays unquantised."""

    rules: dict[str, Format]
    base: "Recipe | None" = None
    """The recipe for parameters that a user's rules do not match."""
    with_experts: "Recipe | None" = None
    """The recipe to use instead for a mixture of experts."""
    search_scales: bool = True
    """Whether each group's scale is searched for, or just fitted to its largest value."""

    def for_model(self, configs: dict[str, dict[str, Any]]) -> "Recipe":
        if self.with_experts and configs.get("text", {}).get("num_experts"):
            return replace(self.with_experts, search_scales=self.search_scales)
        return replace(self, base=self.base.for_model(configs)) if self.base else self

    def format_of(self, name: str) -> Format:
        if not is_quantisable(name):
            return Format.DENSE
        for pattern, format in self.rules.items():
            if re.fullmatch(pattern, name):
                return format
        return self.base.format_of(name) if self.base else Format.DENSE

    def rounding_of(self, name: str) -> Format:
        """As `format_of`, but it refuses a format that we can read and not write."""
        format = self.format_of(name)
        if format.is_gguf:
            raise SettingsError(
                f"{name} cannot be quantised to {format.name.lower()}; gguf formats are read from "
                "files or made up by --random-weights, so choose another recipe"
            )
        return format

    def check_patterns(self, names: Iterable[str]) -> None:
        """A user's pattern that matches nothing is a slip."""
        candidates = [name for name in names if is_quantisable(name)]
        for pattern in self.rules if self.base else ():
            if not any(re.fullmatch(pattern, name) for name in candidates):
                raise SettingsError(
                    f"the recipe's pattern '{pattern}' matches no matrix that can be quantised; "
                    "see their names with `capyflash inspect MODEL --parameters`"
                )


# Small and sensitive matrices are left out: GDN a and b, routers, a drafter's selector and kernels.
_MIXER = "(attention|gdn)/((context_)?(key|value)|query|gate|z|output)"
_FFN = r"(mlp|moe/shared|moe/experts/\d+)"
_PROJECTION = rf"layers/\d+/({_MIXER}|{_FFN}/(gate|up|down))"
_VOCABULARY = "text/(token_embedding|output_head)"

_OTHER_COMPONENTS = {
    f"(mtp|dflash2?)/({_PROJECTION}|input_projection|feature_projection)": Format.Q8,
    "proposal/head": Format.Q4,
    "vision/patch_embedding": Format.Q6,
    r"vision/layers/\d+/(attention/(query|key|value)|mlp/fc1)": Format.Q4,
    r"vision/layers/\d+/(attention/output|mlp/fc2)": Format.Q5,
    "vision/merger/fc[12]": Format.Q8,
}

_QUANTISABLE = "|".join([_VOCABULARY, f"text/{_PROJECTION}", *_OTHER_COMPONENTS])

FORMATS = {
    "bf16": Format.DENSE,
    "fp8": Format.FP8,
    "nvfp4": Format.NVFP4,
    "q4": Format.Q4,
    "q5": Format.Q5,
    "q6": Format.Q6,
    "q8": Format.Q8,
}
"""Those that a recipe may ask for."""

RECIPES = {
    "bf16": Recipe({}),
    "fp8": Recipe(
        {_VOCABULARY: Format.FP8, f"text/{_PROJECTION}": Format.FP8, **_OTHER_COMPONENTS}
    ),
    "nvfp4": Recipe(
        {_VOCABULARY: Format.FP8, f"text/{_PROJECTION}": Format.NVFP4, **_OTHER_COMPONENTS}
    ),
    "nvfp4-fp8": Recipe(
        {
            _VOCABULARY: Format.FP8,
            rf"text/layers/([1-4]?\d|5[0-5])/{_FFN}/(gate|up|down)": Format.NVFP4,  # 0 to 55
            f"text/{_PROJECTION}": Format.FP8,
            **_OTHER_COMPONENTS,
        }
    ),
    "groupwise-int": Recipe(
        {
            _VOCABULARY: Format.Q8,
            rf"text/layers/\d+/((attention|gdn)/(query|key)|{_FFN}/(gate|up))": Format.Q4,
            f"text/{_PROJECTION}": Format.Q5,
            **_OTHER_COMPONENTS,
        },
        with_experts=Recipe(
            {
                "text/token_embedding": Format.Q8,
                "text/output_head": Format.Q6,
                r"text/layers/\d+/moe/experts/\d+/(gate|up)": Format.Q4,
                r"text/layers/3[489]/moe/experts/\d+/down": Format.Q6,
                r"text/layers/\d+/moe/experts/\d+/down": Format.Q5,
                f"text/{_PROJECTION}": Format.Q8,
                **_OTHER_COMPONENTS,
            }
        ),
    ),
}


TIMING_FORMATS = {f.name.lower(): f for f in GGUF_FORMATS if f.blocks.factors_at}
"""Those that only made-up weights can take: ggml's types that a float16 factor can size."""

TIMING_RECIPES = {
    # Types differ within a sublayer, as they do in real files.
    "gguf-2bit": Recipe(
        {
            "text/token_embedding": Format.GGUF_Q2_K,
            "text/output_head": Format.GGUF_Q4_K,
            r"text/layers/\d+/attention/value": Format.GGUF_Q2_K,
            r"text/layers/\d+/(attention|gdn)/output": Format.GGUF_IQ2_S,
            rf"text/layers/1?\d/{_FFN}/(up|down)": Format.GGUF_IQ2_XS,  # 0 to 19
            f"text/{_PROJECTION}": Format.GGUF_IQ2_XXS,
            **_OTHER_COMPONENTS,
        }
    ),
}

_ALL_FORMATS, _ALL_RECIPES = FORMATS | TIMING_FORMATS, RECIPES | TIMING_RECIPES


class _RecipeFile(msgspec.Struct, forbid_unknown_fields=True):
    formats: dict[str, str] = {}
    base: str = "bf16"
    search_scales: bool = True


def is_quantisable(name: str) -> bool:
    return re.fullmatch(_QUANTISABLE, name) is not None


def usual_activation_bits(format: Format) -> int:
    """What published files allow the inputs of a projection in this format."""
    return 8 if format.is_gguf else {Format.NVFP4: 4, Format.FP8: 8}.get(format, 16)


def find_recipe(name: str) -> Recipe:
    """A built-in recipe, or the one in a `.toml` file."""
    if name.endswith(".toml"):
        return _read_recipe(Path(os.path.expanduser(name)))
    if name not in _ALL_RECIPES:
        raise SettingsError(
            f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}, or give a .toml file"
        )
    return _ALL_RECIPES[name]


def _read_recipe(path: Path) -> Recipe:
    try:
        file = msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), _RecipeFile)
        for pattern in file.formats:
            re.compile(pattern)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, OverflowError, RecursionError, re.error, msgspec.ValidationError) as error:
        raise SettingsError(f"{path} is not a recipe: {error}; see docs/weights.md") from None
    for kind, chosen, known in (
        ("base", [file.base], _ALL_RECIPES),
        ("format", file.formats.values(), _ALL_FORMATS),
    ):
        for name in sorted({*chosen} - {*known}):
            raise SettingsError(
                f"{path} asks for the {kind} {name!r}; choose from {', '.join(known)}"
            )
    rules = {pattern: _ALL_FORMATS[name] for pattern, name in file.formats.items()}
    return Recipe(rules, _ALL_RECIPES[file.base], search_scales=file.search_scales)
