"""Finding out, on the device, whether float32 is enough for the doubles that a model uses.

Each double is held as float32, and beside it run two shadows of the same computation, in which
every rounding is exaggerated by a small random error, once up and once down. If a shadow is still
close when the model casts the double back, float64 would have given the same result.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Node

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.frontend.values import cast
from lapilli.torch.aten import Rule
from lapilli.torch.doubles import is_double
from lapilli.torch.nodes import is_pointwise, name_of, traced

TOO_COARSE = (
    "float32, which holds float64 on the device, is too coarse or too small for this result; "
    "with options={'fallback': True}, PyTorch computes the model's doubles"
)
_EXAGGERATION = 16
_NUDGE = _EXAGGERATION * 2.0**-24
# A result may be off by this share of its tensor's largest value, or by this amount.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-3, 1e-6
_FLIPPED_SHARE = 1e-3  # of integers or bools, since some inputs lie on a boundary by chance
_TINY, _HUGE = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)
_SIGNS = (1, -1)
_CONVERTING = {"_to_copy", "convert_element_type", "copy"}
_WITHOUT_ROUNDING = {
    *("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "relu", "clamp", "where"),
    *("minimum", "maximum", "min", "max", "amin", "amax", "argmin", "argmax", "sort", "topk"),
    *("cat", "repeat", "index", "index_select", "gather", "tril", "triu", "constant_pad_nd"),
    *("slice_scatter", "select_scatter", *_CONVERTING),
}
_EXACT_ON_INTEGERS = {"add", "sub", "mul", "remainder", "fmod"}
_GROWING = {"exp", "exp2", "expm1", "sinh", "cosh", "mul", "pow", "prod", "cumprod"}


class Shadows:
    """The shadows of one walk's doubles."""

    def __init__(self) -> None:
        self._shadows: dict[Node, Sequence[Any]] = {}
        self._draws = 0

    def follow(
        self,
        node: Node,
        rule: Rule,
        operands: Sequence[Any],
        result: Any,
        compute: Callable[[Sequence[Any]], Any],
    ) -> list[Matrix]:
        """Repeat a step on the shadows. Give masks of the results that cannot be trusted."""
        name, given = name_of(node).partition(".")[2], rule.arguments(node)
        rounds = not rule.moves and name not in _WITHOUT_ROUNDING
        sums = rounds and not is_pointwise(node)  # so it rounds at the size of its operands
        shadows = [compute(variant) for variant in self._vary(given, operands, sums)]
        expected = traced(node)
        if not isinstance(expected, Tensor):  # `pick` takes these apart
            self._shadows[node] = shadows
            return []
        if not is_double(expected):
            return [_differs(result, shadow) for shadow in shadows]
        matrices = [each for each in operands if isinstance(each, Matrix)]
        if name in _CONVERTING and not traced(node.all_input_nodes[-1]).is_floating_point():
            shadows = self._nudged(shadows, exact=_is_small_integer(result))
        elif name in _EXACT_ON_INTEGERS and all(_is_whole(each) for each in operands):
            shadows = self._nudged(
                shadows, exact=_all_of(map(_is_small_integer, [result, *matrices]))
            )
        elif rounds:
            shadows = self._nudged(shadows)
        self._shadows[node] = shadows
        return [_overflowed(name, matrices, result)] if name in _GROWING and matrices else []

    def pick(self, node: Node, result: Any) -> list[Matrix]:
        """Follow a `getitem`, which takes one of an op's several results."""
        several = self._shadows.get(node.args[0])
        if several is None or not isinstance(result, Matrix):
            return []
        shadows = [each[node.args[1]] for each in several]
        if not is_double(traced(node)):
            return [_differs(result, shadow) for shadow in shadows]
        self._shadows[node] = shadows
        return []

    def leave(self, node: Node, result: Any) -> list[Matrix]:
        """Judge a double that goes on to a later stage, where it has no shadows."""
        shadows = self._shadows.get(node) if isinstance(result, Matrix) else None
        return [_differs(result, shadow) for shadow in shadows or ()]

    def _vary(self, given: Any, operand: Any, sums: bool) -> Sequence[Any]:
        """Give an operand's two shadows. `given` is its place in the graph."""
        if isinstance(given, list | tuple):
            columns = [self._vary(*pair, sums) for pair in zip(given, operand, strict=True)]
            return [[column[index] for column in columns] for index in range(len(_SIGNS))]
        if isinstance(operand, int | float):
            return [_nudged_number(operand, sign) for sign in _SIGNS]
        if not isinstance(operand, Matrix) or not is_double(traced(given)):
            return [operand] * len(_SIGNS)
        if (shadows := self._shadows.get(given)) is None:  # it was rounded before this walk
            exact = _is_small_integer(operand) if traced(given).ndim else None
            shadows = self._shadows[given] = self._nudged([operand] * len(_SIGNS), exact=exact)
        shadows = [shadow.reshape(operand.shape) for shadow in shadows]
        return self._nudged(shadows, exact=operand == 0) if sums else shadows

    def _nudged(self, shadows: Sequence[Matrix], exact: Matrix | None = None) -> list[Matrix]:
        """Add a rounding error. A zero may be an underflow, so it becomes the smallest float."""
        self._draws += 1
        first = shadows[0]
        drawn = ops.random.uniform(-0.5, 0.5, first.shape, seed=self._draws, engine=first.engine)
        error = (drawn + ops.where(drawn < 0, -0.5, 0.5)) * _NUDGE
        nudged = []
        for shadow, sign in zip(shadows, _SIGNS, strict=True):
            moved = ops.where(abs(shadow) < _TINY, _TINY, shadow * (1 + sign * error))
            nudged.append(moved if exact is None else ops.where(exact, shadow, moved))
        return nudged


def _nudged_number(number: float, sign: int) -> float:
    if not math.isfinite(number) or (abs(number) <= _HUGE and float(np.float32(number)) == number):
        return number
    return math.copysign(min(max(abs(number) * (1 + sign * _NUDGE), _TINY), _HUGE), number)


def _is_whole(operand: Any) -> bool:
    """Whether a number is an integer. A matrix is judged element by element, later."""
    return isinstance(operand, Matrix) or float(operand).is_integer()


def _is_small_integer(x: Matrix) -> Matrix:
    x = cast(x, FLOAT32)
    return (x == ops.floor(x)) & (abs(x) < 2.0**24)


def _all_of(masks: Iterable[Matrix]) -> Matrix:
    return functools.reduce(ops.logical_and, masks)


def _overflowed(name: str, operands: Sequence[Matrix], result: Matrix) -> Matrix:
    finite = _all_of(ops.isfinite(cast(each, FLOAT32)).all() for each in operands)
    if name == "pow":  # a negative power of zero is infinite in any type
        finite = finite & (operands[0] != 0)
    return ops.isinf(result) & finite


def _differs(result: Matrix, shadow: Matrix) -> Matrix:
    if not result.size:
        return result != shadow
    if result.dtype not in FLOATS:
        return cast(result != shadow, FLOAT32).mean() > _FLIPPED_SHARE
    result, shadow = cast(result, FLOAT32), cast(shadow, FLOAT32)
    largest = ops.where(ops.isfinite(result), abs(result), 0).max()
    close = abs(shadow - result) <= _EXAGGERATION * (largest * _RELATIVE_ERROR + _ABSOLUTE_ERROR)
    return ~(close | (shadow == result) | (ops.isnan(shadow) & ops.isnan(result)))
