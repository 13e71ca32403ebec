"""Calling an op on matrices. The core runs it, unless a plan, capture or a gradient diverts it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from lapilli.base.errors import CaptureError, DTypeError, EngineMismatchError
from lapilli.engine.contract import Op
from lapilli.engine.core import Core, Origin, caller
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.memory import Storage

Matrices = tuple[Matrix | None, ...]
NOTHING: Mapping[str, Any] = {}
Result = TypeVar("Result")


class Request(NamedTuple):
    """The arguments of `apply`."""

    engine: Any  # an `Engine`, which lies above this module
    op: Op
    inputs: Matrices
    attributes: Mapping[str, Any]
    scalars: Mapping[str, Any]
    out: Matrices | None


class _Diversion(threading.local):
    handler: Callable[[Request], Matrices] | None = None
    is_recording = False  # whether ops are only recorded, so that their results have no values


diversion = _Diversion()


def call_diverted(
    handler: Callable[[Request], Matrices] | None,
    work: Callable[[], Result],
    *,
    is_recording: bool = True,
) -> Result:
    """Call `work`, and hand its op calls to `handler`, which plans or captures them.

    With None they run. A handler that runs them itself says so with `is_recording`.

    This is no context manager, because a signal's exception can come between one and its block,
    and would then leave the thread's later ops diverted.
    """
    outer, was_recording = diversion.handler, diversion.is_recording
    try:
        diversion.handler, diversion.is_recording = handler, is_recording and handler is not None
        return work()
    finally:
        diversion.handler, diversion.is_recording = outer, was_recording


def tracer(engine: Any, layout: Layout) -> Matrix:
    """Return a matrix that has a layout, but no values."""
    return Matrix(engine, Storage(layout.byte_span[1]), layout)


def requests_of(work: Callable[[], object]) -> list[Request]:
    """Return the op calls that `work` makes. None of them runs, and their outputs are tracers."""
    requests: list[Request] = []

    def note(request: Request) -> Matrices:
        requests.append(request)
        specs = [view and view.spec for view in layouts(request.inputs)]
        return tuple(
            None if spec is None else tracer(request.engine, Layout.dense(spec.shape, spec.dtype))
            for spec in request.op.contract.outputs(specs, request.attributes)
        )

    call_diverted(note, work)
    return requests


def apply(
    op: Op,
    inputs: Matrices,
    attributes: Mapping[str, Any] = NOTHING,
    scalars: Mapping[str, Any] = NOTHING,
    *,
    out: Matrices | None = None,
    engine: Any = None,
    origin: Origin | None = None,
) -> tuple[Matrix, ...]:
    """Record an op, and return its outputs. Attributes must be hashable and normalised.

    An output whose place in `out` holds None is allocated, as all are without `out`. One that the
    attributes mask out is None, which the type leaves unsaid for the sake of all other ops.
    """
    name = op.contract.name
    for matrix in inputs + out if out else inputs:
        if matrix is None:
            continue
        if not isinstance(matrix, Matrix):
            raise DTypeError(
                f"{name}: expected a Matrix, got {type(matrix).__name__}; " + upload_advice(matrix)
            )
        if engine is None:
            engine = matrix.engine
        elif matrix.engine is not engine:
            raise EngineMismatchError(
                f"{name}: its matrices belong to different engines ({engine!r} and "
                f"{matrix.engine!r}); move one with x.to(engine)"
            )
    if engine is None:
        raise DTypeError(f"{name}: expected at least one Matrix among its inputs")
    if diversion.handler is not None:
        return diversion.handler(Request(engine, op, inputs, attributes, scalars, out))  # type: ignore[return-value]
    core: Core = engine.core
    with core.lock:
        core.runtime.check_usable(name)
        views = layouts(out) if out else None
        recipe = core.planner.recipe(op, layouts(inputs), attributes, views)
        return run(engine, recipe, inputs, scalars, out=out, origin=origin)  # type: ignore[return-value]


def upload_advice(value: object) -> str:
    if hasattr(value, "dequantize") and hasattr(value, "format"):
        return "only linear's weight and embedding's table may be quantised, so use .dequantize()"
    return "upload arrays with lp.matrix(array) or engine.matrix(array)"


def layouts(matrices: Sequence[Matrix | None]) -> tuple[Layout | None, ...]:
    return tuple([None if matrix is None else matrix.layout for matrix in matrices])


def storages(matrices: Sequence[Matrix | None]) -> list[Storage | None]:
    return [None if matrix is None else matrix.storage for matrix in matrices]


def run(
    engine: Any,
    recipe: Recipe,
    inputs: Matrices,
    scalars: Mapping[str, Any],
    *,
    out: Matrices | None = None,
    workspace: Storage | None = None,
    origin: Origin | None = None,
) -> Matrices:
    """`Core.run` on matrices of the recipe's layouts. The caller holds the engine's lock."""
    if recipe.op.updates:
        first, *others = out or [None] * len(recipe.outputs)
        out = (_to_update(engine, recipe, inputs[0], first), *others)
    made = engine.core.run(
        recipe, storages(inputs), scalars, out and storages(out), workspace, origin
    )
    results = [
        None if storage is None or layout is None else Matrix(engine, storage, layout)
        for storage, layout in zip(made, recipe.outputs, strict=True)
    ]
    if out:
        return tuple([new if old is None else old for old, new in zip(out, results, strict=True)])
    return tuple(results)


def _to_update(engine: Any, recipe: Recipe, old: Matrix | None, out: Matrix | None) -> Matrix:
    """A replay or a check gives such an op an output of its own, which must start as its input."""
    view = recipe.outputs[0]
    assert old is not None
    assert view is not None
    if out is None:
        storage = engine.core.runtime.allocate(view.byte_span[1], recipe.op.contract.name)
        out = Matrix(engine, storage, view)
    if (out.storage, view) != (old.storage, old.layout):
        with engine.core.unobserved():
            out.assign(old)
    return out


def refuse_read(what: str) -> CaptureError:
    return CaptureError(
        f"{caller()}: {what} reads a value inside a captured function, where ops are recorded "
        "and not run; return the matrix and read it outside"
    )
