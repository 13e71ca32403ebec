"""Calling one node's operator, on the host or on the device, and giving its results their types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import LapilliError, LimitError, ShapeError
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array, DType
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values, wide
from lapilli.frontend.values import Data
from lapilli.frontend.wide import FLOAT64, INT64, on_device
from lapilli.onnx import limits
from lapilli.onnx.graph import Node

Environment = Sequence[Data | None]
_ROOM_PER_WEIGHT = 6  # a weight may be widened, scaled and transposed on its way
_LOST_DIGITS = (
    "a double of 2^24 or more becomes an integer, but float32, which holds doubles on the device, "
    "has lost its last digits"
)


class Check(NamedTuple):
    """A run fails with `cause` if any element of `wrong` is true."""

    cause: str
    wrong: Matrix


@contextmanager
def blamed(node: Node, operands: Environment) -> Iterator[None]:
    """Name the node in whatever its operator raises."""
    try:
        yield
    except LapilliError as error:
        raise type(error)(f"{node}: {error}") from None
    except (ValueError, IndexError, ArithmeticError, TypeError) as error:
        # A model's shapes and attributes are the user's input, and can disagree in endless ways.
        shapes = ", ".join(str(list(value.shape)) for value in operands if value is not None)
        raise ShapeError(
            f"{node}: its inputs ({shapes}) do not fit each other or its attributes: {error}"
        ) from error


def _call(node: Node, operands: Environment) -> list[Any]:
    with np.errstate(all="ignore"):
        results = node.operator.lower(*operands, **node.attributes)
    results = list(results) if isinstance(results, tuple | list) else [results]
    return (results + [None] * len(node.outputs))[: len(node.outputs)]


class Folder:
    """Computes nodes on the host, within one allowance of memory for all their results."""

    def __init__(self, allowance: int = limits.FOLDED_BYTES) -> None:
        self.allowance = allowance
        self._spent = 0

    def allow_for(self, weight: Array) -> None:
        self.allowance += _ROOM_PER_WEIGHT * weight.nbytes

    def fold(self, node: Node, operands: Environment) -> list[Array | None]:
        with blamed(node, operands):
            pairs = zip(_call(node, operands), node.outputs, strict=True)
            results = [_converted(result, t.dtype) if t else None for result, t in pairs]
            arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
            for result in results:
                if result is not None and not any(np.may_share_memory(result, a) for a in arrays):
                    self._spent += values.compact(result).nbytes
            if self._spent > self.allowance:
                raise LimitError(
                    f"the model's computed constants pass the limit of {self.allowance} bytes"
                )
        return results


def _converted(result: Any, dtype: DType) -> Array:
    array = np.asarray(result)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return np.broadcast_to(values.compact(array).astype(dtype), array.shape)


def record(node: Node, operands: Environment) -> tuple[list[Data | None], list[Check]]:
    """Record a node on the device. Return its results, and the checks that they must pass."""
    with blamed(node, operands):
        results = _call(node, operands)
        pairs = zip(results, node.outputs, strict=True)
        stored = [_stored(node, result, t.dtype) if t else None for result, t in pairs]
        return stored, list(_checks(node, operands, results[0]))


def _checks(node: Node, operands: Environment, result: Data) -> Iterator[Check]:
    """Find where the device's narrower types, or its division, would give a wrong integer."""
    output, source = node.outputs[0], node.inputs[0] if node.inputs else None
    if output is None or output.dtype.kind not in "iu":
        return
    if not isinstance(result, Matrix) or not result.size:
        return
    if node.operator.name in ("Div", "Mod") and isinstance(operands[1], Matrix):
        yield Check("it divides an integer by zero", operands[1] == 0)
    if node.operator.converts and source is not None and source.dtype == FLOAT64:
        yield Check(_LOST_DIGITS, abs(result) >= 2.0**24)
    elif node.operator.overflows and output.dtype == INT64:
        wrong = _overflowed(node, operands, result)
        if wrong is not None:
            yield Check(wide.OVERFLOW, wrong)


def _stored(node: Node, result: Data, dtype: DType) -> Data:
    if not isinstance(result, Matrix):
        return _converted(result, dtype)
    result = values.cast(result, on_device(dtype))
    if node.operator.overflows and dtype.kind in "iu" and dtype.itemsize < 4:
        return wide.wrapped(result, dtype)
    return result


def _overflowed(node: Node, operands: Environment, result: Matrix) -> Matrix | None:
    """Find where an int64 result left int32's range, by the same arithmetic in float32."""
    if node.operator.converts:
        if result.dtype not in FLOATS:
            return None
        wrong = wide.leaves_int32(result)
    else:
        floats = [
            value
            if value is None or node.operator.needs_on_host(slot)
            else values.cast(value, FLOAT32)
            for slot, value in enumerate(operands)
        ]
        estimate: Matrix = _call(node, floats)[0]
        wrong = wide.has_wrapped(result, estimate)
        if result.dtype in FLOATS:  # its conversion saturates, where integers wrap
            wrong = wrong | (abs(estimate) > 2.0**31)
    return wrong
