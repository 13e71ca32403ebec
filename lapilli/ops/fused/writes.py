"""`cache[slots] = rope(keys, positions)` as one kernel, for few slots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.attention import rope
from lapilli.ops.elementwise import strided
from lapilli.ops.fused.parts import Match, Part, Parts, Pattern, Step
from lapilli.ops.index import entries


def _fits_kernel(match: Match, inputs: Sequence[Any]) -> bool:
    """The kernel rotates whole float32 heads, and writes one row of heads to each slot."""
    rotation, write = match.parts["rope"], match.parts["scatter"]
    if len(write.operands) != 3 or write.operands[0] != 0 or 0 in rotation.operands:
        return False
    (x, _, frequencies), (cache, _, slots) = rotation.pick(inputs), write.pick(inputs)
    return (
        slots is not None
        and (x.dtype, cache.ndim) == (FLOAT32, 3)
        and cache.dtype in FLOATS
        and x.shape == (*slots.shape, *cache.shape[1:])
        and 0 < x.size <= entries.FEW_WRITES * math.prod(cache.shape[1:])
        and (frequencies is None or 2 * frequencies.size == x.shape[-1])
    )


PATTERN = Pattern(
    "fused_rope_scatter",
    [[Step("rope", {"rope"}, (), "keys"), Step("scatter", {"scatter"}, (None, "keys"), "cache")]],
    main="rope",
    when=_fits_kernel,
)


def _reference(*arrays: Any, parts: Parts) -> Expected:
    rotation, write = (Part(*part) for part in parts)
    value, error = rotation.expect(arrays)[0]
    no_error: Array = np.zeros(arrays[0].shape, FLOAT32)
    errors = write.expect([no_error, *arrays[1:], error])[0].value
    return Expected(write.expect([*arrays, value])[0].value, errors)


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    *inputs, y = views
    rotation, write = (Part(*part) for part in parts)
    (x, positions, frequencies), slots = rotation.pick(inputs), write.pick(inputs)[2]
    shape = (1, slots.size, *y.shape[1:])
    positions = strided.reshaped(b, positions.broadcast_to(x.shape[:-1]), *shape[:3])
    if y.strides[-1] != 1:
        raise LimitError(f"{b.name}: the rows of its cache must be contiguous")
    x, cache = (
        view.permute((0, 2, 1, 3)) for view in (strided.reshaped(b, x, *shape), y.select(None))
    )
    places = strided.reshaped(b, slots, slots.size)
    rope.turn(b, x, positions.move_last(1), frequencies, cache, places, **rotation.keywords)


register(
    Contract(PATTERN.name, PATTERN.infer, _reference, "that of rope"),
    _lower,
    updates=True,
    fault=entries.SCATTER.fault,
)
