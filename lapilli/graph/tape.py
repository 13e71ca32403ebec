"""Recording the graph that a gradient is taken of, while its ops run or are captured as usual.

The graph has no writes in place. Each write starts a new block, which knows the one that it
replaces, so views and aliases need no rules of their own. A block keeps its values only if a rule
will compute with them, and they are copied only if they are then overwritten.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from lapilli.base.errors import GradientError
from lapilli.engine.call import Matrices, Request, apply, call_diverted, diversion
from lapilli.engine.core import SharedSeed, caller
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.layout import Layout
from lapilli.engine.matrix import Matrix
from lapilli.graph.graph import Block, Node, Value
from lapilli.graph.probing import operands_read
from lapilli.ops.differentiation import Backward, Gradients, gradient
from lapilli.ops.elementwise.copies import COPY, copy

Result = TypeVar("Result")
Region = tuple[object, ...]  # the checkpoints around a step, from the outermost
# A copy through the host is no op. On the tape it is a twin of `copy` with a rule of its own.
TRANSFER = replace(COPY)


@gradient(TRANSFER)
def _transfer_gradient(call: Backward, *, dtype: str) -> Gradients:
    return (call.inputs[0].engine.matrix(call.grad),)


@dataclass(eq=False, kw_only=True)
class Contents(Block):
    """What a storage holds between two writes. `storage` is None unless the values are kept."""

    engine: Any
    layout: Layout  # of all the elements, in their order
    is_active: bool = False  # whether it depends on what is being differentiated
    version: int = 0  # of `storage` when it was kept
    replaces: "Contents | None" = None  # after a write to a part of the storage
    producer: int | None = None  # its step's place on the tape, if that step can be run again
    is_shared: bool = False  # whether a step outside its producer's checkpoint reads it

    @staticmethod
    def of(matrix: Matrix, **fields: Any) -> "Contents":
        size = matrix.storage.nbytes // matrix.dtype.itemsize
        is_whole = matrix.size == size and matrix.layout.is_contiguous
        layout = Layout.dense(matrix.shape if is_whole else (size,), matrix.dtype)
        return Contents(matrix.storage.nbytes, engine=matrix.engine, layout=layout, **fields)

    def keep(self, matrix: Matrix) -> None:
        self.storage, self.version = matrix.storage, matrix.storage.version


@dataclass(eq=False, kw_only=True)
class Step(Node):
    """A node of the tape, whose values are all views of `Contents`."""

    engine: Any
    needs: tuple[bool, ...]  # for each input, whether it is active
    region: Region = ()
    reads: Sequence[Value] = ()  # the operands that its rule computes with


def contents(value: Value) -> Contents:
    return cast(Contents, value.block)


class Tape:
    """Notes op calls, and passes each on to whatever would have received it without the tape."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.region: Region = ()
        self.outer, self._is_recording = diversion.handler, diversion.is_recording
        self.storages_read: set[int] = set()  # their ids
        self._current: dict[int, Contents] = {}  # by storage id

    @staticmethod
    def open() -> list["Tape"]:
        """Return the tapes that see this thread's ops, from the innermost."""
        tapes, handler = [], diversion.handler
        while isinstance(handler, Tape):
            tapes.append(handler)
            handler = handler.outer
        return tapes

    def run(self, work: Callable[[], Result]) -> Result:
        return call_diverted(self, work, is_recording=self._is_recording)

    def watch(self, matrix: Matrix) -> Value:
        """Make the matrix's storage one that gradients lead to."""
        value = self.value(matrix)
        contents(value).is_active = True
        return value

    def value(self, matrix: Matrix) -> Value:
        """Return the view of what the matrix holds now."""
        if matrix.storage.id not in self._current:
            self._current[matrix.storage.id] = Contents.of(matrix)
        return Value(self._current[matrix.storage.id], matrix.layout)

    def is_active(self, matrix: Matrix | None) -> bool:
        held = None if matrix is None else self._current.get(matrix.storage.id)
        return held is not None and held.is_active

    def outside(self, work: Callable[[], Result]) -> Result:
        """Call `work` as if this tape were not there."""
        return call_diverted(self.outer, work, is_recording=self._is_recording)

    def __call__(self, request: Request) -> Matrices:
        self.storages_read.update([m.storage.id for m in request.inputs if m is not None])
        needs = tuple([self.is_active(matrix) for matrix in request.inputs])
        targets = [matrix for matrix in request.out or () if matrix is not None]
        # A checkpoint notes constants too, so that it can compute them again.
        if any(needs) or self.region or any(map(self.is_active, targets)):
            return self._note(self._with_seed(request), needs, targets)
        results = self._forward(request, targets)
        for target in targets:
            self._current.pop(target.storage.id, None)
        return results

    def _with_seed(self, request: Request) -> Request:
        """Settle a random op's seed now, since its rule and a checkpoint need the same draw."""
        name = request.op.seed
        if name is None or request.scalars[name] is not None:
            return request
        seed = SharedSeed() if self._is_recording else request.engine.core.draw_seed()
        return request._replace(scalars={**request.scalars, name: seed})

    def _note(self, request: Request, needs: tuple[bool, ...], targets: list[Matrix]) -> Matrices:
        engine, op, inputs, attributes, scalars, out = request
        values = tuple([None if matrix is None else self.value(matrix) for matrix in inputs])
        where = engine.core.scope, caller()
        step = Step(op, values, (), attributes, scalars, *where, engine=engine, needs=needs)
        step.overwrites, step.region = bool(out), self.region
        read = operands_read(request, needs) if any(needs) else []
        parts = [target for target in targets if target.nbytes < target.storage.nbytes]
        replaced = {id(target): self.value(target) for target in parts}
        # A rule needs the inputs that it reads. To run the step again takes all of them.
        needed = (
            [*inputs, *parts] if self.region else [m for i, m in enumerate(inputs) if i in read]
        )
        for matrix in needed:
            if matrix is not None:
                self._require(matrix)

        results = self._forward(request, targets)

        step.outputs = tuple(
            [None if m is None else self._made(m, step, replaced.get(id(m))) for m in results]
        )
        step.reads = [value for place in read if (value := (values + step.outputs)[place])]
        for place, matrix in enumerate(results, len(inputs)):
            if place in read and matrix is not None and not self.region:
                contents(self.value(matrix)).keep(matrix)
        self.steps.append(step)
        return results

    def _forward(self, request: Request, targets: list[Matrix]) -> Matrices:
        """Pass the call on, after copying any kept values that it will overwrite."""
        for target in targets:
            held = self._current.get(target.storage.id)
            if held is not None and held.storage is target.storage:
                held.keep(self.outside(functools.partial(copy, target.with_layout(held.layout))))
        engine, op, inputs, attributes, scalars, out = request
        return self.outside(lambda: apply(op, inputs, attributes, scalars, out=out, engine=engine))

    def note_transfer(self, source: Matrix, moved: Matrix) -> None:
        """Record a copy through the host, such as one to another engine."""
        if self.is_active(source) and moved.dtype in FLOATS:
            where, attributes = (source.engine.core.scope, caller()), {"dtype": moved.dtype.name}
            inputs, engine = (self.value(source),), moved.engine
            step = Step(TRANSFER, inputs, (), attributes, {}, *where, engine=engine, needs=(True,))
            step.outputs = (self._made(moved, step, None),)
            self.steps.append(step)

    def _made(self, matrix: Matrix, step: Step, replaced: Value | None) -> Value:
        before = replaced and contents(replaced)
        is_active = any(step.needs) or (before is not None and before.is_active)
        made = self._current[matrix.storage.id] = Contents.of(
            matrix,
            is_active=is_active and matrix.dtype in FLOATS,
            replaces=before,
            producer=len(self.steps) if step.region else None,
        )
        return Value(made, matrix.layout)

    def _require(self, matrix: Matrix) -> None:
        """Make sure that the backward pass can have what the matrix holds now.

        It is computed again if it was made inside the same outermost checkpoint, and else kept.
        With `g` checkpointed inside `f`, what enters `f` is kept. What passes between `f` and `g`
        is shared: it is computed again once, and then serves the steps of both.
        """
        held = contents(self.value(matrix))
        made_in = () if held.producer is None else self.steps[held.producer].region
        if made_in and made_in[:1] == self.region[:1]:
            held.is_shared |= made_in != self.region
        elif held.storage is None:
            held.keep(matrix)


def note_upload(source: Matrix, uploaded: Matrix) -> None:
    """Keep the gradient of a matrix that is copied through the host from being lost."""
    for tape in Tape.open():
        tape.note_transfer(source, uploaded)


def refuse_host_use(matrix: Matrix) -> None:
    """Raise if a gradient leads through the matrix, which some library is about to convert."""
    if any(tape.is_active(matrix) for tape in Tape.open()):
        raise GradientError(
            f"grad: converting this {matrix.layout.spec} to an array on the host would lose its "
            "gradient; use ops in the place of NumPy's functions, and ops.stack to join a list, "
            "or call .numpy() to take the values as a constant"
        )
