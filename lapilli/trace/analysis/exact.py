"""Recipes that run a trace's recorded dispatches themselves, with its own SPIR-V."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NoReturn

from lapilli.base.errors import FormatError, UnsupportedError
from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.protocol import PipelineSource
from lapilli.engine.contract import Contract, Op
from lapilli.engine.lowering.builder import check_buffer
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.recipe import Extra, Recipe, Step
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.analysis import text
from lapilli.trace.format import spirv
from lapilli.trace.format.records import Launch, Lowering, SemanticDispatch
from lapilli.trace.record import describe

_MOST_CONSTANTS = 256


class ExactRecipes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._modules: dict[Hashable, spirv.Module] = {}
        self._pipelines: dict[Hashable, Any] = {}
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
        launches = lowering.launches
        if pushes:
            launches = tuple(
                replace(a, push=push) for a, push in zip(launches, pushes, strict=True)
            )
        views = lowering.inputs + lowering.outputs
        sizes = [view.byte_span[1] if view else 0 for view in views]
        sizes += [scratch.nbytes for scratch in lowering.scratch]
        for nbytes in sizes:
            check_buffer(self._runtime.device, nbytes, "replay", "a buffer")
        # Nothing is kept between calls, so the repacks that the recorded run skipped run too.
        extras = [
            Extra("fault" if s.kind == "fault" else "temporary", s.nbytes) for s in lowering.scratch
        ]
        recipe = Recipe(
            op=replace(lowering.op, seed=None) if lowering.op else _stand_in(lowering),
            inputs=lowering.inputs,
            outputs=lowering.outputs,
            attributes=lowering.attributes,
            steps=tuple(self._step(launch, sizes, len(lowering.inputs)) for launch in launches),
            extras=tuple(extras),
            choices=lowering.choices,
            options={},
            output_bytes=tuple(view.spec.nbytes if view else 0 for view in lowering.outputs),
            ready=True,
        )
        describe.lowerings[recipe] = replace(lowering, launches=launches)
        return recipe

    def _step(self, launch: Launch, sizes: list[int], inputs: int) -> Step:
        module = self._module(launch)
        _check_bindings(launch, module, sizes, inputs)
        _check_device(launch, module, self._runtime.device)
        counts = len(launch.bindings), len(launch.push)
        source = PipelineSource(module.code, *counts, launch.constants, launch.subgroup_size)
        if source not in self._pipelines:
            self._pipelines[source] = self._runtime.binding.pipeline(source)
        windows = tuple(binding.offset for binding in launch.bindings)
        return Step(
            variant=Variant(Kernel(launch.kernel, source="")),
            constants=launch.constants,
            slots=tuple(binding.slot for binding in launch.bindings),
            present=tuple(binding.present for binding in launch.bindings),
            windows=windows if any(windows) else (),
            writes=tuple(binding.access != "read" for binding in launch.bindings),
            push=launch.push,
            scalars=(),
            workgroups=launch.workgroups,
            cost=launch.cost,
            subgroup_size=launch.subgroup_size,
            pipeline=self._pipelines[source],
        )

    def _module(self, launch: Launch) -> spirv.Module:
        if launch.spirv not in self._modules:
            try:
                self._modules[launch.spirv] = spirv.load(launch.spirv)
            except ValueError as error:
                raise _InvalidError(f"the module of {launch.kernel}: {error}") from None
        return self._modules[launch.spirv]


class _InvalidError(Exception):
    """A launch contradicts itself or its op."""


def _stand_in(lowering: Lowering) -> Op:
    def unknown(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"the contract {lowering.contract.name} is not known here")

    return Op(Contract(lowering.contract.name, unknown, unknown), unknown)


def _check_bindings(launch: Launch, module: spirv.Module, sizes: list[int], inputs: int) -> None:
    if not launch.bindings or module.bindings > len(launch.bindings):
        raise _InvalidError(
            f"{launch.kernel} declares {module.bindings} bindings "
            f"and is given {len(launch.bindings)}"
        )
    if not launch.push or module.push_bytes > len(launch.push):
        raise _InvalidError(
            f"{launch.kernel} reads {module.push_bytes} bytes of push constants and is given "
            f"{len(launch.push)}"
        )
    if not 0 < len(launch.constants) <= _MOST_CONSTANTS:
        raise _InvalidError(f"{launch.kernel} has {len(launch.constants)} specialization constants")
    if 0 in launch.workgroups or _invocations(launch) == 0:
        raise _InvalidError(f"{launch.kernel} has no invocations")
    for binding in launch.bindings:
        size = sizes[binding.slot] if binding.slot >= 0 else 0
        if binding.offset and binding.offset >= size:
            raise _InvalidError(f"{binding.name} starts at byte {binding.offset} of {size}")
        if binding.access != "read" and (binding.slot < inputs or not size):
            raise _InvalidError(f"{launch.kernel} writes {binding.name}, which is no output")


def _invocations(launch: Launch) -> int:
    number = launch.constant_ids.get("GROUP_SIZE")
    return 1 if number is None else launch.constants[number]


def _check_device(launch: Launch, module: spirv.Module, device: Device) -> None:
    limits, needed = device.limits, set(module.features)
    if launch.subgroup_size:
        needed.add("subgroup_size_control")
    if any(binding.offset for binding in launch.bindings):
        needed.add("buffer_offsets")
    if lacking := needed - device.features:
        raise UnsupportedError(f"it needs {', '.join(sorted(lacking))}, which this engine lacks")
    least, most = limits.subgroup_sizes
    size = launch.subgroup_size
    if size and (size.bit_count() != 1 or not least <= size <= most):
        raise UnsupportedError(
            f"it needs subgroups of {size}, and the device has {least} to {most}"
        )
    if any(binding.offset % limits.offset_alignment for binding in launch.bindings):
        raise UnsupportedError(f"the device binds at multiples of {limits.offset_alignment} bytes")
    for what, wanted, allowed in (
        ("storage buffers", len(launch.bindings), limits.storage_buffers),
        ("bytes of push constants", len(launch.push), limits.push_bytes),
        ("invocations per workgroup", _invocations(launch), limits.invocations),
        *zip(["workgroups on an axis"] * 3, launch.workgroups, limits.workgroups, strict=True),
    ):
        if wanted > allowed:
            raise UnsupportedError(f"it needs {wanted} {what}, and the device allows {allowed}")
