"""Holding one op's outputs to its contract."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.contract import Arithmetic, Contract, Expected, allowance, excess
from lapilli.engine.dtypes import FLOATS, Array
from lapilli.engine.layout import Spec
from lapilli.trace.format.records import Operand, SemanticDispatch

Arrays = Sequence[Array | None]


class UnjudgedError(Exception):
    """An op cannot be judged. The message says why."""


@dataclass(frozen=True)
class Worst:
    """The element of an op's outputs that is farthest from its reference, given its bound."""

    output: int
    element: tuple[int, ...]
    expected: float
    actual: float
    allowed: float
    ratio: float  # the error as a multiple of `allowed`
    broken: int  # how many of that output's elements are beyond their bound
    size: int

    def __str__(self) -> str:
        times = f"{self.ratio:.3g} times" if np.isfinite(self.ratio) else "beyond"
        return (
            f"output {self.output} at {list(self.element)}: expected {self.expected:.9g}, got "
            f"{self.actual:.9g} ({times} the bound of {self.allowed:.3g}); "
            f"{self.broken} of {self.size} elements are out of bounds"
        )


class Comparison(NamedTuple):
    """An output beside its reference."""

    output: int
    actual: Array
    expected: Expected
    ratios: Array  # above 1 breaks the contract

    @property
    def fails(self) -> bool:
        return bool(self.ratios.max() > 1)

    @property
    def worst(self) -> Worst:
        place = tuple(map(int, np.unravel_index(self.ratios.argmax(), self.ratios.shape)))
        there = Expected(self.expected.value[place], np.asarray(self.expected.error)[place])
        return Worst(
            self.output,
            place,
            float(there.value),
            float(self.actual[place]),
            float(allowance(there, self.actual.dtype)),
            float(self.ratios[place]),
            int(np.count_nonzero(self.ratios > 1)),
            self.ratios.size,
        )


def contract_of(op: SemanticDispatch) -> Contract:
    known = op.lowering.op
    if known is None:
        name, version, _ = op.contract
        raise UnjudgedError(f"the contract {name} (version {version}) is not known here")
    return known.contract


def arrays_of(operands: Sequence[Operand | None]) -> list[Array | None]:
    """None where an operand is absent, or has no values."""
    return [operand.numpy() if operand and operand.has_value else None for operand in operands]


def inputs_of(op: SemanticDispatch) -> list[Array | None]:
    if not has_values(op.inputs):
        raise UnjudgedError("the values of its inputs were not recorded")
    contract_of(op)
    try:
        return arrays_of(op.inputs)
    except MemoryError:
        raise UnjudgedError("its inputs do not fit in memory") from None


def has_values(operands: Sequence[Operand | None]) -> bool:
    return all(operand.has_value for operand in filter(None, operands))


def specs_of(operands: Sequence[Operand | Array | None]) -> list[Spec | None]:
    return [None if item is None else Spec(item.shape, item.dtype) for item in operands]


def expect(
    contract: Contract,
    attributes: Mapping[str, Any],
    inputs: Arrays,
    outputs: Sequence[Spec | None],
    arithmetic: Arithmetic,
) -> list[Expected | None]:
    """The reference of each output, with a value and an error for every element."""
    try:
        if list(contract.outputs(specs_of(inputs), attributes)) != list(outputs):
            raise ValueError("the outputs' shapes or types are not the contract's")
        if not any(spec and spec.size for spec in outputs):
            return [None] * len(outputs)
        return [
            _spread(expected, spec) if spec and spec.size else None
            for expected, spec in zip(
                contract.expect(inputs, attributes, arithmetic), outputs, strict=True
            )
        ]
    except Exception as error:  # the attributes may be a file's, and the reference a user's
        raise UnjudgedError(f"it has no reference: {error or type(error).__name__}") from error


def compare(outputs: Arrays, expectations: Sequence[Expected | None]) -> list[Comparison]:
    return [
        Comparison(index, actual, expected, np.asarray(excess(actual, expected)))
        for index, (actual, expected) in enumerate(zip(outputs, expectations, strict=True))
        if actual is not None and expected is not None
    ]


def judge(op: SemanticDispatch) -> list[Comparison]:
    """Each recorded output against the reference on the op's own recorded inputs.

    One that breaks its bound convicts the op; to acquit it takes them all.
    """
    missing = UnjudgedError("the values of its outputs were not recorded")
    if not has_values(op.outputs) and not any(o.value for o in filter(None, op.outputs)):
        raise missing
    expectations = expect(
        contract_of(op), op.attributes, inputs_of(op), specs_of(op.outputs), op.arithmetic
    )
    comparisons = compare(arrays_of(op.outputs), expectations)
    if not has_values(op.outputs) and not any(c.fails for c in comparisons):
        raise missing
    return comparisons


def worst_of(comparisons: Sequence[Comparison]) -> Comparison | None:
    return max(comparisons, key=lambda comparison: comparison.ratios.max(), default=None)


def all_finite(arrays: Arrays) -> bool:
    return all(a is None or a.dtype not in FLOATS or np.isfinite(a).all() for a in arrays)


def _spread(expected: Expected | None, spec: Spec) -> Expected:
    if expected is None or np.shape(expected.value) != spec.shape:
        raise ValueError(f"it does not give the shape {list(spec.shape)}")
    return Expected(np.asarray(expected.value), np.broadcast_to(expected.error, spec.shape))
