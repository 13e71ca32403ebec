"""Functions of single elements, and conversions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT32_RANGE
from lapilli.frontend.graph import Call
from lapilli.frontend.values import cast
from lapilli.torch.aten.rules import maps

Operand = Matrix | float
_SAME = """
    cos cosh erf exp expm1 isinf isnan leaky_relu log log10 log1p log2 logical_and logical_not
    logical_or logical_xor maximum minimum reciprocal rsqrt sigmoid silu sin sinh sqrt tan tanh
    bitwise_and bitwise_or bitwise_xor ceil floor trunc relu gelu round
"""
_RENAMED: dict[str, Callable[..., Matrix]] = {
    **{
        f"a{name}": getattr(ops, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    "atan2": ops.arctan2,
    "bitwise_not": ops.invert,
    "where.self": ops.where,
}
for _name, _op in ({name: getattr(ops, name) for name in _SAME.split()} | _RENAMED).items():
    maps(_name)(_op)
maps("mul", overflows=True)(ops.multiply)
maps("neg", overflows=True)(ops.negative)
maps("abs", overflows=True)(ops.abs)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Matrix, Operand], Any]:
    """A number past int32 is past every element too."""
    return lambda a, b: compare(a, float(b) * 2 if _is_past(a, b) else b)


def _is_past(x: Matrix, number: Any) -> bool:
    return x.dtype not in FLOATS and isinstance(number, int) and number not in INT32_RANGE


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    maps(_name)(_comparison(getattr(operator, _name)))


@maps("add", overflows=True)
def add(a: Operand, b: Operand, alpha: float = 1) -> Matrix:
    return ops.add(a, b if alpha == 1 else b * alpha)


@maps("sub", overflows=True)
def subtract(a: Operand, b: Operand, alpha: float = 1) -> Matrix:
    return ops.subtract(a, b if alpha == 1 else b * alpha)


@maps("prims::fma")
def multiply_add(a: Operand, b: Operand, c: Operand) -> Matrix:
    return ops.add(ops.multiply(a, b), c)


def _counts(count: Operand, call: Call) -> Matrix:
    return count if isinstance(count, Matrix) else call.engine.full((), max(-1, min(count, 64)))


@maps("bitwise_left_shift __lshift__", overflows=True)
def shift_left(x: Operand, count: Operand, *, call: Call) -> Matrix:
    """A count that is negative, or not less than the type's width, gives zero."""
    counts, bits = _counts(count, call), 8 * call.node.outputs[0].dtype.itemsize
    factor = ops.power(2.0 if call.dtype in FLOATS else 2, ops.clip(counts, 0, bits - 1))
    return ops.where((counts < 0) | (counts >= bits), 0, x * factor)


@maps("bitwise_right_shift __rshift__")
def shift_right(x: Operand, count: Operand, *, call: Call) -> Matrix:
    """A count that is negative, or past every bit, leaves only the sign."""
    counts = _counts(count, call)
    x = x if isinstance(x, Matrix) else call.engine.full((), x, INT32)
    shifted = x // ops.power(2, ops.clip(counts, 0, 30))
    return ops.where((counts < 0) | (counts > 30), -cast(x < 0, INT32), shifted)


def _divisor(b: Operand, call: Call) -> Operand:
    if call.dtype not in FLOATS and (isinstance(b, Matrix) or not b):
        zero = b == 0 if isinstance(b, Matrix) else call.engine.ones((), BOOL)
        call.require(zero, lp.ArgumentError, "an integer is divided by zero")
    return b


@maps("div", overflows=True)
def divide(a: Operand, b: Operand, *, rounding_mode: str | None = None, call: Call) -> Matrix:
    return ops.divide(a, _divisor(b, call), rounding_mode=rounding_mode)


@maps("floor_divide", overflows=True)
def floor_divide(a: Operand, b: Operand, *, call: Call) -> Matrix:
    return ops.floor_divide(a, _divisor(b, call))


@maps("remainder")
def remainder(a: Operand, b: Operand, *, call: Call) -> Matrix:
    return ops.remainder(a, _divisor(b, call))


@maps("fmod")
def fmod(a: Operand, b: Operand, *, call: Call) -> Matrix:
    return ops.fmod(a, _divisor(b, call))


@maps("pow", overflows=True)
def power(a: Operand, b: Operand) -> Matrix:
    if isinstance(b, Matrix) or not isinstance(a, Matrix) or a.dtype not in FLOATS:
        return ops.power(a, b)
    exact: dict[float, Callable[[Matrix], Matrix]] = {0.5: ops.sqrt, -0.5: ops.rsqrt, 2: ops.square}
    return exact[b](a) if b in exact else ops.power(a, b)


@maps("exp2")
def exp2(x: Matrix) -> Matrix:
    return ops.power(2.0, x)


@maps("sign")
def sign(x: Matrix) -> Matrix:
    """NaN gives 0."""
    return cast(x > 0, INT32) - cast(x < 0, INT32)


@maps("signbit")
def signbit(x: Matrix) -> Matrix:
    return (x < 0) | (1 / x < 0)


@maps("copysign")
def copysign(x: Matrix, like: Operand, *, call: Call) -> Matrix:
    signs = like if isinstance(like, Matrix) else call.engine.full((), float(like))
    size = abs(cast(x, call.dtype))
    return ops.where(signbit(signs), -size, size)


@maps("fmax")
def fmax(a: Matrix, b: Matrix) -> Matrix:
    return ops.where((a > b) | (b != b), a, b)


@maps("fmin")
def fmin(a: Matrix, b: Matrix) -> Matrix:
    return ops.where((a < b) | (b != b), a, b)


@maps("hypot")
def hypot(a: Matrix, b: Matrix) -> Matrix:
    a, b = (abs(cast(each, FLOAT32)) for each in (a, b))
    long, short = ops.maximum(a, b), ops.minimum(a, b)
    length = ops.where(long == 0, 0, long * ops.sqrt(1 + ops.square(short / long)))
    return ops.where(ops.isinf(a) | ops.isinf(b), math.inf, length)


@maps("clamp hardtanh")
def clamp(x: Matrix, low: Any, high: Any) -> Matrix:
    """Models write int64's ends for "no limit"."""
    low = None if _is_past(x, low) and low < 0 else low
    high = None if _is_past(x, high) and high > 0 else high
    return x if low is None and high is None else ops.clip(x, low, high)


@maps("elu")
def elu(x: Matrix, alpha: float, scale: float, input_scale: float) -> Matrix:
    x = cast(x, FLOAT32)
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


@maps("_to_copy prims::convert_element_type", overflows=True, converts=True)
def convert(x: Matrix, *_: Any) -> Matrix:
    return x


@maps("copy", overflows=True, converts=True)
def copy(x: Matrix, source: Matrix, non_blocking: bool) -> Matrix:
    return ops.broadcast_to(source, x.shape)


@maps("_assert_async")
def assert_all(condition: Matrix, message: str = "an assertion failed", *, call: Call) -> None:
    call.require(ops.logical_not(condition), RuntimeError, message)


@maps("_assert_scalar")
def assert_true(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@maps(
    "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size",
    rearranges=True,
    reads_shape=True,
)
def held_by_tracing(*_: Any, **__: Any) -> None:
    return None
