"""Ops on the elements where a mask is true."""

import numpy as np

from lapilli.base.errors import CaptureError, DTypeError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply, diversion
from lapilli.engine.contract import Contract, Expected, register
from lapilli.engine.core import caller
from lapilli.engine.dtypes import BOOL, INT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.copies import apart, check_writable, converted, infer_assign
from lapilli.ops.reduce.cumsum import scan

KERNEL = Kernel("index/compact")


def nonzero(x: Matrix) -> tuple[Matrix, ...]:
    """For each axis, the int32 indices of the elements that are not zero, in their order.

    It waits for the device, to learn how many there are, and so cannot be captured.
    """
    if not arguments.matrix(x, "nonzero").ndim:
        raise ShapeError("nonzero: x needs rank 1 or more")
    mask = x if x.dtype == BOOL else x != 0
    return coordinates(mask, count_true(mask, "nonzero"))


def count_true(mask: Matrix, what: str) -> int:
    if diversion.is_recording:
        raise CaptureError(
            f"{caller()}: {what} cannot be captured, since its size depends on the values, and a "
            "captured program has fixed shapes; use ops.where or ops.topk, or call it outside"
        )
    return int(mask.sum())


def flat_true(mask: Matrix, count: int, *, broadcasts: bool = False) -> Matrix:
    """The indices of the true elements in flat `mask`. It is a fault if there are not so many.

    With `broadcasts`, a lone true element is no fault, and its index is repeated.
    """
    attributes = {"count": count, "broadcasts": True} if broadcasts else {"count": count}
    return apply(NONZERO, (mask,), attributes)[0]


def coordinates(mask: Matrix, count: int, *, broadcasts: bool = False) -> tuple[Matrix, ...]:
    flat, found = flat_true(mask, count, broadcasts=broadcasts), []
    for size in mask.shape[:0:-1]:
        found.append(flat % size)
        flat = flat // size
    return (flat, *reversed(found))


def assign_where(x: Matrix, value: Matrix, mask: Matrix) -> None:
    """Write `value` into `x` where `mask` is true. Both broadcast to it."""
    check_writable(x, value)
    apply(MASKED_ASSIGN, (x, apart(value, x), apart(mask, x)), out=(x,))


def _check_mask(op: str, mask: Spec) -> None:
    if mask.dtype != BOOL:
        raise DTypeError(f"{op}: the mask is {mask}, but must be bool")


def _infer_nonzero(mask: Spec, *, count: int, broadcasts: bool = False) -> Spec:
    _check_mask("nonzero", mask)
    if count > mask.size and not (broadcasts and mask.size):
        raise ShapeError(f"nonzero: a mask of {mask.size} elements cannot have {count} true ones")
    return Spec(count, INT32)


def _reference_nonzero(mask: Array, *, count: int, broadcasts: bool = False) -> Expected:
    found = np.flatnonzero(mask)
    if broadcasts and found.size == 1:
        return Expected(found.repeat(count))
    return Expected(np.append(found, np.full(count, mask.size))[:count])


def _sample_nonzero(mask: Spec, *, count: int, broadcasts: bool = False) -> dict[int, Array]:
    """A mask with as many true elements as the call expects."""
    places = np.random.default_rng(0).permutation(mask.size).reshape(mask.shape)
    return {0: np.asarray(places < (count if count <= mask.size else 1))}


def _lower_nonzero(
    b: Builder, mask: Layout, y: Layout, *, count: int, broadcasts: bool = False
) -> None:
    counts, size = b.temporary((1, 1, mask.size), INT32), b.group_size()
    scan(b, strided.reshaped(b, mask, *counts.shape), counts, exclusive=False)
    buffers = {"counts": counts, "y": y, "fault": b.fault()}
    push = {"size": mask.size, "wanted": count, "fault_code": fault_code(b.name)}
    constants = {"GROUP_SIZE": size, "BROADCASTS": broadcasts}
    b.dispatch(KERNEL, ceil_div(max(mask.size, count), size), buffers, push, constants)


def _infer_assign(x: Spec, value: Spec, mask: Spec) -> Spec:
    _check_mask("assign", mask)
    for operand in (value, mask):
        infer_assign(operand, shape=x.shape, dtype=x.dtype.name)
    return x


def _reference_assign(x: Array, value: Array, mask: Array) -> Expected:
    written = np.where(mask, converted(value, x.dtype.name).value, bounds.wide(x))
    return Expected(written.reshape(x.shape))


def _lower_assign(b: Builder, x: Layout, value: Layout, mask: Layout, y: Layout) -> None:
    operands = [view.view(*view.shape[max(0, view.ndim - y.ndim) :]) for view in (value, mask)]
    strided.evaluate(b, strided.conversion(value.dtype, y.dtype), operands, y, masked=True)


NONZERO = register(
    Contract("nonzero", _infer_nonzero, _reference_nonzero),
    _lower_nonzero,
    fault="assign: the mask is true at {0} places, but the values or other indices are for {1}",
    sample=_sample_nonzero,
)
MASKED_ASSIGN = register(
    Contract("masked_assign", _infer_assign, _reference_assign), _lower_assign, updates=True
)
