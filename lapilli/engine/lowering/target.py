"""All that a lowering may know of a device. Only this file asks which vendor or driver it is."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.errors import LimitError, UnsupportedError
from lapilli.engine.bindings.device import (
    ADDRESSES_FROM_MESA,
    FEATURES,
    Device,
    Limits,
    with_prerequisites,
)
from lapilli.engine.bindings.protocol import ADDRESSES_END

LEAST_LIMITS = Limits()
# These are values of VkDriverId.
_AMD_OWN, _NVIDIA_OWN, _SWIFTSHADER, _LAVAPIPE, _MOLTENVK = (1, 2), 4, 10, 13, 14
_RADV, _ANV = 3, 6
_REQUIRED_BUFFERS = 8
_FIRST_SOUND_MOLTENVK = (1, 3, 0)
# By the device's type: compute units where the driver does not tell, and the operations that a
# modest one does in about 100 ms. An operating system resets a GPU that is busy for about two
# seconds; on a software driver the budget only keeps Ctrl-C prompt.
_SIZES = {"discrete": (64, 2e11), "cpu": (2, 1e10)}
_OTHER_SIZE = (16, 2e10)
_BUDGET_PER_UNIT = 1e10
# No driver tells the size of the last cache, so these are generous: AMD's Navi 21 has 128 MiB.
# A software driver is bound by its instructions, wherever its operands lie.
_CACHE_BYTES = {"discrete": 2**27, "cpu": 0}
_OTHER_CACHE_BYTES = 2**25


class Workaround(NamedTuple):
    """Something that a driver offers, and that an engine leaves unused."""

    name: str  # of a feature, or of the kernels that `Target.avoided` then lists
    applies: Callable[[Device], bool]
    reason: str


def _is_lavapipe(device: Device) -> bool:
    return device.hardware.driver_id == _LAVAPIPE


def _gains_by_addresses(device: Device) -> bool:
    least, most = device.limits.subgroup_sizes
    fitting = least == most >= 4 and device.limits.push_bytes >= ADDRESSES_END
    return device.is_software and device.mesa >= ADDRESSES_FROM_MESA and fitting


WORKAROUNDS = (
    Workaround(
        "cooperative_matrix",
        # Of AMD's chips, the same ones have matrix units and mixed-sign dot products.
        lambda d: d.hardware.driver_id in _AMD_OWN and not d.hardware.mixed_dot,
        "AMD's own drivers report it on cards before RDNA 3, which have no matrix units",
    ),
    Workaround(
        "cooperative_matrix",
        # Xe2 is Intel's first design without subgroups of 8.
        lambda d: d.vendor == "Intel" and d.limits.subgroup_sizes[0] < 16,
        "on Intel's GPUs before Xe2 it is slower than plain arithmetic",
    ),
    Workaround(
        "cooperative_matrix",
        lambda d: _is_lavapipe(d) and d.limits.subgroup_size != 8,
        "lavapipe 26.2 offers it at any width, and its compiler crashes except at 8 lanes",
    ),
    Workaround(
        "cooperative_attention",
        # Of NVIDIA's chips with matrix units, only Turing holds as few as 32 warps in a unit.
        lambda d: d.hardware.driver_id == _NVIDIA_OWN and d.hardware.subgroups_per_unit == 32,
        "NVIDIA's own compiler has miscompiled attention on Turing's matrix units "
        "(llama.cpp pull request 19290)",
    ),
    Workaround(
        "cooperative_128x128",
        lambda d: d.hardware.driver_id in _AMD_OWN and "cooperative_matrix" in d.features,
        "llama.cpp had to turn this tile off on AMD's own drivers (its pull request 18763)",
    ),
    Workaround(
        "timestamps",
        lambda d: d.hardware.driver_id == _MOLTENVK,
        "MoltenVK takes them all at the end of an encoder, so they do not time a dispatch",
    ),
    Workaround(
        "int64",
        lambda d: d.is_software and d.limits.subgroup_size > 8,
        "with 16 lanes of 64 bits, lavapipe 26.2 overruns its own stack",
    ),
    Workaround(
        "buffer_addresses",
        lambda d: not _gains_by_addresses(d),
        "only lavapipe 26 and later gains by it",
    ),
)


def withheld(device: Device) -> dict[str, str]:
    """The features and kernels that the workarounds take from a device, each with its reason."""
    return {w.name: w.reason for w in WORKAROUNDS if w.applies(device)}


def can_unroll(device: Device) -> bool:
    """SwiftShader's optimiser never finishes with some loops that it is asked to unroll."""
    return device.hardware.driver_id != _SWIFTSHADER


def check_supported(device: Device) -> None:
    if device.limits.storage_buffers < _REQUIRED_BUFFERS:
        raise UnsupportedError(
            f"{device.name} binds {device.limits.storage_buffers} storage buffers per "
            f"shader, and Lapilli needs {_REQUIRED_BUFFERS}"
        )
    version = tuple(map(int, re.findall(r"\d+", device.driver)[:3]))
    if device.hardware.driver_id == _MOLTENVK and () < version < _FIRST_SOUND_MOLTENVK:
        raise UnsupportedError(
            f"{device.driver} would give wrong results: before 1.3.0, an array that is sized by a "
            "specialization constant keeps its default size; run `brew upgrade molten-vk`"
        )


@dataclass(frozen=True)
class Processor:
    """The CPU behind a software driver. Only `ops/software/` reads this."""

    few_registers: bool  # 16 vector registers, not 32
    fast_panels: bool  # lavapipe 22.3 runs the panel GEMM seven times as slowly as the register one


@dataclass(frozen=True)
class Target:
    limits: Limits
    features: frozenset[str]
    avoided: frozenset[str]  # kernels that this driver is not given; see `WORKAROUNDS`
    compute_units: int
    cache_bytes: int  # the most that the device is thought to keep of what it has just read
    registers: int  # words that an invocation can hold without a spill, or starving its unit
    subgroup_sums: int  # accumulators that a subgroup keeps on matrix hardware
    largest_group: int  # the most invocations that are worth having in a workgroup
    full_subgroups: tuple[int, ...]  # the sizes that a kernel may count on, the best first
    loop_cap: int  # iterations of all its loops together, after which a shader is cut short
    submission_budget: float  # floating-point operations, until the queue has measured the device
    slow_precise: bool  # MoltenVK turns each `precise` operation into a call that is not optimised
    sinks_loads: bool  # the compiler would undo a fetch ahead; see `include/ordered_loads.glsl`
    processor: Processor | None

    @staticmethod
    def of(device: Device) -> "Target":
        device, software = device.without(withheld(device)), device.is_software
        units, budget = _SIZES.get(device.type, _OTHER_SIZE)
        if device.type == "discrete":
            budget = max(budget, _BUDGET_PER_UNIT * device.hardware.compute_units)
        return Target(
            limits=device.limits,
            # A software driver moves a vector one element at a time, so wide ones halve the work.
            features=device.features - (set() if software else {"int64"}),
            avoided=frozenset(withheld(device).keys() - FEATURES.keys()),
            compute_units=device.hardware.compute_units or units,
            cache_bytes=_CACHE_BYTES.get(device.type, _OTHER_CACHE_BYTES),
            # Intel and Apple have 128. More would leave AMD's GCN one subgroup for each SIMD.
            registers=128 if device.vendor in ("AMD", "Apple", "Intel") else 255,
            # 64 for each lane leave room for operands, and for enough subgroups to hide latency.
            subgroup_sums=64 * max((*_full_subgroups(device)[:1], 16)),
            largest_group=min(64 if software else 1024, device.limits.invocations),
            full_subgroups=_full_subgroups(device),
            loop_cap=2**16 if _is_lavapipe(device) else 2**32,
            submission_budget=budget,
            slow_precise=device.hardware.driver_id == _MOLTENVK,
            sinks_loads=device.hardware.driver_id in (_RADV, _ANV),
            processor=Processor(few_vector_registers(), device.mesa >= 26) if software else None,
        )

    def without(self, features: Iterable[str]) -> "Target":
        return replace(self, features=with_prerequisites(self.features.difference(features)))

    @property
    def channels_last(self) -> bool:
        """Whether convolutions are fastest on images that have their channels side by side."""
        return self.processor is None

    @property
    def saturation(self) -> int:
        """Workgroups that keep the device busy."""
        return 2 * self.compute_units

    @property
    def lanes(self) -> int:
        """The size of subgroup to build a kernel for, or 0 if it can count on none."""
        return self.full_subgroups[0] if self.full_subgroups else 0

    @property
    def largest_buffer(self) -> int:
        return self.limits.largest_buffer(self.features)

    def check_buffer(self, nbytes: int, op: str, what: str) -> None:
        """Refuse a buffer that the device cannot hold in one piece."""
        if nbytes <= self.largest_buffer:
            return
        limits = self.limits
        if "buffer_offsets" in self.features or nbytes > limits.allocation_bytes:
            limit = f"the device's largest allocation of {limits.allocation_bytes}; split it"
        else:
            limit = (
                f"the device's storage-buffer range of {limits.storage_range}; "
                "split it, or use Engine(binding='direct'), which binds large matrices in pieces"
            )
        raise LimitError(f"{op}: {what} needs {nbytes} bytes, more than {limit}")


def _full_subgroups(device: Device) -> tuple[int, ...]:
    """Unless a pipeline requires them, a GPU may run fewer lanes than it says. A CPU never does."""
    least, most = device.limits.subgroup_sizes
    if "subgroup_size_control" not in device.features:
        return (most,) if device.is_software and least == most else ()
    # Intel's narrowest has the most registers for each lane, and suits its matrix units.
    best = least if device.vendor == "Intel" else 32
    sizes = [1 << power for power in range(8) if least <= 1 << power <= most]
    return tuple(sorted(sizes, key=lambda size: abs(size - best)))


@functools.cache
def few_vector_registers() -> bool:
    show_config: Any = np.show_config  # NumPy 1's stubs lack `mode`
    extensions = show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return not found & {"AVX512_SKX", "X86_V4", "ASIMD"}
