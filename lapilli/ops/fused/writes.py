"""`cache[slots] = rope(keys, positions)` as one kernel, for few slots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.engine.layout import Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.attention import rope
from lapilli.ops.elementwise import strided
from lapilli.ops.fused.parts import Part, Parts, infer_parts, malformed, parse_parts
from lapilli.ops.index import entries

_NAME = "fused_rope_scatter"


def _parse(inputs: Sequence[Spec | None], parts: Parts) -> tuple[Part, Part, Spec]:
    """The two parts, and the cache, which is the first input."""
    found = parse_parts(_NAME, parts, len(inputs), {"rope", "scatter"})
    turn, write = found[0], found[-1]
    valid = [part.name for part in found] == ["rope", "scatter"] and len(write.operands) == 3
    if not valid or write.operands[:2] != (0, len(inputs)) or 0 in turn.operands:
        raise malformed(_NAME, parts)
    x, cache = infer_parts(found, inputs)
    frequencies, slots = turn.pick(inputs)[2], write.pick([*inputs, None])[2]
    valid = slots is not None and x.shape == (*slots.shape, *cache.shape[1:])
    valid = valid and 0 < x.size <= entries.FEW_WRITES * math.prod(cache.shape[1:])
    whole = frequencies is None or 2 * frequencies.size == x.shape[-1]
    if not (valid and whole and x.dtype == FLOAT32 and cache.dtype in FLOATS and cache.ndim == 3):
        raise malformed(_NAME, parts)
    return turn, write, cache


def _reference(*arrays: Any, parts: Parts) -> Expected:
    turn, write = (Part(*part) for part in parts)
    value, error = turn.expect(arrays)[0]
    spotless: Array = np.zeros(arrays[0].shape, FLOAT32)
    errors = write.expect([spotless, *arrays[1:], error])[0].value
    return Expected(write.expect([*arrays, value])[0].value, errors)


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    *inputs, y = views
    turn, write = (Part(*part) for part in parts)
    given: list[Any] = [*turn.pick(inputs), write.pick([*inputs, None])[2]]
    x, positions, frequencies, slots = given
    shape = (1, slots.size, *y.shape[1:])
    positions = strided.reshaped(b, positions.broadcast_to(x.shape[:-1]), *shape[:3])
    if y.strides[-1] != 1:
        raise LimitError(f"{b.name}: the rows of its cache must be contiguous")
    x, cache = (
        view.permute((0, 2, 1, 3)) for view in (strided.reshaped(b, x, *shape), y.select(None))
    )
    places = strided.reshaped(b, slots, slots.size)
    rope.turn(b, x, positions.move_last(1), frequencies, cache, places, **turn.keywords)


FUSED_WRITE = register(
    Contract(_NAME, lambda *specs, parts: _parse(specs, parts)[2], _reference, "that of rope"),
    _lower,
    updates=True,
    fault=entries.SCATTER.fault,
)
