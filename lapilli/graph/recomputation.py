"""The forward values that the backward pass reads: those that were kept, and a checkpoint's."""

import collections
from collections.abc import Sequence

from lapilli import ops
from lapilli.base.errors import GradientError
from lapilli.engine.call import apply, tracer
from lapilli.engine.core import Origin
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage
from lapilli.graph.graph import Value
from lapilli.graph.tape import Contents, Step, contents


class ForwardValues:
    """Serves one backward pass. A checkpoint's ops run again, but its Python code does not.

    They write only to new memory, so a batch norm's running statistics move once.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._recomputed: dict[Contents, Storage] = {}

    def operands(self, place: int) -> tuple[tuple[Matrix | None, ...], ...]:
        """Return a step's inputs and outputs. Those that its rule does not read are tracers."""
        step = self._steps[place]
        if not all(self._has(contents(value)) for value in step.reads):
            self._recompute(place)

        def operand(value: Value) -> Matrix:
            if value in step.reads:
                return self._matrix(value, step)
            return tracer(contents(value).engine, value.layout)

        return tuple([tuple([v and operand(v) for v in g]) for g in (step.inputs, step.outputs)])

    def release(self, block: Contents) -> None:
        self._recomputed.pop(block, None)

    def _has(self, block: Contents) -> bool:
        return block.storage is not None or block in self._recomputed

    def _matrix(self, value: Value, reader: Step) -> Matrix:
        block = contents(value)
        if block.storage is not None and block.storage.version != block.version:
            raise GradientError(
                f"{reader.source}: the gradient of {reader.name} needs a matrix "
                f"({value.layout.spec}) that was written to after vjp returned; call the pullback "
                "before the write"
            )
        return Matrix(block.engine, block.storage or self._recomputed[block], value.layout)

    def _recompute(self, last: int) -> None:
        """Compute all that the rules of a checkpoint read, up to its step at `last`."""
        region, wanted = self._steps[last].region, set[Contents]()
        for step in reversed(self._steps[: last + 1]):
            if step.region == region:
                wanted.update(map(contents, step.reads))
            elif step.region and step.region[: len(region)] != region:
                break  # This step is in an earlier checkpoint, or in one around ours.
        places, pending = set[int](), list(wanted)
        for block in pending:
            if not self._has(block) and block.producer not in places:
                assert block.producer is not None
                places.add(block.producer)
                pending += _sources(self._steps[block.producer])
        steps = [self._steps[place] for place in sorted(places)]
        uses = collections.Counter(block for step in steps for block in _sources(step))
        for step in steps:
            step.engine.core.call_as(Origin(step.scope, step.source), lambda s=step: self._run(s))
            for block in _sources(step):
                uses[block] -= 1
                if not (uses[block] or block in wanted or block.is_shared):
                    self.release(block)

    def _run(self, step: Step) -> None:
        inputs = tuple([value and self._matrix(value, step) for value in step.inputs])
        out = None
        if step.overwrites:
            out = (self._target(step), *[None] * (len(step.outputs) - 1))
            inputs = (out[0], *inputs[1:]) if step.op.updates else inputs
        results = apply(step.op, inputs, step.attributes, step.scalars, out=out, engine=step.engine)
        for value, result in zip(step.outputs, results, strict=True):
            if value is not None:
                self._recomputed[contents(value)] = result.storage

    def _target(self, step: Step) -> Matrix:
        """Return new memory for a write in place, with what the write leaves as it was."""
        block = contents(step.result)
        before = step.inputs[0] and contents(step.inputs[0]) if step.op.updates else block.replaces
        if before is None:
            whole: Matrix = step.engine.zeros(block.layout.shape, block.layout.dtype)
        else:
            whole = ops.copy(self._matrix(Value(before, before.layout), step))
        return whole.with_layout(step.result.layout)


def _sources(step: Step) -> list[Contents]:
    replaced = (contents(value).replaces for value in step.outputs if value)
    return [contents(value) for value in step.inputs if value] + list(filter(None, replaced))
