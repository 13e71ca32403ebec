"""Elementwise ops: NumPy's broadcasting, PyTorch's type promotion, and Python numbers as data."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, DTypeError, LimitError
from lapilli.engine.call import Matrices, apply
from lapilli.engine.contract import UNIT, Contract, Expected, Op, register
from lapilli.engine.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT32_RANGE, Array, DType, promote
from lapilli.engine.layout import Layout, Spec, broadcast_shapes
from lapilli.engine.lowering.builder import Builder, float_bits
from lapilli.engine.lowering.recipe import Scalar
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments
from lapilli.ops.elementwise import strided

Kinds = tuple[str | None, ...]  # for each operand: "bool", "int", "float", or None for a Matrix
Operand = Matrix | Array | float
_KIND_TYPES = {"bool": BOOL, "int": INT32, "float": FLOAT32}


def where(cond: Matrix | Array, a: Operand, b: Operand) -> Matrix:
    """`a` where `cond` is true, else `b`. All three broadcast, and `a` and `b` may be numbers.

    >>> ops.where(x > 0, x, 0.1 * x)
    """
    if not isinstance(cond, Matrix | np.ndarray):
        raise DTypeError(f"where: cond must be a bool Matrix, not {type(cond).__name__}")
    return elementwise("where", cond, a, b)


def elementwise(name: str, *operands: Any) -> Matrix:
    """Apply the function `name` to matrices, arrays and Python numbers."""
    for operand in operands:
        if not isinstance(operand, Matrix):
            break
    else:
        return apply(FUNCTIONS[name].op, operands)[0]
    return apply(FUNCTIONS[name].op, *call_arguments(name, operands))[0]


def call_arguments(
    name: str, operands: Sequence[Any]
) -> tuple[Matrices, dict[str, Any], dict[str, Any]]:
    """Sort a function's operands into the inputs, attributes and scalars that `apply` takes."""
    operands = arguments.on_device(name, *operands)
    kinds = tuple([None if isinstance(o, Matrix) else _kind(name, o) for o in operands])
    inputs = tuple([None if kind else o for kind, o in zip(kinds, operands, strict=True)])
    floats = FUNCTIONS[name].types == "float" or "float" in kinds
    floats = floats or any(matrix is not None and matrix.dtype in FLOATS for matrix in inputs)
    scalars: dict[str, Any] = {}
    for key, kind, operand in zip(strided.OPERANDS, kinds, operands, strict=False):
        if kind:
            scalars[key] = _number(name, operand, kind, floats)
    if name == "power" and not floats and scalars.get("b", 0) < 0:
        raise ArgumentError(f"power: integers have no negative powers, got {scalars['b']}")
    return inputs, {"kinds": kinds} if any(kinds) else {}, scalars


def _kind(name: str, operand: Any) -> str:
    if isinstance(operand, bool | np.bool_):
        return "bool"
    if isinstance(operand, int | np.integer):
        return "int"
    if isinstance(operand, float | numbers.Real):
        return "float"
    raise DTypeError(
        f"{name}: expected a Matrix, a NumPy array or a real number, got {type(operand).__name__}"
    )


def _number(name: str, operand: Any, kind: str, floats: bool) -> float:
    if kind == "float":
        return float(operand)
    value = int(operand)
    if value not in INT32_RANGE and not (floats and value.bit_length() < 1024):
        raise LimitError(f"{name}: the number {value} does not fit int32")
    return value


@dataclass(eq=False)
class Function:
    """One function of `functions.glsl` or `mathematics.glsl`, and its contract.

    `types` is "same" (the promoted type), "float" (integers give float32), "floats only",
    "whole" (no floats), "test" (gives bool) or "select" (a bool operand, then "same").
    `ulps` bounds the float32 error as a
    multiple of UNIT times the result, unless `error(result, *operands)` gives the bound itself.
    """

    name: str
    arity: int
    compute: Callable[..., Array]
    types: str = "same"
    ulps: float = 0.0
    error: Callable[..., Array] | None = None
    bools: bool = True
    bound: str = ""

    def __post_init__(self) -> None:
        words = self.bound or (f"{self.ulps:g} * 2^-24 of the result" if self.ulps else "exact")
        scalars = tuple(strided.OPERANDS[: self.arity])
        contract = Contract(self.name, self.infer, self.reference, words, scalars)
        self.op: Op = register(contract, self.lower, in_place=True)

    def common_type(self, operands: Sequence[Any], kinds: Kinds | None) -> DType:
        """The type that the operands meet in.

        Matrices decide first, then those of rank 0, then numbers; a later group counts only if
        it is of a higher kind (bool, integer, float).
        """
        skip = self.types == "select"
        tiers: list[list[DType]] = [[], [], []]
        for operand, kind in list(zip(operands, kinds or [None] * self.arity, strict=True))[skip:]:
            if kind:
                tiers[2].append(_KIND_TYPES[kind])
            else:
                tiers[0 if operand.shape else 1].append(operand.dtype)
        common = max(
            (functools.reduce(promote, tier) for tier in tiers if tier),
            key=lambda dtype: (dtype in FLOATS, dtype == INT32),
        )
        return FLOAT32 if self.types == "float" and common not in FLOATS else common

    def infer(self, *specs: Spec | None, kinds: Kinds | None = None) -> Spec:
        if self.types == "select" and specs[0] is not None and specs[0].dtype != BOOL:
            raise DTypeError(f"{self.name}: cond is {specs[0]}, but must be bool; compare first")
        common = self.common_type(specs, kinds)
        values = [spec for spec in specs if spec is not None]
        refused = {"floats only": (INT32, BOOL), "whole": FLOATS}.get(self.types, ())
        if common in refused or (self.name == "power" and common == BOOL):
            raise DTypeError(f"{self.name}: is not defined for {common.name} matrices; use astype")
        if not self.bools and (common == BOOL or any(spec.dtype == BOOL for spec in values)):
            raise DTypeError(f"{self.name}: is not defined for bool matrices; use astype")
        shape = broadcast_shapes([spec.shape for spec in values], self.name)
        return Spec(shape, BOOL if self.types == "test" else common)

    def reference(
        self, *arrays: Array | None, kinds: Kinds | None = None, **given: Any
    ) -> Expected:
        narrow = [  # composed references pass exact intermediates as float64
            a.astype(FLOAT32) if a is not None and a.dtype == np.float64 else a for a in arrays
        ]
        common = self.common_type(narrow, kinds)
        operands = []
        for key, array in zip(strided.OPERANDS, arrays, strict=False):
            if array is None:
                array = np.asarray(self.rounded(given[key], common))
            elif common in FLOATS and array.dtype == INT32:
                array = array.astype(FLOAT32)
            operands.append(array.astype(np.float64 if common in FLOATS else np.int64))
        value = np.asarray(self.compute(*operands))
        if common not in FLOATS or self.types == "test":
            return Expected(value.astype(BOOL if self.types == "test" else common))
        if self.error is not None:
            return Expected(value, np.nan_to_num(self.error(value, *operands), posinf=0))
        return Expected(value, self.ulps * UNIT * np.abs(np.nan_to_num(value, posinf=0, neginf=0)))

    def expression(self, operands: Sequence[str]) -> str:
        return f"op_{self.name}({', '.join(operands)})"

    def source(self, kinds: Kinds | None, floats: bool) -> str:
        """The `EXPRESSION` of `elementwise.comp`."""
        load, number = ("FLOATS", "FLOAT_OF") if floats else ("INTS", "INT_OF")
        operands = [
            f"{number}(push.scalar{index % 2})" if kind else f"{load}({strided.OPERANDS[index]})"
            for index, kind in enumerate(kinds or [None] * self.arity)
        ]
        return f"RESULT({self.expression(operands)})"

    def lower(self, b: Builder, *views: Any, kinds: Kinds | None = None) -> None:
        *inputs, y = views
        common = self.common_type(inputs, kinds)

        def encode(value: float) -> int:
            return float_bits(self.rounded(value, common)) if common in FLOATS else int(value)

        scalars = {
            f"scalar{index % 2}": Scalar(strided.OPERANDS[index], encode)
            for index, kind in enumerate(kinds or ())
            if kind
        }
        assert isinstance(y, Layout)
        strided.evaluate(b, self.source(kinds, common in FLOATS), inputs, y, scalars)

    def rounded(self, value: float, common: DType) -> float:
        """A number as the shader gets it. As in PyTorch, comparisons round it to their type."""
        if common not in FLOATS:
            return value
        with np.errstate(over="ignore"):
            single = np.float32(float(value))
            return float(single.astype(common) if self.types == "test" else single)


FUNCTIONS: dict[str, Function] = {}


def define(*functions: Function) -> None:
    FUNCTIONS.update({function.name: function for function in functions})


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a**b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.abs(b))


def _power_error(y: Array, a: Array, b: Array) -> Array:
    return np.asarray((16 + 12 * np.abs(b * np.log(np.abs(a)))) * UNIT * np.abs(y))


def _quotient(a: Array, b: Array) -> Array:
    """Rounds toward zero, as C does. A zero divisor gives zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _exponential_error(y: Array, x: Array) -> Array:
    return np.asarray((48 + 4 * np.minimum(np.abs(x), 89)) * UNIT * np.abs(y) + 2.0**-125)


def _angle_error(y: Array, x: Array) -> Array:
    return np.asarray(12 * UNIT * np.abs(y) + 2.0**-36 * np.minimum(np.abs(x), 1))


def _tangent_error(y: Array, x: Array) -> Array:
    return np.asarray(32 * UNIT * np.abs(y) + _angle_error(0 * y, x) * (1 + np.abs(y)) ** 2)


def _floored_error(y: Array, a: Array, b: Array) -> Array:
    return np.where(np.abs(y) < 2**19, 0, 16 * UNIT * np.abs(y))


_FLOORED = "exact below 2^19, and 16 * 2^-24 of a larger result"
_float = functools.partial(Function, arity=1, types="float")
_exponential = functools.partial(
    _float, error=_exponential_error, bound="(48 + 4 |x|) * 2^-24 of the result"
)
_hyperbolic = functools.partial(
    _float, error=lambda y, x: 2 * _exponential_error(y, x), bound="twice that of expm1"
)
_angle = functools.partial(_float, error=_angle_error, bound="12 * 2^-24 of the result, and 2^-36")
define(
    Function("add", 2, np.add),
    Function("subtract", 2, np.subtract, bools=False),
    Function("multiply", 2, np.multiply),
    Function("divide", 2, np.divide, "float", ulps=6),
    Function("power", 2, _power, error=_power_error, bound="(16 + 12 |b ln a|) * 2^-24 of it"),
    Function("negative", 1, np.negative, bools=False),
    Function("less", 2, np.less, "test"),
    Function("less_equal", 2, np.less_equal, "test"),
    Function("greater", 2, np.greater, "test"),
    Function("greater_equal", 2, np.greater_equal, "test"),
    Function("equal", 2, np.equal, "test"),
    Function("not_equal", 2, np.not_equal, "test"),
    Function("where", 3, np.where, "select"),
    Function("absolute", 1, np.absolute, bools=False),
    Function("sign", 1, np.sign, bools=False),
    Function("minimum", 2, np.minimum),
    Function("maximum", 2, np.maximum),
    Function("fmod", 2, np.fmod, bools=False),
    Function("remainder", 2, np.remainder, bools=False),
    Function("quotient", 2, _quotient, "whole", bools=False),
    Function("floor_divide", 2, np.floor_divide, error=_floored_error, bools=False, bound=_FLOORED),
    Function("clip", 3, lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    Function("leaky_relu", 2, lambda x, slope: np.where(x > 0, x, x * slope), "floats only"),
    Function("bitwise_and", 2, np.bitwise_and, "whole"),
    Function("bitwise_or", 2, np.bitwise_or, "whole"),
    Function("bitwise_xor", 2, np.bitwise_xor, "whole"),
    Function("isinf", 1, np.isinf, "test"),
    Function("isfinite", 1, np.isfinite, "test"),
    _float("trunc", compute=np.trunc),
    _float("rsqrt", compute=lambda x: 1 / np.sqrt(x), ulps=16),
    _float("log2", compute=np.log2, ulps=12),
    _float("log10", compute=np.log10, ulps=16),
    _float("floor", compute=np.floor),
    _float("ceil", compute=np.ceil),
    _float("round", compute=np.rint),
    _float("erf", compute=_erf, ulps=32),
    _float("log1p", compute=np.log1p, ulps=32),
    _exponential("expm1", compute=np.expm1),
    _exponential("softplus", compute=lambda x: np.logaddexp(x, 0)),
    _angle("sin", compute=np.sin),
    _angle("cos", compute=np.cos),
    _float("tan", compute=np.tan, error=_tangent_error, bound="that of sin over cos"),
    *(_float(name, compute=getattr(np, name), ulps=48) for name in ("arcsin", "arccos", "arctan")),
    Function("arctan2", 2, np.arctan2, "float", ulps=48),
    *(_hyperbolic(name, compute=getattr(np, name)) for name in ("sinh", "cosh")),
    *(_float(f"arc{n}h", compute=getattr(np, f"arc{n}h"), ulps=64) for n in ("sin", "cos", "tan")),
)
