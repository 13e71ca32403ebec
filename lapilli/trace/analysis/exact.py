"""Recipes that run a trace's recorded dispatches themselves, with its own SPIR-V."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NoReturn

from lapilli.base.errors import FormatError, LapilliError, UnsupportedError
from lapilli.engine.bindings.device import Device
from lapilli.engine.contract import Contract, Op
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Dispatch, Extra, Recipe
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime.compiler import without_names
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.analysis import text
from lapilli.trace.format import spirv
from lapilli.trace.format.records import Lowering, RecordedDispatch, SemanticDispatch
from lapilli.trace.record import describe

_MOST_CONSTANTS = 256


class ExactRecipes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._modules: dict[Hashable, spirv.Module] = {}
        self._recipes: dict[Hashable, Recipe] = {}

    def of(self, op: SemanticDispatch) -> Recipe:
        key = (op.lowering, op.pushes)
        if key not in self._recipes:
            title = text.printable(op.title)
            try:
                self._recipes[key] = self._recipe(op.lowering, op.pushes)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"replay: {title} cannot run exactly as recorded: {error}; replay it by its "
                    "contract, with the same kernels"
                ) from None
            except _InvalidError as error:
                raise FormatError(f"replay: {title} is damaged: {text.printable(error)}") from None
        return self._recipes[key]

    def _recipe(self, lowering: Lowering, pushes: tuple[bytes, ...]) -> Recipe:
        if lowering.sliced:
            raise UnsupportedError("its dispatches are those of the larger call it was cut from")
        dispatches = lowering.dispatches
        if pushes:
            dispatches = tuple(
                replace(a, push=push) for a, push in zip(dispatches, pushes, strict=True)
            )
        views = lowering.inputs + lowering.outputs
        sizes = [view.byte_span[1] if view else 0 for view in views]
        sizes += [scratch.nbytes for scratch in lowering.scratch]
        for nbytes in sizes:
            self._runtime.target.check_buffer(nbytes, "replay", "a buffer")
        # Nothing is kept between calls, so the repacks that the recorded run skipped run too.
        extras = [
            Extra("fault" if s.kind == "fault" else "temporary", s.nbytes) for s in lowering.scratch
        ]
        kernels = self._sources(lowering) if self._runtime.device.is_emulated else {}
        recipe = Recipe(
            op=replace(lowering.op, seed=None) if lowering.op else _unknown_op(lowering),
            inputs=lowering.inputs,
            outputs=lowering.outputs,
            attributes=lowering.attributes,
            dispatches=tuple(
                self._dispatch(dispatch, kernels, sizes, len(lowering.inputs))
                for dispatch in dispatches
            ),
            extras=tuple(extras),
            choices=lowering.choices,
            options={},
            output_bytes=tuple(view.spec.nbytes if view else 0 for view in lowering.outputs),
            arithmetic=lowering.arithmetic,
        )
        self._runtime.executable(recipe)  # a driver's refusal comes before anything has run
        describe.lowerings[recipe] = replace(lowering, dispatches=dispatches)
        return recipe

    def _sources(self, lowering: Lowering) -> dict[str, Kernel]:
        """Today's kernels for the recorded call, from which a hazard's report takes its lines."""
        if lowering.op is None:
            return {}
        choices = {**lowering.choices, **{name: str(v) for name, v in lowering.arithmetic.items()}}
        call = lowering.op, self._runtime.target, lowering.inputs, lowering.attributes
        try:
            recipe = lower(*call, outputs=lowering.outputs, choices=choices)
        except (LapilliError, LookupError, TypeError, ValueError, ArithmeticError):
            return {}  # a file's attributes may be anything, and the replay does not need them
        return {each.variant.kernel.name: each.variant.kernel for each in recipe.dispatches}

    def _dispatch(
        self, dispatch: RecordedDispatch, kernels: dict[str, Kernel], sizes: list[int], inputs: int
    ) -> Dispatch:
        kernel = kernels.get(dispatch.kernel) or Kernel(dispatch.kernel, source="")
        module = self._module(dispatch)
        _check_bindings(dispatch, module, sizes, inputs)
        _check_device(dispatch, module, self._runtime.device, self._runtime.target)
        windows = tuple(binding.offset for binding in dispatch.bindings)
        return Dispatch(
            variant=Variant(kernel, tuple(dispatch.defines.items())),
            constants=dispatch.constants,
            slots=tuple(binding.slot for binding in dispatch.bindings),
            present=tuple(binding.present for binding in dispatch.bindings),
            windows=windows if any(windows) else (),
            writes=tuple(binding.access != "read" for binding in dispatch.bindings),
            push=dispatch.push,
            scalars=(),
            workgroups=dispatch.workgroups,
            cost=dispatch.cost,
            subgroup_size=dispatch.subgroup_size,
            spirv=without_names(module.code),
        )

    def _module(self, dispatch: RecordedDispatch) -> spirv.Module:
        if dispatch.spirv not in self._modules:
            try:
                self._modules[dispatch.spirv] = spirv.load(dispatch.spirv)
            except ValueError as error:
                raise _InvalidError(f"the module of {dispatch.kernel}: {error}") from None
        return self._modules[dispatch.spirv]


class _InvalidError(Exception):
    """A dispatch contradicts itself or its op."""


def _unknown_op(lowering: Lowering) -> Op:
    def unknown(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"the contract {lowering.contract.name} is not known here")

    return Op(Contract(lowering.contract.name, unknown, unknown), unknown)


def _check_bindings(
    dispatch: RecordedDispatch, module: spirv.Module, sizes: list[int], inputs: int
) -> None:
    if not dispatch.bindings or module.bindings > len(dispatch.bindings):
        raise _InvalidError(
            f"{dispatch.kernel} declares {module.bindings} bindings "
            f"and is given {len(dispatch.bindings)}"
        )
    if not dispatch.push or module.push_bytes > len(dispatch.push):
        raise _InvalidError(
            f"{dispatch.kernel} reads {module.push_bytes} bytes of push constants and is given "
            f"{len(dispatch.push)}"
        )
    if not 0 < len(dispatch.constants) <= _MOST_CONSTANTS:
        raise _InvalidError(
            f"{dispatch.kernel} has {len(dispatch.constants)} specialization constants"
        )
    if 0 in dispatch.workgroups or _invocations(dispatch) == 0:
        raise _InvalidError(f"{dispatch.kernel} has no invocations")
    for binding in dispatch.bindings:
        size = sizes[binding.slot] if binding.slot >= 0 else 0
        if binding.offset and binding.offset >= size:
            raise _InvalidError(f"{binding.name} starts at byte {binding.offset} of {size}")
        if binding.access != "read" and (binding.slot < inputs or not size):
            raise _InvalidError(f"{dispatch.kernel} writes {binding.name}, which is no output")


def _invocations(dispatch: RecordedDispatch) -> int:
    number = dispatch.constant_ids.get("GROUP_SIZE")
    return 1 if number is None else dispatch.constants[number]


def _check_device(
    dispatch: RecordedDispatch, module: spirv.Module, device: Device, target: Target
) -> None:
    limits, needed = device.limits, set(module.features)
    if any(binding.offset for binding in dispatch.bindings):
        needed.add("buffer_offsets")
    # An emulated card runs a stored module whatever the compiler here is too old for.
    if (lacking := needed - device.features) and not device.is_emulated:
        raise UnsupportedError(f"it needs {', '.join(sorted(lacking))}, which this engine lacks")
    if dispatch.subgroup_size not in (0, *target.full_subgroups):
        sizes = (
            " or ".join(map(str, target.full_subgroups)) or "none, without subgroup_size_control"
        )
        raise UnsupportedError(
            f"it needs full subgroups of {dispatch.subgroup_size}, and this engine has {sizes}"
        )
    if any(binding.offset % limits.offset_alignment for binding in dispatch.bindings):
        raise UnsupportedError(f"the device binds at multiples of {limits.offset_alignment} bytes")
    for what, wanted, allowed in (
        ("storage buffers", len(dispatch.bindings), limits.storage_buffers),
        ("bytes of push constants", len(dispatch.push), limits.push_bytes),
        ("invocations per workgroup", _invocations(dispatch), limits.invocations),
        *zip(["workgroups on an axis"] * 3, dispatch.workgroups, limits.workgroups, strict=True),
    ):
        if wanted > allowed:
            raise UnsupportedError(f"it needs {wanted} {what}, and the device allows {allowed}")
