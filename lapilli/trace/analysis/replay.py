"""`replay`: a trace's ops on another engine, each fed by the replay's own earlier results."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from lapilli.base.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    FormatError,
    LimitError,
    UnsupportedError,
)
from lapilli.engine.call import run
from lapilli.engine.core import Origin
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage
from lapilli.trace.analysis import judge, text
from lapilli.trace.analysis.axes import UnjudgedError, specs_of
from lapilli.trace.analysis.exact import ExactRecipes
from lapilli.trace.format.container import Ending
from lapilli.trace.format.records import Lineage, Log, Lowering, Operand, Return, SemanticDispatch
from lapilli.trace.record.recorder import recorded


class _Replaying(threading.local):
    active = False


replaying = _Replaying()


@contextmanager
def unwatched() -> Iterator[None]:
    """Keep LAPILLI_CHECK from raising at the very fault that a replay is to record.

    An engine that is opened inside the block is also left out of LAPILLI_TRACE.
    """
    outer, replaying.active = replaying.active, True
    try:
        yield
    finally:
        replaying.active = outer


def lacks_inputs(ops: Sequence[SemanticDispatch]) -> SemanticDispatch | None:
    """The first op with an input that is neither recorded nor computed by an earlier one."""
    lineage = Lineage()
    for op in ops:
        for operand in filter(None, op.inputs):
            if not operand.has_value and not lineage.knows(operand.storage, operand.version):
                return op
        lineage.note(op)
    return None


def needs_replay(log: Log) -> bool:
    """Whether there are no outputs to judge, and a replay could make them."""
    lacking = not all(judge.has_values(op.outputs) for op in log.ops)
    known = all(op.lowering.op for op in log.ops)
    return lacking and known and log.values != "all" and not lacks_inputs(log.ops)


def replay(
    source: Log,
    engine: Engine,
    *,
    same_kernels: bool = False,
    exact: bool = False,
    recorded_inputs: bool = False,
    after_op: Callable[[], None] = lambda: None,
) -> Log:
    """Run the ops, and then those that were in flight. All are checked and planned first.

    With `recorded_inputs`, an op gets the values that the trace has for it, where it has them, and
    not the replay's own earlier results.
    """
    ops = source.ops + source.in_flight
    if op := lacks_inputs(ops):
        raise ArgumentError(
            f"replay: the trace has no values for the inputs of {text.printable(op.title)}; "
            'record it with values="inputs" or "all"'
        )
    runtime = engine.core.runtime
    with runtime.lock, unwatched(), recorded(engine, "all") as log:
        engine.synchronize()  # a bad index from earlier work is the caller's to hear of
        plan: Callable[[SemanticDispatch], Recipe]
        plan = ExactRecipes(runtime).of if exact else _Recipes(engine, same_kernels).of
        recipes = [plan(op) for op in ops]
        memory = _Memory(engine, ops, recorded_inputs)
        for position, (op, recipe) in enumerate(zip(ops, recipes, strict=True)):
            inputs = tuple(
                None if operand is None else memory.input(operand) for operand in op.inputs
            )
            out = tuple(
                None if operand is None else memory.output(operand) for operand in op.outputs
            )
            origin = Origin(op.scope, op.source)
            outputs = run(engine, recipe, inputs, op.scalars, out=_given(out), origin=origin)
            memory.keep(op, outputs, position)
            _drop_bad_indices(engine, log)
            after_op()
    _carry_over(ops, source.returns, log)
    log.replayed, log.name = True, source.name
    if source.ending == Ending.STOPPED:
        log.ending = source.ending
    return log


def _carry_over(ops: Sequence[SemanticDispatch], returns: Sequence[Return], log: Log) -> None:
    """Give a replay's log the parts and the returns of the recorded ops, in its own storages."""
    outputs = {
        (before.storage, before.version): after
        for old, new in zip(ops, log.ops, strict=True)
        for before, after in zip(old.outputs, new.outputs, strict=True)
        if before and after
    }
    # Any other storage gets an unused id, since its old one may come from another process.
    unused: dict[int, int] = defaultdict(lambda: Storage(0).id)

    def renamed(operand: Operand) -> Operand:
        if output := outputs.get((operand.storage, operand.version)):
            return replace(operand, storage=output.storage, version=output.version)
        return replace(operand, storage=unused[operand.storage])

    for new, old in zip(list(log.ops), ops, strict=True):
        parts = tuple(
            replace(
                part,
                machine=new.machine,
                inputs=tuple(each and renamed(each) for each in part.inputs),
                outputs=tuple(each and renamed(each) for each in part.outputs),
            )
            for part in old.parts
        )
        log.ops[new.index] = replace(new, parts=parts)
    log.returns = [replace(each, results=tuple(map(renamed, each.results))) for each in returns]


def _given(out: tuple[Matrix | None, ...]) -> tuple[Matrix | None, ...] | None:
    return out if any(matrix is not None for matrix in out) else None


def _drop_bad_indices(engine: Engine, log: Log) -> None:
    """A kernel's report belongs to the replay, not to the engine's next read."""
    try:
        engine.synchronize()
    except IndexError as error:
        log.notes.append(f"At op {len(log.ops) - 1}, {error}.")


class _Recipes:
    """Plans ops anew from their contracts."""

    def __init__(self, engine: Engine, same_kernels: bool) -> None:
        self._planner = engine.core.planner
        self._same_kernels = same_kernels
        self._recipes: dict[Lowering, Recipe] = {}

    def of(self, op: SemanticDispatch) -> Recipe:
        title = text.printable(op.title)
        try:
            if op.lowering not in self._recipes:
                self._recipes[op.lowering] = self._plan(op)
            recipe = self._recipes[op.lowering]
            for dispatch in recipe.dispatches:
                dispatch.push_bytes(op.scalars)
            if recipe.op.seed is not None and recipe.op.seed not in op.scalars:
                raise ValueError("it has no seed")
        except UnjudgedError as why:
            raise UnsupportedError(
                f"replay: {title}: {text.printable(why)}; import the module that defines it, or "
                "run the trace's own SPIR-V with an exact replay"
            ) from None
        except (LimitError, CompileError, DeviceError):
            raise
        except Exception as error:  # a contract trusts its op's function to vet the attributes
            message = f"replay: {title} is not a valid call: {text.printable(error)}"
            raise FormatError(message) from error
        return recipe

    def _plan(self, op: SemanticDispatch) -> Recipe:
        contract, lowering = judge.contract_of(op), op.lowering
        known, attributes = lowering.op, lowering.attributes
        assert known is not None
        if list(contract.outputs(specs_of(op.inputs), attributes)) != specs_of(op.outputs):
            raise ValueError("its outputs' shapes or types are not its contract's")
        if not self._same_kernels:
            return self._planner.recipe(known, lowering.inputs, attributes, lowering.outputs)
        choices = {**lowering.choices, **{name: str(v) for name, v in op.arithmetic.items()}}
        return lower(
            known,
            self._planner.target,
            lowering.inputs,
            attributes,
            outputs=lowering.outputs,
            choices=choices,
        )


class _Memory:
    """A storage of the replay's for each of the trace's. Each is dropped after its last use."""

    def __init__(
        self, engine: Engine, ops: Sequence[SemanticDispatch], recorded_inputs: bool
    ) -> None:
        self._engine, self._recorded_inputs = engine, recorded_inputs
        self._runtime = engine.core.runtime
        self._lineage = Lineage()
        self._computed: dict[int, Storage] = {}
        self._uploaded: dict[int, dict[Hashable, Matrix]] = {}
        self._last_use = {
            operand.storage: position
            for position, op in enumerate(ops)
            for operand in filter(None, op.inputs + op.outputs)
        }

    def input(self, operand: Operand) -> Matrix:
        is_given = self._recorded_inputs and operand.has_value
        if self._lineage.knows(operand.storage, operand.version) and not is_given:
            return self._view(self._computed[operand.storage], operand)
        uploads, key = (
            self._uploaded.setdefault(operand.storage, {}),
            (operand.version, operand.layout),
        )
        if key not in uploads:
            uploads[key] = self._upload(operand)
        return uploads[key]

    def output(self, operand: Operand) -> Matrix | None:
        """Where a partial write goes. One that fills its storage gets a new one from `run`."""
        if operand.fills_storage:
            return None
        if self._lineage.knows(operand.storage, operand.version - 1):
            return self._view(self._computed[operand.storage], operand)
        return self._view(self._allocate(np.zeros(self._extent(operand), np.uint8)), operand)

    def keep(self, op: SemanticDispatch, outputs: Sequence[Matrix | None], position: int) -> None:
        self._lineage.note(op)
        for operand, matrix in zip(op.outputs, outputs, strict=True):
            if (
                operand
                and matrix is not None
                and self._lineage.knows(operand.storage, operand.version)
            ):
                self._computed[operand.storage] = matrix.storage
            if operand:
                self._uploaded.pop(operand.storage, None)
        for operand in filter(None, op.inputs + op.outputs):
            if self._last_use[operand.storage] == position:
                self._computed.pop(operand.storage, None)
                self._uploaded.pop(operand.storage, None)

    def _upload(self, operand: Operand) -> Matrix:
        """With the strides and offset that it had, since a fault may depend on them."""
        memory, layout = np.zeros(self._extent(operand), np.uint8), operand.layout
        layout.over(memory[layout.byte_span[0] :])[...] = operand.numpy()
        return self._view(self._allocate(memory), operand)

    def _extent(self, operand: Operand) -> int:
        nbytes = operand.layout.byte_span[1]
        self._runtime.target.check_buffer(nbytes, "replay", f"the storage of {operand}")
        return nbytes

    def _allocate(self, memory: Array) -> Storage:
        return self._runtime.upload(memory, "replay")

    def _view(self, storage: Storage, operand: Operand) -> Matrix:
        if operand.layout.byte_span[1] > storage.nbytes:
            raise FormatError(f"replay: {operand} reaches past the storage that it is a view of")
        return Matrix(self._engine, storage, operand.layout)
