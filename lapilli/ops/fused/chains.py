"""Elementwise ops and casts as one kernel. Each step rounds as its own op would have stored."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array, DType
from lapilli.engine.layout import U32_MAX, Spec
from lapilli.engine.lowering.builder import Builder, float_bits
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.fused.parts import Part, Parts, infer_parts, malformed, parse_parts

_MOST_TERMS = 32  # an expression has no variables, so a step is written out for each of its uses
OPS = frozenset({"copy", *FUNCTIONS})  # what a chain can hold
_NAME = "fused_elementwise"
_PUSHED = ("scalar0", "scalar1")
_TINY = float(np.finfo(np.float32).tiny)
# These jump, and across a jump the ends of an uncertain operand do not bound their results. Each
# has a function that changes there.
_BRANCHES: dict[str, Callable[..., Array]] = {
    "fmod": lambda a, b: np.floor(a / b),
    "remainder": lambda a, b: np.floor(a / b),
    "tan": lambda x: np.round(x / np.pi),
    "arctan2": lambda y, x: np.signbit(y) & np.signbit(x),
}
_WAVES = {"sin", "cos"}


def fits_kernel(input_count: int, parts: Sequence[Part]) -> bool:
    """Whether the kernel has bindings for so many inputs, and the expression stays short."""
    terms = [0] * input_count
    for part in parts:
        terms.append(1 + sum(filter(None, part.pick(terms))))
    return input_count <= len(strided.OPERANDS) and max(terms) <= _MOST_TERMS


def _parse(inputs: Sequence[Spec | None], parts: Parts) -> tuple[list[Part], list[Spec]]:
    """Return the checked parts, and the spec of each one's result."""
    steps = parse_parts(_NAME, parts, len(inputs), OPS)
    if None in inputs or not fits_kernel(len(inputs), steps):
        raise malformed(_NAME, parts)
    return steps, infer_parts(steps, inputs)


def _infer(*specs: Spec | None, parts: Parts) -> Spec:
    return _parse(specs, parts)[1][-1]


class _Range(NamedTuple):
    """The values that a step may give. Where it is `unknown`, any is possible, NaN included."""

    low: Array
    value: Array
    high: Array
    unknown: Array

    def samples(self) -> list[Array]:
        """Return where a function of this range can have its extremes: at the ends, or at 0."""
        if self.low is self.high or ((self.low == self.high) & (self.low != 0)).all():
            return [self.value]
        straddles = (self.low < 0) & (self.high > 0)
        middle = [np.where(straddles, np.zeros_like(self.value), self.value)]
        return [self.low, self.high, *middle[: int(straddles.any())]]


def _reference(*arrays: Array, parts: Parts) -> Expected:
    steps, specs = _parse([Spec(array.shape, array.dtype) for array in arrays], parts)
    ranges = [_Range(array, array, array, np.asarray(False)) for array in arrays]
    for part, spec in zip(steps[:-1], specs, strict=False):
        ranges.append(_stored(_step(part, ranges), spec.dtype))
    low, value, high, unknown = _step(steps[-1], ranges)
    error = np.where((low == high) | np.isnan(value), 0.0, np.maximum(high - value, value - low))
    unknown = unknown | ~np.isfinite(error)
    value = np.where(unknown & ~np.isfinite(value), 0.0, value)
    return Expected(value, np.where(unknown, np.inf, error))


def _step(part: Part, ranges: Sequence[_Range]) -> _Range:
    """Return a part's range: its own error at every corner of its operands' ranges, in float64."""
    operands = part.pick(ranges)
    present = [operand for operand in operands if operand is not None]

    def at(arrays: Sequence[Array | None]) -> tuple[Array, Array, Array]:
        (expected,) = part.contract.expect(arrays, part.keywords)
        assert expected is not None
        exact = np.asarray(expected.value, np.float64)
        return exact - expected.error, exact, exact + expected.error

    def branch(arrays: Sequence[Array | None]) -> Array | int:
        pairs = zip(strided.OPERANDS, arrays, strict=False)
        given = (np.asarray(part.keywords[key] if a is None else a, np.float64) for key, a in pairs)
        return _BRANCHES[part.name](*given) if part.name in _BRANCHES else 0

    centre = [operand and operand.value for operand in operands]
    low, value, high = at(centre)
    unknown = np.zeros(value.shape, bool)
    for operand in present:
        unknown = unknown | operand.unknown
    samples: list[list[Any]] = [[None] if o is None else o.samples() for o in operands]
    if any(len(options) > 1 for options in samples):
        for corner in itertools.product(*samples):
            least, exact, most = at(corner)
            low, high = np.fmin(low, least), np.fmax(high, most)
            unknown = unknown | (np.isnan(exact) != np.isnan(value))
            unknown = unknown | (branch(corner) != branch(centre))
    widths = [np.nan_to_num(o.high.astype(np.float64) - o.low.astype(np.float64)) for o in present]
    if part.name in _WAVES:  # a crest may lie between the ends
        low, high = low - widths[0] ** 2, high + widths[0] ** 2
    if part.name in ("equal", "not_equal"):  # so may the one point of equality
        first, second = (
            part.keywords[key] if o is None else o.value.astype(np.float64)
            for key, o in zip("ab", operands, strict=True)
        )
        unknown = unknown | (np.abs(first - second) < 2 * sum(widths))
    return _Range(low, value, high, np.asarray(unknown))


def _stored(step: _Range, dtype: DType) -> _Range:
    """Round a range to `dtype`. Rounding keeps order, so its ends stay its ends."""
    low, value, high, unknown = step
    if dtype not in FLOATS:
        whole = np.asarray(value).astype(dtype)
        return _Range(whole, whole, whole, unknown | (low != high))
    # A device may flush what is tiny, and a zero may have either sign.
    low = np.where((low >= 0) & (low < _TINY), -0.0, low)
    high = np.where((high <= 0) & (high > -_TINY), 0.0, high)
    low, value, high = (np.asarray(x).astype(FLOAT32).astype(dtype) for x in (low, value, high))
    return _Range(low, value, high, unknown)


class _Term(NamedTuple):
    """The GLSL expression of a value: a vec4 if its type is floating, and else an ivec4."""

    text: str
    spec: Spec

    def to(self, floats: bool) -> str:
        if floats == (self.spec.dtype in FLOATS):
            return self.text
        return f"{'vec4' if floats else 'ivec4'}({self.text})"


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    *inputs, y = views
    steps, specs = _parse([view.spec for view in inputs], parts)
    terms = [
        _Term(f"{'FLOATS' if view.dtype in FLOATS else 'INTS'}({name})", view.spec)
        for name, view in zip(strided.OPERANDS, inputs, strict=False)
    ]
    pushed: dict[str, Any] = {}
    for part, spec in zip(steps, specs, strict=True):
        text = _expression(part, part.pick(terms), pushed)
        kind = spec.dtype.name.upper()
        bits = f"as_bits({text}, {kind})"
        stored = f"as_floats({bits}, {kind})" if spec.dtype in FLOATS else f"ivec4({bits})"
        terms.append(_Term(stored, spec))
    strided.evaluate(b, f"RESULT({text})", inputs, y, pushed)


def _expression(part: Part, operands: Sequence[_Term | None], pushed: dict[str, int]) -> str:
    if part.name == "copy":
        assert operands[0] is not None
        return operands[0].text
    function, keywords = FUNCTIONS[part.name], part.keywords
    common = function.common_type([term and term.spec for term in operands], keywords.get("kinds"))
    floats, texts = common in FLOATS, []
    for key, term in zip(strided.OPERANDS, operands, strict=False):
        if term is not None:
            texts.append(term.to(floats))
            continue
        number = function.rounded(keywords[key], common)
        bits = float_bits(number) if floats else int(number) & U32_MAX
        word = f"{bits:#x}u"
        # A pushed number needs no new shader. A constant exponent lets most of op_power fold away.
        if len(pushed) < len(_PUSHED) and (part.name, key) != ("power", "b"):
            word = f"push.{_PUSHED[len(pushed)]}"
            pushed[_PUSHED[len(pushed)]] = bits
        texts.append(f"{'FLOAT_OF' if floats else 'INT_OF'}({word})")
    return function.expression(texts)


FUSED_CHAIN = register(
    Contract(_NAME, _infer, _reference, "each part's, carried through the later ones"), _lower
)
