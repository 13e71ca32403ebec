"""Running each lowering of a case, with guard values around its inputs and outputs."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lapilli.base.errors import LapilliError
from lapilli.engine.call import Request, layouts, requests_of, run, tracer
from lapilli.engine.contract import Expectations, Expected, excess
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.lower import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.samples import sample_inputs
from lapilli.engine.lowering.target import Target
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, guarded, poisoned
from lapilli.trace.analysis.axes import Piece, specs_of
from lapilli.trace.analysis.precision import imprecision

_NO_ENGINE = object()


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    outputs: list[Array | None]
    expected: tuple[Expected | None, ...]
    fault: str | None  # how the contract was broken, if it was
    is_within_bound: bool  # then any fault is only that the error is larger than is typical


def request_of(engine: Engine | None, case: Case) -> Request:
    """The call that a case's op makes, on its uploaded inputs or, with no engine, on tracers."""
    if engine is None:
        arguments, keywords = case.substitute(lambda wanted: tracer(_NO_ENGINE, wanted.layout))
    else:
        arguments, keywords = case.fill(
            lambda wanted, array: _between_guards(engine, wanted.layout, array)
        )
    (request,) = requests_of(lambda: case.call(*arguments, **keywords))
    return request


def sample_request(engine: Engine, recipe: Recipe) -> Request:
    """The call that a recipe was lowered for, on seeded inputs."""
    arrays = sample_inputs(recipe.op, specs_of(recipe.inputs), recipe.attributes)
    inputs = tuple(
        None if view is None or array is None else _between_guards(engine, view, array)
        for view, array in zip(recipe.inputs, arrays, strict=True)
    )
    scalars = dict.fromkeys(recipe.op.contract.scalars, 1)
    return Request(engine, recipe.op, inputs, recipe.attributes, scalars, None)


def _between_guards(engine: Engine, layout: Layout, array: Array) -> Matrix:
    memory = poisoned(layout)
    layout.over(memory[layout.span[0] :])[...] = array
    return engine.matrix(memory).with_layout(layout)


def recipes(
    request: Request, target: Target, asked: Mapping[str, str] | None = None
) -> Iterator[Recipe]:
    """Every lowering of a call, the default first, writing between guards."""
    inputs = layouts(request.inputs)
    specs = request.op.contract.outputs([view and view.spec for view in inputs], request.attributes)
    outputs = [guarded(spec) if spec else None for spec in specs]

    def build(choices: Mapping[str, str]) -> Recipe:
        op, attributes, choices = request.op, request.attributes, {**(asked or {}), **choices}
        return lower(op, target, inputs, attributes, outputs=outputs, choices=choices)

    return alternatives(build)


def expectation(request: Request) -> Expectations:
    arrays = [None if matrix is None else matrix.numpy() for matrix in request.inputs]
    return Expectations(request.op.contract, arrays, {**request.attributes, **request.scalars})


def attempt(request: Request, recipe: Recipe, expectations: Expectations) -> Outcome:
    engine, expected = request.engine, expectations.under(recipe.arithmetic)
    memories = [None if view is None else engine.matrix(poisoned(view)) for view in recipe.outputs]
    out = tuple(
        None if memory is None or view is None else memory.with_layout(view)
        for memory, view in zip(memories, recipe.outputs, strict=True)
    )
    with engine.core.lock:
        run(engine, recipe, request.inputs, request.scalars, out=out)
    outputs = [None if matrix is None else matrix.numpy() for matrix in out]
    faults = [
        f"output {index}: {fault}"
        for index, (memory, view, wanted) in enumerate(
            zip(memories, recipe.outputs, expected, strict=True)
        )
        if memory is not None and view is not None and wanted is not None
        if (fault := _fault(memory.numpy(), view, wanted))
    ]
    is_within_bound = not faults
    attributes = {**request.attributes, **request.scalars}
    piece = Piece(request.op.contract, attributes, recipe.arithmetic, expectations.arrays, outputs)
    if (found := imprecision(piece, expected)) and (found.resembles or not faults):
        faults.append(str(found))
    return Outcome(recipe, outputs, expected, "; ".join(faults) or None, is_within_bound)


def save_reduced(request: Request, recipe: Recipe, path: Path) -> str | None:
    """Write the smallest trace that shows a lowering's fault, and give its path."""
    engine = request.engine
    try:
        expected = expectation(request)
        with engine.record() as trace:
            attempt(request, recipe, expected)
        path.parent.mkdir(parents=True, exist_ok=True)
        trace.reduce(0, engine).save(path)
    except (LapilliError, OSError) as error:  # the failure itself must still be reported
        warnings.warn(f"{path} was not written: {error}", stacklevel=1)
        return None
    return str(path)


def _fault(memory: Array, view: Layout, expected: Expected) -> str | None:
    actual, restored = view.over(memory[view.span[0] :]), poisoned(view)
    view.over(restored[view.span[0] :])[...] = actual
    if not np.array_equal(memory.view(np.uint8), restored.view(np.uint8)):
        return "a guard value beside it was overwritten"
    if np.shape(expected.value) != view.shape:
        return f"the reference has shape {np.shape(expected.value)}, not {view.shape}"
    ratios = excess(actual, expected)
    if ratios.max(initial=0) <= 1:
        return None
    worst = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    return (
        f"{np.count_nonzero(ratios > 1)} of {ratios.size} elements break the bound; at {worst} "
        f"expected {expected.value[worst]}, got {actual[worst]} ({ratios[worst]:.3g} bounds off)"
    )
