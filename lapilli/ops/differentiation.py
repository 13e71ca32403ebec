"""How an op's gradient is written down. Each family's rules stand in its `gradients.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from lapilli.engine.contract import REGISTRY, Op
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.matrix import Matrix

Gradients = Sequence[Matrix | None]
Rule = Callable[..., Gradients]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: WeakKeyDictionary[Op, Rule] = WeakKeyDictionary()


@dataclass(frozen=True)
class Backward:
    """One call of an op, as its rule sees it. An absent input or output is None.

    The matrices hold what they held when the op ran, even if they were overwritten later. Only
    those that the rule computes with stay in memory, and the rule must write to none of them.
    """

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    grads: tuple[Any, ...]  # one for each output; None where it is not used, but never for all
    needs: tuple[bool, ...]  # for each input, whether its gradient is wanted
    # `through(function)` gives the gradients of `function(*inputs)`, which must compute the op's
    # outputs from other ops. It suits an op whose backward pass needs no kernel of its own.
    through: Callable[[Callable[..., Any]], Gradients]

    @property
    def grad(self) -> Matrix:
        """The gradient of the first output."""
        grad: Matrix = self.grads[0]
        return grad

    @property
    def result(self) -> Matrix:
        """The first output."""
        result: Matrix = self.outputs[0]
        return result


def gradient(*ops: Op | str) -> Callable[[AnyRule], AnyRule]:
    """Make `rule(call: Backward, **attributes, **scalars)` the gradient of these ops.

    The rule returns a gradient for each input, in their order. None stands for zeros or for one
    that is not needed, and those at the end may be left out. A gradient may have any floating
    type, and any shape that broadcasts with its input's: it is summed over the axes along which
    the input was broadcast, repeated along those that it lacks, and given the input's type.
    """

    def register(rule: AnyRule) -> AnyRule:
        for op in ops:
            RULES[REGISTRY[op] if isinstance(op, str) else op] = rule
        return rule

    return register


def widened(x: Matrix) -> Matrix:
    """Return `x` in float32, for a rule of several steps. It copies only to convert."""
    return x if x.dtype == FLOAT32 else x.astype(FLOAT32)


def broadcast_zeros(shape: Sequence[int], like: Matrix) -> Matrix:
    """Return zeros of another matrix's type, as a view of one element that is cheap to read."""
    zero: Matrix = like.engine.zeros((), like.dtype)
    return zero.with_layout(zero.layout.broadcast_to(tuple(shape)))
