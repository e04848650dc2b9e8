"""Which format each parameter takes, by recipe."""

import re
from dataclasses import dataclass

from capyflash.errors import SettingsError
from capyflash.ops.matrix import Format


@dataclass(frozen=True)
class Recipe:
    """Patterns of whole parameter names. The first match wins; the rest stays unquantised."""

    rules: dict[str, Format]

    def format_of(self, name: str) -> Format:
        matches = (format for pattern, format in self.rules.items() if re.fullmatch(pattern, name))
        return next(matches, Format.DENSE)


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
        }
    ),
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise SettingsError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]
