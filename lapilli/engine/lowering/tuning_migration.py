"""What the tuner needs only because of the tuning files that earlier releases stored."""

from collections.abc import Iterable, Mapping
from typing import Any

from lapilli.engine.lowering.recipe import Recipe

# The digests of the kernels of the first release, which stored none beside its winners.
FIRST_KERNELS = {
    "attention": "8c31ff3ca9f6",
    "conv": "5b94255ae877",
    "elementwise": "b74d3045e4f5",
    "index": "42c2c2995b9a",
    "linear": "628333782a57",
    "norm": "3255233cc978",
    "pool": "31b39703639c",
    "reduce": "16154533a336",
    "software": "80c50e778eda",
}


def first_kernels(folders: Iterable[str]) -> dict[str, str]:
    """Return the digests that a winner without any of its own was chosen under."""
    return {folder: FIRST_KERNELS.get(folder, "") for folder in folders}


def key_attributes(recipe: Recipe) -> Mapping[str, Any]:
    """Return a recipe's attributes as stored keys have them: a convolution's include its tile."""
    name, tile = recipe.op.contract.name, recipe.arithmetic.get("winograd", 0)
    if name == "fused_conv2d":
        (first, operands, attributes), *later = recipe.attributes["parts"]
        return {"parts": ((first, operands, (*attributes, ("winograd", tile))), *later)}
    return {**recipe.attributes, "winograd": tile} if name == "conv2d" else recipe.attributes


def key_suffix(recipe: Recipe) -> str:
    """The first tuner timed attention with `key_lengths` over no keys, so that has a new key."""
    has_key_lengths = recipe.op.contract.name == "attention" and len(recipe.inputs) > 4
    return " with-keys" if has_key_lengths else ""
