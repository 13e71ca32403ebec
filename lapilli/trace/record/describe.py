"""The engine's live objects as records. What many calls share is described once."""

import platform
import weakref
from dataclasses import asdict

import numpy as np

from lapilli.base.version import __version__
from lapilli.engine.call import Call, Matrices
from lapilli.engine.lowering.recipe import Recipe, Step
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.format.records import (
    BufferBinding,
    ContractId,
    Launch,
    Lowering,
    Machine,
    Operand,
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
        launches = tuple(_launch(step, runtime.source(step).spirv) for step in recipe.steps)
        known = lowerings[recipe] = _lowering(recipe, launches)
    return known


def operands(matrices: Matrices) -> tuple[Operand | None, ...]:
    """Without their values."""
    return tuple(
        [
            None if m is None else Operand(m._layout, (s := m._storage).id, s.version, s.nbytes)
            for m in matrices
        ]
    )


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


def _lowering(recipe: Recipe, launches: tuple[Launch, ...]) -> Lowering:
    contract = recipe.op.contract
    return Lowering(
        ContractId(contract.name, contract.version, contract.bound),
        recipe.attributes,
        recipe.inputs,
        recipe.outputs,
        recipe.choices,
        tuple(Scratch(extra.kind, extra.nbytes) for extra in recipe.extras),
        launches,
        recorded_op=recipe.op,
    )


def _launch(step: Step, spirv: bytes) -> Launch:
    interface = step.variant.kernel.interface
    windows = step.windows or (0,) * len(step.slots)
    bindings = tuple(
        BufferBinding(name, access, step.slots[index], windows[index], step.present[index])
        for index, (name, access) in enumerate(interface.bindings.items())
    )
    # The first constants give each binding's element type and access pattern; see elements.glsl.
    ids = {f"{name}_form": number for number, name in enumerate(interface.bindings)}
    ids |= {name: number for name, (number, _) in interface.constants.items()}
    return Launch(
        step.variant.kernel.name,
        dict(step.variant.defines),
        spirv,
        bindings,
        interface.push,
        step.push,
        ids,
        tuple(map(int, step.constants)),
        (int(step.workgroups[0]), int(step.workgroups[1]), int(step.workgroups[2])),
        step.subgroup_size,
        float(step.flops),
        float(step.cost),
    )
