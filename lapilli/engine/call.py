"""Calling an op: validate, plan, allocate, queue and tell the observers. Written once, here."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lapilli.base.errors import CaptureError, DTypeError, EngineMismatchError
from lapilli.engine.bindings.protocol import Timing
from lapilli.engine.contract import Op
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage

if TYPE_CHECKING:
    from lapilli.engine.engine import Engine

Matrices = tuple[Matrix | None, ...]
NOTHING: Mapping[str, Any] = {}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = _PACKAGE + "models" + os.sep  # written on the public API, so they count as callers


class Origin(NamedTuple):
    """Where an op came from. A fused op also has the calls that it stands for."""

    scope: str
    source: str
    parts: tuple["Call", ...] = ()


@dataclass(eq=False)
class Call:
    """One use of an op, as observers and capture see it."""

    recipe: Recipe
    inputs: Matrices
    outputs: Matrices
    scalars: Mapping[str, Any]
    origin: Origin
    overwrites: bool = False  # the outputs existed before the call
    timings: list[Timing | None] = field(default_factory=list)  # see Runtime.launch

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.recipe.attributes, **self.scalars}


class Observer(Protocol):
    """Watches an engine's ops. Its methods run under the engine's lock and may read matrices."""

    def before(self, call: Call) -> None:
        """The call is valid and about to be queued. Its inputs still hold what it will read."""

    def after(self, call: Call) -> None:
        """The call is queued, and the versions of the storages that it writes have risen."""

    def abandon(self, call: Call) -> None:
        """The call that `before` announced raised, and was not queued."""

    def finish(self) -> None:
        """The engine is about to close."""


class Request(NamedTuple):
    """The arguments of `apply`."""

    engine: "Engine"
    op: Op
    inputs: Matrices
    attributes: Mapping[str, Any]
    scalars: Mapping[str, Any]
    out: Matrices | None


class _Diversion(threading.local):
    handler: Callable[[Request], Matrices] | None = None


diversion = _Diversion()


@contextmanager
def diverted(handler: Callable[[Request], Matrices] | None) -> Iterator[None]:
    """Hand this thread's op calls to `handler`, which plans or captures them; None runs them."""
    outer, diversion.handler = diversion.handler, handler
    try:
        yield
    finally:
        diversion.handler = outer


def caller() -> str:
    """The file and line of the nearest frame outside Lapilli's own layers."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) or file.startswith(_MODELS):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def apply(
    op: Op,
    inputs: Matrices,
    attributes: Mapping[str, Any] = NOTHING,
    scalars: Mapping[str, Any] = NOTHING,
    *,
    out: Matrices | None = None,
    engine: "Engine | None" = None,
    origin: Origin | None = None,
) -> Any:
    """Record an op, and give a tuple of its outputs. Attributes must be hashable and normalised."""
    name = op.contract.name
    for matrix in inputs + out if out else inputs:
        if matrix is None:
            continue
        if not isinstance(matrix, Matrix):
            raise DTypeError(
                f"{name}: expected a Matrix, got {type(matrix).__name__}; "
                "upload arrays with engine.matrix(array)"
            )
        if engine is None:
            engine = matrix._engine
        elif matrix._engine is not engine:
            raise EngineMismatchError(
                f"{name}: its matrices belong to different engines ({engine!r} and "
                f"{matrix._engine!r}); move one with engine.matrix(other.numpy())"
            )
    if engine is None:
        raise DTypeError(f"{name}: expected at least one Matrix among its inputs")
    if diversion.handler is not None:
        return diversion.handler(Request(engine, op, inputs, attributes, scalars, out))
    with engine._runtime.lock:
        engine._runtime.check_usable(name)
        views = layouts(out) if out else None
        recipe = engine._planner.recipe(op, layouts(inputs), attributes, views)
        return run(engine, recipe, inputs, scalars, out=out, origin=origin)


def layouts(matrices: Sequence[Matrix | None]) -> tuple[Layout | None, ...]:
    return tuple([None if matrix is None else matrix._layout for matrix in matrices])


def run(
    engine: "Engine",
    recipe: Recipe,
    inputs: Matrices,
    scalars: Mapping[str, Any],
    *,
    out: Matrices | None = None,
    workspace: Storage | None = None,
    origin: Origin | None = None,
) -> Matrices:
    """Queue a recipe on matrices of its layouts. The caller holds the engine's lock.

    Where `out` has a None and the recipe has an output, that one is allocated.
    """
    runtime, op = engine._runtime, recipe.op
    name = op.contract.name
    storages = [None if matrix is None else matrix._storage for matrix in inputs]
    outputs: list[Matrix | None] = []
    for index, layout in enumerate(recipe.outputs):
        matrix = out[index] if out else None
        if matrix is None and layout is not None:
            matrix = Matrix(engine, runtime.allocate(recipe.output_bytes[index], name), layout)
        outputs.append(matrix)
        storages.append(None if matrix is None else matrix._storage)
    for storage in storages:
        if storage is not None and storage.region is None and storage.nbytes:
            raise CaptureError(
                f"{name}: one of its matrices was made inside a captured function and has no "
                "values; return it from that function"
            )
    if op.seed is not None and scalars[op.seed] is None:
        scalars = {**scalars, op.seed: engine._draw_seed()}

    results = tuple(outputs)
    written = [matrix._storage for matrix in out if matrix is not None] if out else []
    if workspace is not None:
        written.append(workspace)
    observers = engine._observers()
    if not observers:
        runtime.launch(recipe, storages, scalars, workspace=workspace, written=written)
    else:
        origin = origin or Origin(engine._scope(), caller())
        call = Call(recipe, inputs, results, scalars, origin, overwrites=bool(out))
        told: list[Observer] = []
        try:
            for observer in observers:
                observer.before(call)
                told.append(observer)
            runtime.launch(
                recipe,
                storages,
                scalars,
                workspace=workspace,
                written=written,
                timings=call.timings,
            )
        except BaseException:
            for observer in told:
                observer.abandon(call)
            raise
        for observer in observers:
            observer.after(call)
    runtime.queue.relieve()
    return results


def refuse_read(what: str) -> CaptureError:
    return CaptureError(
        f"{caller()}: {what} reads a value inside a captured function, where ops are recorded "
        "and not run; return the matrix and read it outside"
    )
