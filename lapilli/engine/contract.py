"""What an op means, apart from how any device runs it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lapilli.base.errors import LapilliError, UnsupportedError
from lapilli.engine.dtypes import FLOAT16, FLOATS, Array, DType
from lapilli.engine.layout import Spec

UNIT = 2.0**-24  # the relative error of one float32 rounding
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)  # devices may flush anything smaller to zero
# How a lowering departs from plain float32 sums, such as {"winograd": 4}. Empty where it does not.
Arithmetic = Mapping[str, int | str]
PLAIN_ARITHMETIC: Arithmetic = {}
BAD_INDEX = "{op}: the index {0} is out of range for {1} entries"


class Expected(NamedTuple):
    """An output's exact value, and how far a float32 computation may stray before it is stored."""

    value: Array
    error: Array | float = 0.0


@dataclass(frozen=True)
class Contract:
    """An op's name, its rule for shapes and types, its reference and its error bound.

    `infer(*specs, **attributes)` validates, and gives a Spec, or a tuple with a Spec or None for
    each output. `reference(*arrays, **attributes, **scalars)` gives an `Expected` in the place of
    each Spec. An absent input is None in both. `scalars` names the keywords that are data: they
    may change from call to call without a new plan. `arithmetics` names those that a lowering may
    declare: each reaches the reference as a keyword, and widens the error but keeps the value.
    """

    name: str
    infer: Callable[..., Any] = field(repr=False)
    reference: Callable[..., Any] = field(repr=False)
    bound: str = field(default="exact", repr=False)  # the error bound in words
    scalars: tuple[str, ...] = field(default=(), repr=False)
    version: int = 1
    arithmetics: tuple[str, ...] = field(default=(), repr=False)
    multiplies: bool = field(default=False, repr=False)  # implied by any arithmetics

    def outputs(
        self, specs: Sequence[Spec | None], attributes: Mapping[str, Any]
    ) -> tuple[Spec | None, ...]:
        keywords = {name: value for name, value in attributes.items() if name not in self.scalars}
        result = self.infer(*specs, **keywords)
        return (result,) if isinstance(result, Spec) else tuple(result)

    def expect(
        self,
        arrays: Sequence[Array | None],
        attributes: Mapping[str, Any],
        arithmetic: Arithmetic = PLAIN_ARITHMETIC,
    ) -> tuple[Expected | None, ...]:
        if unknown := arithmetic.keys() - self.arithmetics:
            raise UnsupportedError(f"{self.name} has no bound for the arithmetic {min(unknown)}")
        with np.errstate(all="ignore"):
            result = self.reference(*arrays, **attributes, **arithmetic)
        return (result,) if isinstance(result, Expected) else tuple(result)


class Expectations:
    """What a contract expects of one call, worked out once for each arithmetic."""

    def __init__(
        self, contract: Contract, arrays: Sequence[Array | None], attributes: Mapping[str, Any]
    ) -> None:
        self.arrays = arrays
        self._expect = functools.partial(contract.expect, arrays, attributes)
        self._known: dict[str, tuple[Expected | None, ...]] = {}

    def under(self, arithmetic: Arithmetic) -> tuple[Expected | None, ...]:
        key = arithmetic_text(arithmetic)
        if key not in self._known:
            self._known[key] = self._expect(arithmetic)
        return self._known[key]


@dataclass(frozen=True, eq=False)
class Op:
    """A contract and its lowerings: `lower(builder, *inputs, *outputs, **attributes)`."""

    contract: Contract
    lower: Callable[..., None]
    in_place: bool = False  # an output may be the very same view as an input
    seed: str | None = None  # the scalar that the engine draws anew when it is None
    updates: bool = False  # its first output starts as its first input; kernels write only changes
    # The error for the two numbers that its kernels report. Text is an OutOfRangeError's format.
    fault: str | Callable[[int, int], LapilliError] = BAD_INDEX
    # `sample(*specs, **attributes)` gives, by place, the inputs that random numbers would not suit.
    sample: Callable[..., Mapping[int, Array]] | None = None


REGISTRY: dict[str, Op] = {}


def register(contract: Contract, lower: Callable[..., None], **traits: Any) -> Op:
    """Make an op that traces can find by its contract's name. The traits are `Op`'s fields."""
    REGISTRY[contract.name] = Op(contract, lower, **traits)
    return REGISTRY[contract.name]


def register_shared(
    name: str,
    infer: Callable[..., Any],
    reference: Callable[..., Any],
    lower: Callable[..., None],
    bound: str = "exact",
    **traits: Any,
) -> Op:
    """Register one of several ops that share their functions. Each takes the op's name first."""
    infer, reference, lower = (functools.partial(f, name) for f in (infer, reference, lower))
    return register(Contract(name, infer, reference, bound), lower, **traits)


def arithmetic_text(arithmetic: Arithmetic) -> str:
    return ", ".join(f"{name}={value}" for name, value in arithmetic.items()) or "plain"


def allowance(expected: Expected, dtype: DType) -> Array:
    """Per element, the contract's error plus the rounding to `dtype`."""
    value = np.asarray(expected.value, np.float64)
    if dtype not in FLOATS:
        return np.zeros_like(value) + expected.error
    rounding = float(ml_dtypes.finfo(dtype).eps) / 2 + UNIT
    smallest = 2.0**-25 if dtype == FLOAT16 else _FLOAT32_TINY
    with np.errstate(all="ignore"):
        return np.asarray(expected.error + rounding * (np.abs(value) + expected.error) + smallest)


def excess(actual: Array, expected: Expected) -> Array:
    """Each element's error as a multiple of its allowance: above 1 breaks the contract."""
    with np.errstate(all="ignore"):
        got, value = actual.astype(np.float64), np.asarray(expected.value, np.float64)
        allowed = allowance(expected, actual.dtype)
        ratio = np.nan_to_num(np.abs(got - value) / allowed, nan=np.inf, posinf=np.inf)
        fine = (got == value) | (np.isnan(got) & np.isnan(value))
        if actual.dtype in FLOATS:
            largest = float(ml_dtypes.finfo(actual.dtype).max)
            fine |= np.isinf(got) & (np.sign(got) * value + allowed > largest) & np.isfinite(value)
        # Where the operands overflow float32, the contract cannot say which non-number results.
        unbounded = ~(np.asarray(expected.error) < _FLOAT32_MAX * UNIT)
        fine |= unbounded & (np.isfinite(value) | ~np.isfinite(got)) & ~np.isfinite(allowed * got)
        return np.where(fine, 0.0, ratio)
