"""One specialised kernel, which runs a dispatch as batches of workgroups."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from lapilli.engine.bindings.device import Device
from lapilli.engine.bindings.emulated import module as storage
from lapilli.engine.bindings.emulated.cooperative import CooperativeMatrices
from lapilli.engine.bindings.emulated.lanes import Finding, Lanes
from lapilli.engine.bindings.emulated.machine import Machine
from lapilli.engine.bindings.emulated.memory import MemoryPointer
from lapilli.engine.bindings.emulated.module import Module
from lapilli.engine.bindings.emulated.poison import Poison
from lapilli.engine.bindings.emulated.resources import Resources
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.subgroups import ballot_of
from lapilli.engine.bindings.emulated.traffic import Traffic
from lapilli.engine.bindings.emulated.values import Array, Operation, from_bytes
from lapilli.engine.bindings.emulated.variables import Variable
from lapilli.engine.bindings.emulated.watchdog import DispatchRefusedError, Watchdog
from lapilli.engine.bindings.protocol import (
    ADDRESS_CAPABILITY,
    ADDRESSES_AT,
    BoundDispatch,
    PipelineSource,
)

_BATCH_LANES = 16384
# In a dispatch of more lanes, one workgroup runs alone first. A loop that never ends then shows
# in seconds, because an instruction costs far less for few lanes.
_PILOT_FROM_LANES = 1024
_FLOAT16_CAPABILITY = 9
# The built-ins gl_SubgroupEqMask, GeMask, GtMask, LeMask and LtMask.
_SUBGROUP_MASKS: dict[int, Operation] = {
    4416: np.equal,
    4417: np.greater_equal,
    4418: np.greater,
    4419: np.less_equal,
    4420: np.less,
}


class Pipeline:
    """`driver_subgroup_size` is how many lanes run in a subgroup if the source requires no size.

    The module is read at the first dispatch, so that an error in it can name the op.
    """

    def __init__(
        self, source: PipelineSource, device: Device, driver_subgroup_size: int, poison: Poison
    ) -> None:
        self.source, self._device, self._poison = source, device, poison
        self.subgroup_size = source.subgroup_size or driver_subgroup_size

    @cached_property
    def kernel(self) -> "LoadedKernel":
        return LoadedKernel(self.source, self._device, self.subgroup_size, self._poison)


class LoadedKernel:
    def __init__(
        self, source: PipelineSource, device: Device, subgroup_size: int, poison: Poison
    ) -> None:
        self._source, self._device = source, device
        module = self._module = Module(source.spirv, source.constants, subgroup_size, poison)
        self.workgroup_size = math.prod(module.workgroup_shape)
        lanes = self._lanes = Lanes(self.workgroup_size, subgroup_size)
        self._batch_size = max(1, _BATCH_LANES // lanes.padded_size)
        self._resources = Resources(lanes, source.bindings, module.barrier_scopes)
        matrices = CooperativeMatrices(lanes, device.limits.cooperative_shapes)
        self._machine = Machine(module, lanes, self._resources, matrices)
        self._built_ins: list[tuple[int, Variable]] = []
        self._push_constants: list[Variable] = []
        self._private: list[Variable] = []
        self._declare_variables()

    def count_batches(self, dispatch: BoundDispatch) -> int:
        return math.ceil(math.prod(dispatch.workgroups) / self._batch_size)

    def run(
        self, dispatch: BoundDispatch, op_batches: int, on_slow: Callable[[float], None]
    ) -> list[Finding]:
        """Run every workgroup. The last two arguments are for the `Watchdog`."""
        remaining = math.prod(dispatch.workgroups)
        with self._bound(dispatch, None):
            if remaining > 1 and remaining * self._lanes.padded_size > _PILOT_FROM_LANES:
                remaining -= 1
                self._run_batch(dispatch, range(remaining, remaining + 1), Watchdog())
            watchdog = Watchdog(op_batches, on_slow)
            # A card promises no order, so this takes the one that a kernel is least likely to
            # assume: from the last workgroup to the first.
            for end in range(remaining, 0, -self._batch_size):
                self._run_batch(dispatch, range(max(end - self._batch_size, 0), end), watchdog)
        return list(self._lanes.findings.values())

    def run_sample(self, dispatch: BoundDispatch, traffic: Traffic) -> list[Finding]:
        """Run only the first and the last workgroup."""
        with self._bound(dispatch, traffic):
            for workgroup in {0, math.prod(dispatch.workgroups) - 1}:
                self._run_batch(dispatch, range(workgroup, workgroup + 1), Watchdog())
        return list(self._lanes.findings.values())

    @contextmanager
    def _bound(self, dispatch: BoundDispatch, traffic: Traffic | None) -> Iterator[None]:
        """A block in which batches of the dispatch can run. Its end checks the races among them."""
        self._check_limits(dispatch)
        self._lanes.findings = {}
        try:
            self._bind(dispatch, traffic)
            yield
            self._resources.finish_dispatch()
        except UnknownInstructionError as error:
            what, *place = error.args
            raise UnknownInstructionError(what, *self._lanes.calls, *place) from None
        finally:
            self._machine.release()
            self._resources.release()
            self._lanes.start(0, 0)

    def _declare_variables(self) -> None:
        machine, resources = self._machine, self._resources
        for rank, declared in enumerate(self._module.variables):
            id, type, storage_class = declared.id, declared.type, declared.storage_class
            if storage_class == storage.BUFFER and declared.binding is not None:
                if declared.binding >= len(resources.buffers):
                    raise DispatchRefusedError(
                        f"declares binding {declared.binding}, which it lacks"
                    )
                machine.values[id] = MemoryPointer(resources.buffers[declared.binding], type)
                continue
            if storage_class == storage.SHARED and declared.initializer is None:
                machine.values[id] = MemoryPointer(resources.add_shared(rank, type), type)
                continue
            initial = declared.initializer
            if initial is None:
                initial = self._module.poison.value(type)
            variable = Variable(self._lanes, machine.main_frame, type, initial)
            machine.add_variable(id, variable)
            if storage_class == storage.INPUT and declared.built_in is not None:
                self._built_ins.append((declared.built_in, variable))
            elif storage_class == storage.PUSH_CONSTANTS:
                self._push_constants.append(variable)
            elif storage_class == storage.PRIVATE:
                self._private.append(variable)
            else:
                raise UnknownInstructionError(f"this OpVariable of storage class {storage_class}")

    def _check_limits(self, dispatch: BoundDispatch) -> None:
        limits, required = self._device.limits, self._source.subgroup_size
        shared_bytes = sum(shared.size for shared in self._resources.shared)
        for what, needed, allowed in (
            ("bytes of shared memory", shared_bytes, limits.shared_bytes),
            ("invocations in a workgroup", self.workgroup_size, limits.invocations),
            ("bytes of push constants", len(dispatch.push), limits.push_bytes),
        ):
            if needed > allowed:
                raise DispatchRefusedError(f"needs {needed} {what}, and the card has {allowed}")
        least, most = limits.subgroup_sizes
        if required and (self.workgroup_size % required or not least <= required <= most):
            raise DispatchRefusedError(
                f"needs full subgroups of {required} in a workgroup of {self.workgroup_size}, "
                f"and the card's have {least} to {most} lanes"
            )
        if any(region.offset % limits.offset_alignment for region in dispatch.regions):
            raise DispatchRefusedError(
                f"has a binding that starts at no multiple of {limits.offset_alignment} bytes"
            )
        has_float16 = "float16" in self._device.features
        if _FLOAT16_CAPABILITY in self._module.capabilities and not has_float16:
            raise DispatchRefusedError("computes in float16, which the card cannot")

    def _bind(self, dispatch: BoundDispatch, traffic: Traffic | None) -> None:
        self._resources.bind(dispatch, traffic)
        push = dispatch.push
        if ADDRESS_CAPABILITY in self._module.capabilities:
            push = push.ljust(ADDRESSES_AT, b"\0") + self._resources.addresses()
        for variable in self._push_constants:
            variable.value = from_bytes(variable.type, push)

    def _run_batch(self, dispatch: BoundDispatch, workgroups: range, watchdog: Watchdog) -> None:
        watchdog.start_batch()
        self._lanes.start(workgroups.start, len(workgroups))
        for built_in, variable in self._built_ins:
            variable.value = np.array(self._built_in(built_in, dispatch.workgroups), np.uint32)
        for variable in self._private:
            variable.value = variable.initial
        self._resources.start_batch()
        self._machine.run(watchdog.watch)
        self._resources.finish_batch()

    def _built_in(self, number: int, grid: tuple[int, int, int]) -> Any:
        lanes, shape = self._lanes, self._module.workgroup_shape
        local, size = lanes.index % lanes.padded_size, lanes.subgroup_size
        # The lanes of a batch of one workgroup agree on it, and so need one entry.
        numbers = lanes.first + (lanes.index if lanes.workgroups > 1 else lanes.index[:1])
        workgroup = numbers // lanes.padded_size
        match number:
            case 24:  # gl_NumWorkGroups
                return [[count] for count in grid]
            case 26:  # gl_WorkGroupID
                return _coordinates(workgroup, grid)
            case 27:  # gl_LocalInvocationID
                return _coordinates(local, shape)
            case 28:  # gl_GlobalInvocationID
                corner = _coordinates(workgroup, grid) * np.array(shape)[:, None]
                return corner + _coordinates(local, shape)
            case 29:  # gl_LocalInvocationIndex
                return local
            case 36:  # gl_SubgroupSize; see cards.may_run_partial_subgroups
                return [self._source.subgroup_size or self._device.limits.subgroup_size]
            case 38:  # gl_NumSubgroups
                return [lanes.padded_size // size]
            case 40:  # gl_SubgroupID
                return local // size
            case 41:  # gl_SubgroupInvocationID
                return local % size
        if number in _SUBGROUP_MASKS:
            return ballot_of(_SUBGROUP_MASKS[number](np.arange(size), local[:, None] % size))
        raise UnknownInstructionError(f"the built-in variable {number}")


def _coordinates(index: Array, shape: tuple[int, int, int]) -> Array:
    """The x, y and z of each index, where x runs fastest."""
    width, height, _ = shape
    return np.stack([index % width, index // width % height, index // (width * height)])
