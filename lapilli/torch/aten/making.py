"""Tensors from nothing: constants, ranges and random numbers."""

from typing import Any

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32
from lapilli.frontend.graph import Call
from lapilli.torch.aten.rules import Sizes, maps


def _shape(like: Matrix | Sizes) -> Sizes:
    return like.shape if isinstance(like, Matrix) else like


@maps("full")
@maps("full_like fill.Scalar", rearranges=True, reads_shape=True)
def full(like: Matrix | Sizes, value: float, *, call: Call) -> Matrix:
    return ops.broadcast_to(call.engine.full((), value, call.dtype), _shape(like))


@maps("scalar_tensor")
def scalar(value: float, *, call: Call) -> Matrix:
    return full((), value, call=call)


@maps("empty empty_strided empty_permuted")
def empty(shape: Sizes, *_: Any, call: Call) -> Matrix:
    return full(shape, 0, call=call)


@maps("new_empty_strided", rearranges=True, reads_shape=True)
def new_empty(x: Matrix, shape: Sizes, strides: Sizes, *, call: Call) -> Matrix:
    return full(shape, 0, call=call)


@maps("arange")
def arange(*ends_and_step: Any, call: Call) -> Matrix:
    return call.engine.arange(*ends_and_step, dtype=call.dtype)  # type: ignore[misc]


@maps("prims::iota")
def iota(length: int, *, start: int, step: int, call: Call, **_: Any) -> Matrix:
    return arange(start, start + length * step, step, call=call)


_RANDOM: dict[str, Any] = {"draws": True, "rearranges": True, "reads_shape": True}


@maps("rand.default rand_like.default uniform.default", **_RANDOM)
def uniform(like: Matrix | Sizes, low: float = 0, high: float = 1, *, call: Call) -> Matrix:
    return ops.random.uniform(low, high, _shape(like), dtype=call.dtype, engine=call.engine)


@maps("randn.default randn_like.default normal_functional", **_RANDOM)
def normal(like: Matrix | Sizes, mean: float = 0, std: float = 1, *, call: Call) -> Matrix:
    return ops.random.normal(mean, std, _shape(like), dtype=call.dtype, engine=call.engine)


@maps("bernoulli", draws=True)
def bernoulli(x: Matrix, p: Any = None, *, call: Call) -> Matrix:
    drawn = uniform(x.shape, call=call._replace(dtype=FLOAT32))
    return drawn < (x if p is None else p)


@maps("randperm.default", draws=True)
def permutation(count: int, *, call: Call) -> Matrix:
    """It sorts twice, since some of many 24-bit numbers are equal, and those keep their order."""
    first, second = (ops.argsort(uniform([count], call=call._replace(dtype=FLOAT32))) for _ in "12")
    return ops.take(first, second)
