"""Finding out, on the device, whether float32 is enough for the doubles that a model uses.

These are the doubles that a model makes from narrower tensors and casts back. Each is held as
float32, and beside it run two shadows of the same computation, in which every rounding is
exaggerated by a small random error, once up and once down. If the shadows are still close when the
model casts the double back, float64 would have template the same result.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lapilli import Matrix, ops
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.frontend.values import cast
from lapilli.torch.graph import Node, Value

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
        self._shadows: dict[Value, Sequence[Matrix]] = {}
        self._draws = 0

    def follow(
        self,
        node: Node,
        arguments: Sequence[Any],
        results: Sequence[Any],
        compute: Callable[[Sequence[Any]], Sequence[Any]],
    ) -> Iterator[Matrix]:
        """Repeat a node on the shadows, and yield masks of the results that cannot be trusted."""
        name = node.name.partition(".")[2]
        rounds = not node.operator.rearranges and name not in _WITHOUT_ROUNDING
        sums = rounds and not node.has_tag(torch.Tag.pointwise)  # It rounds at its operands' size.
        variants = self._vary(node.bind(node.inputs)[0], arguments, sums)
        matrices = [each for each in arguments if isinstance(each, Matrix)]
        rows = zip(node.outputs, results, *map(compute, variants), strict=True)
        for output, result, *shadows in rows:
            if not isinstance(result, Matrix):
                continue
            if not output.is_double:
                yield from (_differs(result, shadow) for shadow in shadows)
                continue
            if name in _CONVERTING and not node.inputs[-1].traced.is_floating_point():
                shadows = self._nudged(shadows, exact=_is_small_integer(result))
            elif name in _EXACT_ON_INTEGERS and all(map(_is_whole, arguments)):
                exact = _all_of(map(_is_small_integer, [result, *matrices]))
                shadows = self._nudged(shadows, exact)
            elif rounds:
                shadows = self._nudged(shadows)
            self._shadows[output] = shadows
            if name in _GROWING and matrices:
                yield _overflowed(name, matrices, result)

    def judge(self, value: Value, result: Any) -> list[Matrix]:
        """Return the masks for a double that reaches a later segment, where it has no shadows."""
        return [_differs(result, shadow) for shadow in self._shadows.get(value, ())]

    def _vary(self, template: Any, operand: Any, sums: bool) -> Sequence[Any]:
        """Give an operand's two shadows. `template` has the graph's values in the same nesting."""
        if isinstance(template, list | tuple):
            columns = [self._vary(*pair, sums) for pair in zip(template, operand, strict=True)]
            return [[column[index] for column in columns] for index in range(len(_SIGNS))]
        if isinstance(operand, int | float):
            return [_nudged_number(operand, sign) for sign in _SIGNS]
        if not isinstance(operand, Matrix) or not template.is_double:
            return [operand] * len(_SIGNS)
        if (shadows := self._shadows.get(template)) is None:  # It was rounded before this walk.
            exact = _is_small_integer(operand) if template.traced.ndim else None
            shadows = self._shadows[template] = self._nudged([operand] * len(_SIGNS), exact=exact)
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
