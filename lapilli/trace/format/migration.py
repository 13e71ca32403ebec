"""What reading a trace needs only because of the files that earlier releases stored.

Version 2 added patches to version 1's frames and changed none, so both have one reader. The one
difference is in what a lowering says: see `with_arithmetic`.
"""

from dataclasses import replace
from typing import Any

from lapilli.engine.layout import U32_MAX
from lapilli.trace.format.records import Lowering


def with_arithmetic(lowering: Lowering) -> Lowering:
    """Move Winograd's tile from a convolution's attributes, where version 1 has it."""
    attributes, tile = _without_tile(lowering.contract.name, dict(lowering.attributes))
    if not isinstance(tile, int) or not 0 <= tile <= U32_MAX:
        raise ValueError("Winograd's tile is no size")
    if tile and lowering.choices.get("conv") == "winograd":
        return replace(lowering, attributes=attributes, arithmetic={"winograd": tile})
    return replace(lowering, attributes=attributes)


def _without_tile(contract: str, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    if contract == "conv2d":
        return attributes, attributes.pop("winograd", 0)
    match attributes.get("parts"):
        case (("conv2d", operands, (*others, ("winograd", tile))), *later):
            return attributes | {"parts": (("conv2d", operands, tuple(others)), *later)}, tile
    return attributes, 0
