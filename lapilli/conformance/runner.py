"""Running each lowering of a case, with guard values around its inputs and outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lapilli.engine.bindings.device import Device
from lapilli.engine.call import Matrices, Request, diverted, layouts, run
from lapilli.engine.contract import Expected, excess
from lapilli.engine.dtypes import Array
from lapilli.engine.engine import Engine
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input, guarded, poisoned


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    outputs: list[Array | None]
    expected: tuple[Expected | None, ...]
    fault: str | None  # how the contract was broken, if it was


def request_of(engine: Engine, case: Case) -> Request:
    """Upload a case's inputs, and give the call that its op makes, without running it."""

    def upload(wanted: Input, array: Array) -> Matrix:
        layout, memory = wanted.layout, poisoned(wanted.layout)
        layout.over(memory[layout.span[0] :])[...] = array
        return engine.matrix(memory)._view(layout)

    def note(request: Request) -> Matrices:
        requests.append(request)
        specs = [view and view.spec for view in layouts(request.inputs)]
        return (None,) * len(request.op.contract.outputs(specs, request.attributes))

    requests: list[Request] = []
    arguments, keywords = case.fill(upload)
    with diverted(note):
        case.call(*arguments, **keywords)
    (request,) = requests
    return request


def recipes(request: Request, device: Device) -> Iterator[Recipe]:
    """Every lowering of a call for `device`, the default first, writing between guards."""
    inputs = layouts(request.inputs)
    specs = request.op.contract.outputs([view and view.spec for view in inputs], request.attributes)
    outputs = [guarded(spec) if spec else None for spec in specs]

    def build(choices: Mapping[str, str]) -> Recipe:
        op, attributes = request.op, request.attributes
        return lower(op, device, inputs, attributes, outputs=outputs, choices=choices)

    return alternatives(build)


def expectation(request: Request) -> tuple[Expected | None, ...]:
    arrays = [None if matrix is None else matrix.numpy() for matrix in request.inputs]
    return request.op.contract.expect(arrays, {**request.attributes, **request.scalars})


def attempt(request: Request, recipe: Recipe, expected: tuple[Expected | None, ...]) -> Outcome:
    engine = request.engine
    memories = [None if view is None else engine.matrix(poisoned(view)) for view in recipe.outputs]
    out = tuple(
        None if memory is None or view is None else memory._view(view)
        for memory, view in zip(memories, recipe.outputs, strict=True)
    )
    with engine._runtime.lock:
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
    return Outcome(recipe, outputs, expected, "; ".join(faults) or None)


def _fault(memory: Array, view: Layout, expected: Expected) -> str | None:
    start, end = view.offset, view.offset + view.size
    if not (np.concatenate([memory[:start], memory[end:]]).view(np.uint8) == 0xFF).all():
        return "a guard value beside it was overwritten"
    if np.shape(expected.value) != view.shape:
        return f"the reference has shape {np.shape(expected.value)}, not {view.shape}"
    actual = memory[start:end].reshape(view.shape)
    ratios = excess(actual, expected)
    if ratios.max(initial=0) <= 1:
        return None
    worst = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    return (
        f"{np.count_nonzero(ratios > 1)} of {ratios.size} elements break the bound; at {worst} "
        f"expected {expected.value[worst]}, got {actual[worst]} ({ratios[worst]:.3g} bounds off)"
    )
