"""What a device is and what it can do."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lapilli.base import settings
from lapilli.base.errors import ArgumentError

FEATURES = {
    "subgroup_arithmetic": "reductions inside a subgroup, without shared memory",
    "subgroup_shuffle": "operands passed between lanes in the register-tiled kernels",
    "subgroup_size_control": "full subgroups of a known size, which cooperative matrices need",
    "storage16": "16-bit stores in place of atomic updates of packed words",
    "float16": "float16 arithmetic, which cooperative matrices need",
    "float16_denormals": "the driver's promise to keep tiny float16 values, such as Q6_K's scales",
    "int64": "64-bit loads and stores on software drivers",
    "buffer_addresses": "whole vectors loaded at once on lavapipe, without its range checks",
    "cooperative_matrix": "matrix hardware for float16 products",
    "cooperative_bfloat16": "matrix hardware for bfloat16 products",
    "integer_dot": "dot products of bytes, for quantised weights without matrix hardware",
    "winograd": "3 x 3 convolutions with fewer multiplications, and other rounding errors",
    "unified_memory": "transfers without a staging buffer",
    "coherent_memory": "transfers without flushing host caches",
    "buffer_offsets": "matrices past the storage range, and one arena for a captured program",
    "timestamps": "the device's own clock in traces",
}
_PREREQUISITES = {
    "cooperative_matrix": {"float16", "subgroup_size_control"},
    "cooperative_bfloat16": {"cooperative_matrix"},
    "buffer_addresses": {"int64", "subgroup_shuffle"},
}
EMULATED_PREFIX = "emulated:"
ADDRESSES_FROM_MESA = 26  # earlier lavapipes load from a buffer address lane by lane
VENDORS = {
    0x1002: "AMD",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x1AE0: "Google",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}


@dataclass(frozen=True)
class Limits:
    """Sizes that a dispatch must respect. The defaults are the least that Vulkan guarantees."""

    workgroups: tuple[int, int, int] = (65535, 65535, 65535)
    invocations: int = 128
    shared_bytes: int = 16384
    push_bytes: int = 128
    storage_buffers: int = 8  # Vulkan guarantees 4; Lapilli requires 8
    storage_range: int = 2**27
    offset_alignment: int = 256
    allocations: int = 4096
    allocation_bytes: int = 2**30
    memory_bytes: int = 2**31
    subgroup_size: int = 1
    subgroup_sizes: tuple[int, int] = (1, 128)  # the least and the most that a pipeline may get
    cooperative_shapes: tuple[tuple[int, int, int], ...] = ()  # M, N, K of float16 to float32

    def largest_buffer(self, features: frozenset[str]) -> int:
        if "buffer_offsets" in features:
            return self.allocation_bytes
        return min(self.allocation_bytes, self.storage_range)


@dataclass(frozen=True)
class Hardware:
    """What a driver says of itself and its chip, from which a `Target` is worked out."""

    driver_id: int = 0  # a VkDriverId
    compute_units: int = 0  # where an extension tells
    subgroups_per_unit: int = 0  # the most that a compute unit holds; only NVIDIA's cards tell
    mixed_dot: bool = False  # it accelerates dot products of signed with unsigned bytes
    portability: bool = False  # it is built on another API, as MoltenVK is
    local_bytes: int = 0  # the budgets of the largest heap of each kind
    host_bytes: int = 0


@dataclass(frozen=True)
class Device:
    """A Vulkan device. An engine's `device` lists only the features that the engine uses."""

    index: int
    name: str
    vendor: str
    type: str  # "discrete", "integrated", "virtual", "cpu" or "other"
    driver: str
    limits: Limits
    features: frozenset[str]
    uuid: str = ""
    hardware: Hardware = field(default=Hardware(), repr=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.type}, {self.driver})"

    @property
    def is_software(self) -> bool:
        return self.type == "cpu"

    @property
    def is_emulated(self) -> bool:
        return self.name.startswith(EMULATED_PREFIX)

    @property
    def mesa(self) -> int:
        """The major version of a driver from Mesa, else 0."""
        found = re.search(r"Mesa (\d+)", self.driver)
        return int(found[1]) if found else 0

    @property
    def largest_buffer(self) -> int:
        return self.limits.largest_buffer(self.features)

    def without(self, features: Iterable[str]) -> "Device":
        return replace(self, features=with_prerequisites(self.features.difference(features)))


def with_prerequisites(features: frozenset[str]) -> frozenset[str]:
    """Those of the features that lack none of theirs."""
    for feature, needed in _PREREQUISITES.items():
        if not needed <= features:
            features -= {feature}
    return features


def as_json(device: Device) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(device).items() if name != "hardware"}
    return fields | {"features": sorted(device.features)}


def disabled_features() -> frozenset[str]:
    """The features that `LAPILLI_DISABLE` names."""
    names = set(
        (settings.text("DISABLE") or "").lower().replace("-", "_").replace(",", " ").split()
    )
    unknown = names - {"all", *FEATURES}
    if unknown:
        raise ArgumentError(
            f"LAPILLI_DISABLE names {', '.join(sorted(unknown))}; "
            f"the features are {', '.join(FEATURES)}, or all"
        )
    return frozenset(FEATURES if "all" in names else names)
