"""Ops that users define: a GLSL body, a shape rule and a NumPy reference."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapilli.base.errors import (
    ArgumentError,
    DTypeError,
    LapilliError,
    LimitError,
    ShapeError,
)
from lapilli.base.integers import ceil_div
from lapilli.engine.call import apply
from lapilli.engine.contract import REGISTRY, Contract, Expected, register
from lapilli.engine.dtypes import FLOATS, INT32_RANGE, Array
from lapilli.engine.layout import U32_MAX, Layout, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import LEAST_LIMITS
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.custom import shader
from lapilli.ops.custom.gradients import rule_of
from lapilli.ops.differentiation import RULES, Rule
from lapilli.ops.elementwise import strided

_NAME = re.compile(r"(?!gl_)[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_custom: set[str] = set()


def define_op(
    name: str,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str] = ("y",),
    body: str,
    reference: Callable[..., Any],
    shape: Callable[..., Spec | Sequence[Spec]] | None = None,
    parameters: Mapping[str, Any] | None = None,
    header: str = "",
    invocations: Callable[..., int] | None = None,
    group_size: int | None = None,
    tolerance: float | Callable[..., Any] = 1e-5,
    gradient: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Make an op, `op(*matrices, **parameters)`, that plans, captures, traces and checks as any.

    `body` is GLSL that runs once for each index `i`, by default of the first output, and uses
    `x_load(i)` and `y_store(i, value)` on the matrices named in `inputs` and `outputs`.
    `shape(*specs, **parameters)` validates and gives a `Spec` for each output; without it, all
    matrices have one shape. `reference(*arrays, **parameters)` gives the right values.
    `parameters` maps each keyword to its default, or to `float`, `int` or `bool` if it has none.
    `gradient(grad, result, *matrices, **parameters)` computes each input's gradient from the
    result's, with ops. Without it, `lp.grad` refuses to pass through the op.

    >>> leaky_relu = lp.define_op(
    ...     "leaky_relu",
    ...     inputs=["x"],
    ...     parameters={"slope": 0.01},
    ...     body="float v = x_load(i); y_store(i, v > 0.0 ? v : slope * v);",
    ...     reference=lambda x, slope: np.where(x > 0, x, slope * x),
    ...     gradient=lambda grad, y, x, slope: ops.where(x > 0, grad, slope * grad),
    ... )
    """
    _check_names("define_op", "the op's name", [name])
    if name in REGISTRY and name not in _custom:
        raise ArgumentError(f"define_op: {name} is one of Lapilli's own ops; choose another name")
    for key, value, kinds, wanted in (
        ("body", body, str, "GLSL text"),
        ("header", header, str, "GLSL text"),
        ("parameters", parameters, Mapping | None, "a dict"),
        ("reference", reference, Callable, "a function"),
        ("shape", shape, Callable | None, "a function"),
        ("invocations", invocations, Callable | None, "a function"),
        ("gradient", gradient, Callable | None, "a function"),
    ):
        if not isinstance(value, kinds):  # type: ignore[arg-type]
            raise DTypeError(f"{name}: {key} must be {wanted}, not {value!r}")
    parameters = dict(parameters or {})
    inputs, outputs = _check_names(name, "inputs", inputs), _check_names(name, "outputs", outputs)
    types = {key: _parameter_type(name, key, value) for key, value in parameters.items()}
    axes = shader.axes_in(name, f"{header}\n{body}", inputs + outputs)
    _check_interface(name, inputs + outputs, list(types), axes)
    definition = _Definition(
        name,
        inputs,
        outputs,
        types,
        axes,
        shader.kernel(name, inputs, outputs, types, axes, header, body),
        shader.kernel(name, inputs, outputs, types, axes, header, body, checks_loops=True)
        if shader.has_loops(f"{header}\n{body}")
        else None,
        reference,
        shape,
        invocations,
        None if group_size is None else arguments.integer(group_size, name, "group_size", 1),
        tolerance if callable(tolerance) else arguments.real(tolerance, name, "tolerance", 0),
    )
    defaults = {
        key: definition.parameter(key, value)
        for key, value in parameters.items()
        if not isinstance(value, type)
    }
    rule = None if gradient is None else rule_of(name, gradient, inputs, list(types))
    function = _function(definition, defaults, rule)
    vars(function)["__held__"] = gradient  # so that capture notices when what it reads changes
    return function


@dataclass(frozen=True)
class _Definition:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, type]
    axes: Sequence[shader.AskedSize]
    kernel: Kernel
    loop_checking_kernel: Kernel | None  # for a driver that cuts long loops short
    reference: Callable[..., Any]
    shape: Callable[..., Any] | None
    invocations: Callable[..., int] | None
    group_size: int | None
    tolerance: float | Callable[..., Any]

    def parameter(self, key: str, value: Any) -> float:
        if self.types[key] is bool:
            return arguments.flag(value, self.name, key)
        if self.types[key] is float:
            return arguments.real(value, self.name, key) + 0.0  # a plan's key cannot tell -0.0
        number = arguments.integer(value, self.name, key)
        if number not in INT32_RANGE:
            raise LimitError(f"{self.name}: {key} is {number}, which does not fit int32")
        return number

    def infer(self, *specs: Spec, **parameters: Any) -> tuple[Spec, ...]:
        arguments.require(self.name, **dict(zip(self.inputs, specs, strict=True)))
        if self.shape is None:
            others = dict(zip(self.inputs[1:], specs[1:], strict=True))
            arguments.shaped(self.name, specs[0].shape, f"that of {self.inputs[0]}", **others)
            results = (specs[0],) * len(self.outputs)
        else:
            results = self._each("shape", self._ruled(self.shape, specs, parameters))
        if not all(isinstance(result, Spec) for result in results):
            raise DTypeError(f"{self.name}: shape must give lapilli.Spec, but gave {results!r}")
        named = dict(zip(self.inputs + self.outputs, specs + results, strict=True))
        for matrix, axis in self.axes:
            resolve_axis(axis, named[matrix].ndim, f"{self.name}: {matrix}_shape({axis})")
        return results

    def expect(self, *arrays: Array, **parameters: Any) -> list[Expected]:
        specs = self.infer(*(Spec(array.shape, array.dtype) for array in arrays), **parameters)
        wide = [bounds.wide(array) if array.dtype in FLOATS else array.copy() for array in arrays]
        errors: Sequence[Any] = [None] * len(specs)
        if callable(self.tolerance):
            errors = self._each("tolerance", self.tolerance(*wide, **parameters))
        values = self._each("reference", self.reference(*wide, **parameters))
        return [
            self._expected(*row) for row in zip(self.outputs, specs, values, errors, strict=True)
        ]

    def lower(self, b: Builder, /, *views: Layout, **parameters: Any) -> None:
        named = dict(zip(self.inputs + self.outputs, views, strict=True))
        count = named[self.outputs[0]].size
        if self.invocations is not None:
            specs = [named[name].spec for name in self.inputs]
            count = self._ruled(self.invocations, specs, parameters)
            count = arguments.integer(count, self.name, "the result of invocations", 0)
        size = self.group_size or b.group_size()
        if count > U32_MAX - size:
            raise LimitError(f"{self.name}: {count} invocations do not fit 32 bits")
        if self.group_size and count % size:
            raise ShapeError(
                f"{self.name}: {count} invocations do not fill workgroups of {size}, "
                "which a barrier needs; round them up in `invocations`"
            )
        push = {f"{name}_count": view.size for name, view in named.items()}
        push |= {axis.field: named[axis.matrix].shape[axis.axis] for axis in self.axes}
        kernel, buffers = self.kernel, {name: strided.flat(b, view) for name, view in named.items()}
        if self.loop_checking_kernel and b.target.loop_cap < U32_MAX:
            if len(buffers) == LEAST_LIMITS.storage_buffers:
                raise LimitError(
                    f"{self.name}: on this driver an op with loops may have {len(buffers) - 1} "
                    f"inputs and outputs, not {len(buffers)}, since one buffer watches the loops"
                )
            kernel, buffers[shader.LOOP_REPORT] = self.loop_checking_kernel, b.fault()
        b.dispatch(
            kernel,
            ceil_div(count, size),
            buffers,
            {"invocations": count, **push, **parameters},
            {"GROUP_SIZE": size},
        )

    def _ruled(
        self, rule: Callable[..., Any], specs: Sequence[Spec], parameters: Mapping[str, Any]
    ) -> Any:
        """A rule's answer. Where it refuses, the error names the op and its inputs."""
        try:
            return rule(*specs, **parameters)
        except (ValueError, IndexError, AssertionError) as error:
            given = ", ".join(f"{n} {spec}" for n, spec in zip(self.inputs, specs, strict=True))
            kind = type(error) if isinstance(error, LapilliError) else ShapeError
            said = str(error).removeprefix(f"{self.name}: ") or "its rule refuses the inputs"
            raise kind(f"{self.name}: {said} ({given})") from error

    def _each(self, what: str, result: Any) -> tuple[Any, ...]:
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if len(results) != len(self.outputs):
            raise ArgumentError(
                f"{self.name}: {what} gave {len(results)} results for the outputs "
                f"{', '.join(self.outputs)}"
            )
        return results

    def _expected(self, output: str, spec: Spec, result: Any, error: Any) -> Expected:
        value = bounds.wide(result)
        if value.shape != spec.shape:
            raise ShapeError(
                f"{self.name}: reference gave {output} the shape {list(value.shape)}, "
                f"but its rule says {list(spec.shape)}"
            )
        if callable(self.tolerance):
            return Expected(value, np.broadcast_to(bounds.wide(error), value.shape))
        if spec.dtype not in FLOATS or not value.size:
            return Expected(value)
        # An element that cancels to nearly zero still carries the error of a typical one.
        sizes = np.where(np.isfinite(value), np.abs(value), 0.0)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
        return Expected(value, self.tolerance * (sizes + typical))


def _function(
    definition: _Definition, defaults: Mapping[str, float], rule: Rule | None
) -> Callable[..., Any]:
    name, tolerance = definition.name, definition.tolerance
    bound = "its own" if callable(tolerance) else f"{tolerance:g} of the result plus a typical one"
    parameter = inspect.Parameter
    try:
        signature = inspect.Signature(
            [parameter(key, parameter.POSITIONAL_OR_KEYWORD) for key in definition.inputs]
            + [
                parameter(key, parameter.KEYWORD_ONLY, default=defaults.get(key, parameter.empty))
                for key in definition.types
            ]
        )
    except ValueError as error:
        raise ArgumentError(f"{name}: {error}") from None
    cut_short = (
        f"{name}: lavapipe ends an invocation's loops after 65,535 rounds in all, and these needed "
        "more; spread the work over more invocations"
    )
    contract = Contract(name, definition.infer, definition.expect, bound)
    op = register(contract, definition.lower, fault=lambda *_: LimitError(cut_short))
    _custom.add(name)
    if rule is not None:
        RULES[op] = rule

    def function(*matrices: Matrix, **keywords: Any) -> Any:
        try:
            given = {**defaults, **signature.bind(*matrices, **keywords).arguments}
        except TypeError as error:
            raise DTypeError(f"{name}: {error}; it takes {signature}") from None
        attributes = {key: definition.parameter(key, given[key]) for key in definition.types}
        results = apply(op, tuple(given[key] for key in definition.inputs), attributes)
        return results[0] if len(results) == 1 else results

    function.__name__ = function.__qualname__ = name
    function.__dict__["__signature__"] = signature
    return function


def _check_names(op: str, what: str, names: Any) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not names:
        raise DTypeError(f"{op}: {what} must be a list of one or more names, not {names!r}")
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ArgumentError(f"{op}: {name!r}, in {what}, is not a name that GLSL can take")
    return tuple(names)


def _parameter_type(op: str, key: str, value: Any) -> type:
    _check_names(op, "parameters", [key])
    plain = value.item() if isinstance(value, np.generic) else value
    kind = plain if isinstance(plain, type) else type(plain)
    if kind not in (float, int, bool):
        raise DTypeError(
            f"{op}: the parameter {key} must be a float, an int, a bool or one of those types, "
            f"not {value!r}"
        )
    return kind


def _check_interface(
    op: str, matrices: Sequence[str], parameters: Sequence[str], axes: Sequence[shader.AskedSize]
) -> None:
    """Against what every device has, so that an op which runs here runs anywhere."""
    fields = [*shader.fields(matrices, axes), *parameters]
    names = [*matrices, *fields]
    for name in names:
        if names.count(name) > 1 or (name in parameters and name in ("i", "push", "self")):
            raise ArgumentError(f"{op}: the name {name} is taken; choose another")
    if len(matrices) > LEAST_LIMITS.storage_buffers:
        raise LimitError(
            f"{op}: has {len(matrices)} inputs and outputs; "
            f"the limit is {LEAST_LIMITS.storage_buffers}"
        )
    if 4 * len(fields) > LEAST_LIMITS.push_bytes:
        raise LimitError(
            f"{op}: needs {len(fields)} push constants (2, 2 for each matrix, and 1 for each "
            f"parameter and each size that it asks for); "
            f"the limit is {LEAST_LIMITS.push_bytes // 4}"
        )
