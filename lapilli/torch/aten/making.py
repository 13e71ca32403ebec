"""Tensors from nothing: constants, ranges and random numbers."""

from typing import Any

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.frontend.graph import Call
from lapilli.torch.aten.rules import Sizes, maps


@maps("full")
def full(shape: Sizes, value: float, *, call: Call) -> Matrix:
    return ops.broadcast_to(call.engine.full((), value, call.dtype), shape)


@maps("full_like fill.Scalar", moves=True, reads_shape=True)
def full_like(x: Matrix, value: float, *, call: Call) -> Matrix:
    return full(x.shape, value, call=call)


@maps("scalar_tensor")
def scalar(value: float, *, call: Call) -> Matrix:
    return full((), value, call=call)


@maps("empty empty_strided empty_permuted")
def empty(shape: Sizes, *_: Any, call: Call) -> Matrix:
    return full(shape, 0, call=call)


@maps("new_empty_strided", moves=True, reads_shape=True)
def new_empty(x: Matrix, shape: Sizes, strides: Sizes, *, call: Call) -> Matrix:
    return full(shape, 0, call=call)


@maps("arange")
def arange(*ends_and_step: Any, call: Call) -> Matrix:
    return call.engine.arange(*ends_and_step, dtype=call.dtype)  # type: ignore[misc]


@maps("prims::iota")
def iota(length: int, *, start: int, step: int, call: Call, **_: Any) -> Matrix:
    return arange(start, start + length * step, step, call=call)


@maps("rand.default", draws=True)
def uniform(shape: Sizes, *, call: Call) -> Matrix:
    return ops.random.uniform(size=shape, dtype=call.dtype, engine=call.engine)


@maps("rand_like.default", draws=True, moves=True, reads_shape=True)
def uniform_like(x: Matrix, *, call: Call) -> Matrix:
    return uniform(x.shape, call=call)


@maps("uniform.default", draws=True, moves=True, reads_shape=True)
def uniform_between(x: Matrix, low: float, high: float, *, call: Call) -> Matrix:
    return ops.random.uniform(low, high, x.shape, dtype=call.dtype, engine=call.engine)


@maps("randn.default", draws=True)
def normal(shape: Sizes, *, call: Call) -> Matrix:
    return ops.random.normal(size=shape, dtype=call.dtype, engine=call.engine)


@maps("randn_like.default", draws=True, moves=True, reads_shape=True)
def normal_like(x: Matrix, *, call: Call) -> Matrix:
    return normal(x.shape, call=call)


@maps("normal_functional", draws=True, moves=True, reads_shape=True)
def normal_around(x: Matrix, mean: float, deviation: float, *, call: Call) -> Matrix:
    return ops.random.normal(mean, deviation, x.shape, dtype=call.dtype, engine=call.engine)


@maps("bernoulli", draws=True)
def bernoulli(x: Matrix, chance: Any = None, *, call: Call) -> Matrix:
    drawn = uniform(x.shape, call=call._replace(dtype=FLOAT32))
    return drawn < (x if chance is None else chance)


@maps("randperm.default", draws=True)
def permutation(count: int, *, call: Call) -> Matrix:
    """Sorted twice, since among many numbers of 24 bits some are equal and keep their order."""
    first, second = (ops.argsort(uniform([count], call=call._replace(dtype=FLOAT32))) for _ in "12")
    return ops.take(first, second)
