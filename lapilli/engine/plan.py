"""`Plan`: one op, lowered ahead of time, that runs in the caller's memory."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli.base.errors import ArgumentError, DTypeError, EngineMismatchError, ShapeError
from lapilli.base.lru import Lru
from lapilli.engine.bindings.device import FEATURES
from lapilli.engine.call import (
    Matrices,
    Request,
    apply,
    diversion,
    layouts,
    requests_of,
    run,
    tracer,
)
from lapilli.engine.contract import arithmetic_text
from lapilli.engine.core import Core
from lapilli.engine.dtypes import FLOAT32, FLOATS, INT32, DType
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.lower import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import Target
from lapilli.engine.matrix import Matrix

PREFERENCES = ("fastest", "portable", "least-memory")
_SLACK = 16  # a workspace may start at any byte, and temporaries start at multiples of 16


@dataclass(frozen=True)
class Precision:
    accumulator: DType
    error_bound: str
    deterministic: bool  # the same inputs give the same bits
    arithmetic: str = "plain"  # or how the lowering departs from float32 sums, as in "winograd=4"


class Plan:
    """Made by `Engine.plan`. `outputs` has a `Spec` for each result, or None if it is masked."""

    def __init__(self, request: Request, given: Sequence[Matrix], prefer: str) -> None:
        self._request = request
        self._engine, self._name = request.engine, request.op.contract.name
        self._specs = [matrix.layout.spec for matrix in given]
        self._places = [None if x is None else _place(self._name, x, given) for x in request.inputs]
        self._core: Core = self._engine.core
        planner, runtime = self._core.planner, self._core.runtime
        target = planner.target
        if prefer == "portable":
            target = runtime.target_for(runtime.device.without(set(FEATURES) - {"buffer_offsets"}))
        lowered = functools.partial(lower, request.op, attributes=request.attributes)

        def preferred(own: Target) -> Recipe:
            build = functools.partial(lowered, own, layouts(request.inputs), workspace=0)
            if prefer == "least-memory":
                candidates = alternatives(lambda choices: build(choices=choices))
                return min(candidates, key=lambda candidate: candidate.scratch_bytes)
            tunes = prefer == "fastest" and own is target
            return build(choices=planner.tuned(build()) if tunes else {})

        recipe, sound = planner.sound(preferred, target)
        self._lower = functools.partial(lowered, sound)
        self._choices = recipe.choices
        self._recipes: Lru[tuple[Any, ...], Recipe] = Lru(64)

        self.outputs = tuple(view and view.spec for view in recipe.outputs)
        self.workspace_size: int = recipe.scratch_bytes and recipe.scratch_bytes + _SLACK
        self.sku = _sku(recipe)
        floating = any(view and view.dtype in FLOATS for view in recipe.inputs + recipe.outputs)
        seed = request.op.seed
        self.precision = Precision(
            FLOAT32 if floating else INT32,
            f"{request.op.contract.bound}; plus the rounding to the output's type",
            deterministic=seed is None or request.scalars[seed] is not None,
            arithmetic=arithmetic_text(recipe.arithmetic),
        )

    def __repr__(self) -> str:
        return f"Plan({self.sku})"

    def run(
        self,
        *matrices: Matrix | Sequence[Matrix] | None,
        out: Matrix | Sequence[Matrix | None] | None = None,
        workspace: Matrix | None = None,
    ) -> Any:
        """Run on a contiguous matrix for each planned `Spec`, and give what the op would.

        Only the outputs and the workspace that are not given are allocated.
        """
        given = [
            matrix
            for item in matrices
            for matrix in (item if isinstance(item, list | tuple) else [item])
            if matrix is not None
        ]
        if len(given) != len(self._specs):
            planned = ", ".join(map(str, self._specs))
            raise ArgumentError(f"{self._name}: the plan takes {planned}; got {len(given)} inputs")
        checked = [
            self._check(matrix, spec, f"input {index}")
            for index, (matrix, spec) in enumerate(zip(given, self._specs, strict=True))
        ]
        inputs = tuple(
            None if place is None or planned is None else _shaped(checked[place], planned.shape)
            for place, planned in zip(self._places, self._request.inputs, strict=True)
        )
        outputs = self._check_outputs(out)
        workspace = self._check_workspace(workspace)
        self._check_overlaps(checked, outputs, workspace)
        if diversion.handler is not None:
            results = self._capture(inputs, outputs)
        else:
            results = self._launch(inputs, outputs, workspace)
        return results[0] if len(results) == 1 else results

    def _launch(self, inputs: Matrices, outputs: Matrices, workspace: Matrix | None) -> Matrices:
        views = tuple(
            _dense(spec) if matrix is None else matrix.layout
            for matrix, spec in zip(outputs, self.outputs, strict=True)
        )
        start = 0 if workspace is None else workspace.layout.byte_span[0]
        key = (layouts(inputs), views, start)
        with self._core.lock:
            self._core.runtime.check_usable(self._name)
            recipe = self._recipes.get(key) or self._recipes.put(
                key, self._lower(key[0], outputs=views, choices=self._choices, workspace=start)
            )
            assert workspace is None or recipe.scratch_bytes <= workspace.layout.byte_span[1]
            return run(
                self._engine,
                recipe,
                inputs,
                self._request.scalars,
                out=outputs if any(matrix is not None for matrix in outputs) else None,
                workspace=None if workspace is None else workspace.storage,
            )

    def _capture(self, inputs: Matrices, outputs: Matrices) -> Matrices:
        """A captured program plans its own memory, so the op is recorded like any other."""
        request = self._request
        results = list(apply(request.op, inputs, request.attributes, request.scalars))
        for index, target in enumerate(outputs):
            if target is not None:
                target.assign(results[index])
                results[index] = target
        return tuple(results)

    def _check(self, matrix: object, spec: Spec | None, what: str) -> Matrix:
        if not isinstance(matrix, Matrix):
            raise DTypeError(f"{self._name}: {what} must be a Matrix, not {type(matrix).__name__}")
        if matrix.engine is not self._engine:
            raise EngineMismatchError(
                f"{self._name}: {what} belongs to another engine than the plan"
            )
        if spec is not None and (matrix.shape, matrix.dtype) != (spec.shape, spec.dtype):
            error = ShapeError if matrix.shape != spec.shape else DTypeError
            raise error(f"{self._name}: {what} is {matrix.layout.spec}, but the plan has {spec}")
        if not matrix.layout.is_contiguous:
            raise ShapeError(
                f"{self._name}: {what} is a strided view, and a plan runs on contiguous matrices; "
                "copy it with astype, or call the op itself"
            )
        return matrix

    def _check_outputs(self, out: Matrix | Sequence[Matrix | None] | None) -> Matrices:
        if out is None:
            return (None,) * len(self.outputs)
        given = list(out) if isinstance(out, list | tuple) else [out]
        if len(given) != len(self.outputs):
            raise ArgumentError(
                f"{self._name}: out has {len(given)} entries, but the op has {len(self.outputs)}"
            )
        outputs: list[Matrix | None] = []
        for index, (matrix, spec) in enumerate(zip(given, self.outputs, strict=True)):
            if matrix is not None and spec is None:
                raise ArgumentError(f"{self._name}: output {index} is masked out; pass None for it")
            outputs.append(None if matrix is None else self._check(matrix, spec, f"output {index}"))
        return tuple(outputs)

    def _check_workspace(self, workspace: Matrix | None) -> Matrix | None:
        if workspace is None:
            return None
        nbytes = self._check(workspace, None, "the workspace").layout.spec.nbytes
        if nbytes < self.workspace_size:
            raise ShapeError(
                f"{self._name}: the workspace has {nbytes} bytes, "
                f"but the plan needs {self.workspace_size}"
            )
        return workspace if self.workspace_size else None

    def _check_overlaps(
        self, inputs: Sequence[Matrix], outputs: Matrices, workspace: Matrix | None
    ) -> None:
        others = {f"input {index}": matrix for index, matrix in enumerate(inputs)}
        names = [*(f"output {index}" for index in range(len(outputs))), "the workspace"]
        for name, matrix in zip(names, (*outputs, workspace), strict=True):
            if matrix is None:
                continue
            for other_name, other in others.items():
                (low, high), (start, end) = matrix.layout.span, other.layout.span
                shared = matrix.storage is other.storage and max(low, start) < min(high, end)
                same = (low, matrix.shape) == (start, other.shape) and matrix is not workspace
                if shared and not (same and self._request.op.in_place):
                    raise ArgumentError(
                        f"{self._name}: {name} overlaps {other_name}, which its kernel cannot take"
                    )
            others[name] = matrix


def _place(name: str, operand: Matrix, given: Sequence[Matrix]) -> int:
    """Return which of the given tracers an op's operand is. Its function may have reshaped it."""
    for place, matrix in enumerate(given):
        if operand.storage is matrix.storage:
            if operand.size != matrix.size or not operand.layout.is_contiguous:
                raise ArgumentError(
                    f"plan: {name} gets a part of input {place}, or its elements in another "
                    "order, which a plan cannot run; use lapilli.capture"
                )
            return place
    raise DTypeError(f"plan: {name} needs a Spec in the place of each Matrix")


def _shaped(matrix: Matrix, shape: Shape) -> Matrix:
    return matrix if matrix.shape == shape else matrix.reshape(shape)


def _dense(spec: Spec | None) -> Layout | None:
    return None if spec is None else Layout.dense(spec.shape, spec.dtype)


def _sku(recipe: Recipe) -> str:
    contract = recipe.op.contract
    kernels = "+".join(dict.fromkeys(d.variant.kernel.name for d in recipe.dispatches))
    variants = [(d.variant.kernel.name, d.variant.defines, d.constants) for d in recipe.dispatches]
    digest = hashlib.sha256(repr(variants).encode()).hexdigest()[:8]
    return f"{contract.name}.v{contract.version}:{kernels or 'none'}[{recipe.lowering}]#{digest}"


def make_plan(
    engine: Any,
    op: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    prefer: str,
) -> Plan:
    """Call the op's own function on tracers, so that it validates just as it always does."""
    if prefer not in PREFERENCES:
        raise ArgumentError(f"plan: prefer is {prefer!r}; expected one of {', '.join(PREFERENCES)}")
    if not callable(op):
        raise DTypeError(f"plan: expected an op such as ops.linear, got {op!r}")
    given: list[Matrix] = []

    def with_tracers(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(with_tracers, value))
        if isinstance(value, Matrix | np.ndarray):
            raise DTypeError(f"plan: expected a Spec in the place of {type(value).__name__}")
        if not isinstance(value, Spec):
            return value
        given.append(tracer(engine, Layout.dense(value.shape, value.dtype)))
        return given[-1]

    results: list[Any] = []

    def call() -> None:
        tracers = list(map(with_tracers, arguments))
        result = op(*tracers, **{k: with_tracers(v) for k, v in keywords.items()})
        results.extend(result if isinstance(result, tuple | list) else [result])

    requests = requests_of(call)
    if len(requests) != 1 or requests[0].out is not None:
        raise ArgumentError(
            f"plan: {op!r} is not a single op (it records {len(requests)}); use lapilli.capture"
        )
    with engine.core.lock:
        engine.core.runtime.check_usable("plan")
        plan = Plan(requests[0], given, prefer)
    outputs = list(map(_dense, plan.outputs))
    if any(isinstance(y, Matrix) and y.layout not in outputs for y in results):
        raise ArgumentError(
            f"plan: {op!r} runs {requests[0].op.contract.name} and returns a view of its result, "
            "which a plan cannot give; use lapilli.capture"
        )
    return plan
