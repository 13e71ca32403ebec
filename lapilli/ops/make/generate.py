"""The contracts and the lowering of what `generate.comp` makes: ranges and random numbers."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lapilli.base.integers import ceil_div
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import INT32, Array, DType
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.builder import Builder, float_bits
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.recipe import Scalar
from lapilli.ops import arguments
from lapilli.ops.elementwise import philox, strided

KERNEL = Kernel("generate", "make/generate.comp")
_RANGE, _UNIFORM, _NORMAL = range(3)  # the kernel's KIND, and the stream of random words


def _generate(b: Builder, kind: int, y: Layout, push: Mapping[str, Any]) -> None:
    size, iterations = strided.group_shape(b)
    push = {"size": y.size, "seed_low": 0, "seed_high": 0, "most": 0.0, **push}
    constants = {"GROUP_SIZE": size, "KIND": kind, "ITERATIONS": iterations}
    groups = ceil_div(y.size, 4 * size * iterations)
    b.dispatch(KERNEL, groups, {"y": y.view(y.size)}, push, constants)


def indices(b: Builder, count: int) -> Layout:
    """Return a temporary with the int32 numbers below `count`, for other lowerings."""
    y = b.temporary((count,), INT32)
    _generate(b, _RANGE, y, {"start": 0, "scale": 1})
    return y


def _reference_range(*, shape: Shape, dtype: str, start: float, step: float) -> Expected:
    steps = step * np.arange(shape[0], dtype=np.float64)
    error = 0.0 if np.dtype(dtype) == INT32 else 4 * UNIT * (abs(start) + np.abs(steps))
    return Expected(start + steps, error)


def _lower_range(b: Builder, y: Layout, **attributes: Any) -> None:
    encode = int if y.dtype == INT32 else float_bits
    _generate(b, _RANGE, y, {"start": Scalar("start", encode), "scale": Scalar("step", encode)})


def _infer_random(op: str, *, shape: Shape, dtype: str, **numbers: float) -> Spec:
    arguments.floating(op, dtype=Spec(shape, dtype))
    return Spec(shape, dtype)


def _fractions(shape: Shape, seed: int, stream: int) -> Array:
    return (philox.words(Spec(shape).size, seed, stream) >> np.uint64(8)) * 2.0**-24


def _shaped(quads: Array, shape: Shape) -> Array:
    return quads.reshape(-1)[: Spec(shape).size].reshape(shape)


def _most(low: float, high: float, dtype: DType) -> float:
    """The greatest number of a type that is below `high`, unless that is below `low`."""
    with np.errstate(over="ignore"):
        near, down = np.asarray([high, -np.inf]).astype(dtype)
    return max(low, float(near if float(near) < high else np.nextafter(near, down)))


def _reference_uniform(*, shape: Shape, dtype: str, low: float, high: float, seed: int) -> Expected:
    steps = (high - low) * _shaped(_fractions(shape, seed, _UNIFORM), shape)
    value = np.minimum(low + steps, _most(low, high, np.dtype(dtype)))
    return Expected(np.asarray(value), 4 * UNIT * (abs(low) + steps))


def _lower_uniform(b: Builder, y: Layout, *, low: float, high: float, **attributes: Any) -> None:
    push = {"start": float_bits(low), "scale": float_bits(high - low)}
    _generate(b, _UNIFORM, y, {**push, "most": _most(low, high, y.dtype), **philox.SEED_PUSH})


def _reference_normal(*, shape: Shape, dtype: str, loc: float, scale: float, seed: int) -> Expected:
    fractions = _fractions(shape, seed, _NORMAL)
    radius = scale * _shaped(np.sqrt(-2 * np.log(1 - fractions[:, [0, 0, 2, 2]])), shape)
    angle = 2 * np.pi * _shaped(fractions[:, [1, 1, 3, 3]] + np.array([0, 0.25, 0, 0.25]), shape)
    return Expected(np.asarray(loc + radius * np.sin(angle)), UNIT * (2 * abs(loc) + 48 * radius))


def _lower_normal(b: Builder, y: Layout, *, loc: float, scale: float, **attributes: Any) -> None:
    push = {"start": float_bits(loc), "scale": float_bits(scale)}
    _generate(b, _NORMAL, y, {**push, **philox.SEED_PUSH})


_STEPS = "4 * 2^-24 of the first value's magnitude plus the distance from it"
ARANGE = register(
    Contract("arange", Spec, _reference_range, f"of floats, {_STEPS}", ("start", "step")),
    _lower_range,
)
UNIFORM, NORMAL = (
    register(
        Contract(name, functools.partial(_infer_random, name), reference, bound, ("seed",)),
        lower,
        seed="seed",
    )
    for name, reference, lower, bound in (
        ("uniform", _reference_uniform, _lower_uniform, _STEPS),
        ("normal", _reference_normal, _lower_normal, "48 * 2^-24 of its pair's radius"),
    )
)
