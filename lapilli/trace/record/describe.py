"""The engine's live objects as records. What many calls share is described once."""

import platform
import weakref
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from lapilli.base.version import __version__
from lapilli.engine.core import Call, Callee, Views
from lapilli.engine.lowering.recipe import Dispatch, Recipe
from lapilli.engine.runtime.memory import StorageView
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.format.records import (
    BufferBinding,
    ContractId,
    Lowering,
    Machine,
    Operand,
    RecordedDispatch,
    Return,
    Scratch,
    SemanticDispatch,
)

lowerings: weakref.WeakKeyDictionary[Recipe, Lowering] = weakref.WeakKeyDictionary()
_machines: weakref.WeakKeyDictionary[Runtime, Machine] = weakref.WeakKeyDictionary()
_parts: weakref.WeakKeyDictionary[Call, SemanticDispatch] = weakref.WeakKeyDictionary()


def machine(runtime: Runtime) -> Machine:
    if runtime not in _machines:
        device, compiler = runtime.device, runtime.compiler
        versions = {
            "lapilli": __version__,
            "glslang": compiler.version if compiler.path else "none",
            "python": platform.python_version(),
            "numpy": np.__version__,
            "system": f"{platform.system()} {platform.machine()}",
        }
        _machines[runtime] = Machine(
            device.name,
            device.vendor,
            device.type,
            device.driver,
            runtime.binding.name,
            "device" if "timestamps" in device.features else "host",
            tuple(sorted(device.features)),
            asdict(device.limits),
            versions,
        )
    return _machines[runtime]


def lowering(runtime: Runtime, recipe: Recipe) -> Lowering:
    known = lowerings.get(recipe)
    if known is None:
        dispatches = tuple(
            _dispatch(dispatch, runtime.spirv(dispatch)) for dispatch in recipe.dispatches
        )
        known = lowerings[recipe] = _lowering(recipe, dispatches)
    return known


def operands(views: Views) -> tuple[Operand | None, ...]:
    """Without their values."""
    return tuple(
        [
            None if v is None else Operand(v.layout, (s := v.storage).id, s.version, s.nbytes)
            for v in views
        ]
    )


def returned(after: int, callee: Callee, results: Mapping[str, StorageView]) -> Return:
    described = tuple(filter(None, operands(tuple(results.values()))))
    return Return(after, *callee, tuple(results), described)


def part(call: Call, index: int, where: Machine) -> SemanticDispatch:
    """An op that a fused one stands for. It never ran, so it has no dispatches and no values."""
    known = _parts.get(call)
    if known is None:
        known = _parts[call] = SemanticDispatch(
            index,
            where,
            _lowering(call.recipe, ()),
            operands(call.inputs),
            operands(call.outputs),
            call.scalars,
            call.origin.scope,
            call.origin.source,
        )
    return known


def _lowering(recipe: Recipe, dispatches: tuple[RecordedDispatch, ...]) -> Lowering:
    contract = recipe.op.contract
    return Lowering(
        ContractId(contract.name, contract.version, contract.bound),
        recipe.attributes,
        recipe.inputs,
        recipe.outputs,
        recipe.choices,
        tuple(Scratch(extra.kind, extra.nbytes) for extra in recipe.extras),
        dispatches,
        recorded_op=recipe.op,
        arithmetic=recipe.arithmetic,
    )


def _dispatch(dispatch: Dispatch, spirv: bytes) -> RecordedDispatch:
    interface = dispatch.variant.kernel.interface
    windows = dispatch.windows or (0,) * len(dispatch.slots)
    bindings = tuple(
        BufferBinding(name, access, dispatch.slots[index], windows[index], dispatch.present[index])
        for index, (name, access) in enumerate(interface.bindings.items())
    )
    # The first constants give each binding's element type and access pattern; see elements.glsl.
    ids = {f"{name}_form": number for number, name in enumerate(interface.bindings)}
    ids |= {name: number for name, (number, _) in interface.constants.items()}
    return RecordedDispatch(
        dispatch.variant.kernel.name,
        dict(dispatch.variant.defines),
        spirv,
        bindings,
        interface.push,
        dispatch.push,
        ids,
        tuple(map(int, dispatch.constants)),
        (int(dispatch.workgroups[0]), int(dispatch.workgroups[1]), int(dispatch.workgroups[2])),
        dispatch.subgroup_size,
        float(dispatch.flops),
        float(dispatch.cost),
    )
