"""`x += y` and the other augmented assignments, which write into `x` as NumPy's do."""

from typing import Any

from lapilli.base.errors import DTypeError, ShapeError
from lapilli.engine.call import apply
from lapilli.engine.dtypes import BOOL, FLOATS, DType
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import moves_in_quads
from lapilli.engine.matrix import Matrix
from lapilli.ops.elementwise.copies import apart, assign, check_writable, is_same_view
from lapilli.ops.elementwise.functions import FUNCTIONS, call_arguments


def update(symbol: str, name: str, target: Matrix, other: Any) -> None:
    """Write the elementwise function `name` of `target` and `other` into `target`."""
    op = FUNCTIONS[name].op
    inputs, attributes, scalars = call_arguments(name, (target, other))
    specs = [None if matrix is None else matrix.layout.spec for matrix in inputs]
    result = FUNCTIONS[name].infer(*specs, **attributes)
    _check_result(symbol, target, result)
    operand = inputs[1]
    check_writable(target, target if operand is None else operand)
    if result.dtype != target.dtype or not _owns_its_words(target.layout):
        assign(target, apply(op, inputs, attributes, scalars)[0])
        return
    if operand is not None and not is_same_view(operand, target):
        operand = apart(operand, target)
    apply(op, (target, operand), attributes, scalars, out=(target,))


def store_result(symbol: str, target: Matrix, result: Matrix) -> None:
    """Finish an augmented assignment whose result has been computed apart."""
    _check_result(symbol, target, result.layout.spec)
    assign(target, result)


def _check_result(symbol: str, target: Matrix, result: Spec) -> None:
    advice = f"write `x = x {symbol} y` for a new matrix"
    if result.shape != target.shape:
        raise ShapeError(
            f"{symbol}=: the result has the shape {list(result.shape)}, and cannot be written in "
            f"place to a matrix of shape {list(target.shape)}; {advice}"
        )
    if _category(result.dtype) > _category(target.dtype):
        raise DTypeError(
            f"{symbol}=: the result is {result.dtype.name}, and cannot be written in place to a "
            f"matrix of {target.dtype.name}; {advice}"
        )


def _category(dtype: DType) -> int:
    """A type can take the results of its own category and of those below."""
    if dtype in FLOATS:
        return 2
    return 0 if dtype == BOOL else 1


def _owns_its_words(view: Layout) -> bool:
    """Whether no invocation would read a 32-bit word while its neighbour writes a part of it."""
    return view.dtype.itemsize == 4 or moves_in_quads(view)
