"""What a kernel for a software driver may do across its lanes, and what it may read by address."""

from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided


def shuffle_lanes(target: Target) -> int:
    """The subgroup size where a kernel can count on it and shuffle within it, else 0."""
    return target.lanes if "subgroup_shuffle" in target.features and 4 <= target.lanes <= 16 else 0


def address_lanes(target: Target) -> int:
    """The subgroup size for a kernel that reads as `addresses.glsl` does, or 0 if none may."""
    return shuffle_lanes(target) if "buffer_addresses" in target.features else 0


def few_registers(target: Target) -> bool:
    return target.processor is not None and target.processor.few_registers


def is_addressable(view: Layout, length: int | None = None) -> bool:
    """Whether its rows are contiguous float32, as `addresses.glsl` wants, and of this length."""
    return view.dtype == FLOAT32 and view.strides[-1] == 1 and length in (None, view.shape[-1])


def addressable(b: Builder, view: Layout, length: int) -> Layout:
    """The view itself if it is addressable at this length, else a padded copy that is."""
    return view if is_addressable(view, length) else strided.padded(b, view, length, FLOAT32)
