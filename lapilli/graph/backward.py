"""The backward pass: a walk over the tape from its end, which calls each op's gradient rule."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lapilli import ops
from lapilli.base.errors import GradientError, LapilliError
from lapilli.engine.call import Matrices
from lapilli.engine.core import Origin
from lapilli.engine.matrix import Matrix
from lapilli.graph.graph import Value
from lapilli.graph.recomputation import ForwardValues
from lapilli.graph.sums import GradientSum
from lapilli.graph.tape import Contents, Step, Tape, contents
from lapilli.ops.differentiation import RULES, Backward, Gradients
from lapilli.ops.optimizer.steps import ADAMW_STEP, SGD_STEP


def pull_back(
    steps: Sequence[Step],
    seeds: Iterable[tuple[Value, Matrix]],
    wanted: Sequence[Value],
    *,
    is_last: bool,
) -> list[Matrix | None]:
    """Return the gradients of `wanted`, given those of some results. None stands for zeros.

    If this is the tape's last use, each value is given up as soon as the walk has passed it.
    """
    walk = _Walk(steps)
    for value, grad in seeds:
        walk.add(value, grad)
    for place in reversed(range(len(steps))):
        step = steps[place]
        origin = Origin(step.scope, step.source)
        step.engine.core.call_as(origin, functools.partial(walk.visit, place))
        for block in (contents(value) for value in step.outputs if value):
            walk.values.release(block)
            if is_last:
                block.storage = None
    return [walk.read(value) for value in wanted]


class _Walk:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.values = ForwardValues(steps)
        self._steps = steps
        self._sums: dict[Contents, GradientSum] = {}

    def add(self, value: Value, grad: Matrix) -> None:
        block = contents(value)
        if block.is_active:
            if block not in self._sums:
                self._sums[block] = GradientSum(block)
            self._sums[block].add(value.layout, grad)

    def read(self, value: Value) -> Matrix | None:
        total = self._sums.get(contents(value))
        return None if total is None else total.read(value.layout)

    def visit(self, place: int) -> None:
        step = self._steps[place]
        grads = tuple([value and self._take(value) for value in step.outputs])
        if not any(step.needs) or all(grad is None for grad in grads):
            return
        if step.op not in RULES:
            advice = "give one to define_op as `gradient`, or pass its inputs to lp.stop_gradient"
            if step.op in (SGD_STEP, ADAMW_STEP):
                advice = "call the optimiser outside the function, or write its update in ops"
            raise GradientError(f"{step.source}: {step.name} has no gradient rule; {advice}")
        inputs, outputs = self.values.operands(place)
        through = functools.partial(_through, inputs, step.needs, grads)
        call = Backward(inputs, outputs, grads, step.needs, through)
        try:
            found = RULES[step.op](call, **step.attributes, **step.scalars)
            for value, is_needed, grad in zip(step.inputs, step.needs, found, strict=False):
                if value is not None and is_needed and grad is not None:
                    self.add(value, grad)
        except LapilliError as error:
            error.add_note(f"in the gradient of {step.name}, which was called at {step.source}")
            raise

    def _take(self, output: Value) -> Matrix | None:
        """Return an output's gradient. That of what a write left alone goes to the older block."""
        block = contents(output)
        total = self._sums.pop(block, None)
        if total is None:
            return None
        if block.replaces is None or not block.replaces.is_active:
            return total.read(output.layout)
        self._sums[block.replaces] = total
        return total.cut(output.layout)


def _through(
    inputs: Matrices, needs: Sequence[bool], grads: Matrices, function: Callable[..., Any]
) -> Gradients:
    """Differentiate a function that computes an op's outputs from other ops."""
    tape = Tape()
    # Copies keep apart the gradients of inputs that are views of the same memory.
    own = [ops.copy(m) if m is not None and n else m for m, n in zip(inputs, needs, strict=True)]
    watched = {i: tape.watch(m) for i, m in enumerate(own) if m is not None and needs[i]}
    returned = tape.run(lambda: function(*own))
    results = (returned,) if isinstance(returned, Matrix) else returned
    seeds = [(tape.value(r), g) for r, g in zip(results, grads, strict=True) if g is not None]
    found = pull_back(tape.steps, seeds, list(watched.values()), is_last=True)
    return [dict(zip(watched, found, strict=True)).get(place) for place in range(len(inputs))]
