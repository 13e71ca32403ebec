"""Devices that we do not have, as lowerings see them, and what a SPIR-V module needs of one.

The cards' limits are the lowest of recent drivers in Khronos's Vulkan-Profiles; none was measured.
"""

import functools
import math
import operator
from dataclasses import replace

import numpy as np

from lapilli import Device
from lapilli.engine.bindings.device import FEATURES, Limits

LEAST = Device(0, "least Vulkan", "none", "other", "", Limits(), frozenset())


def _card(name, vendor, kind, shared_kib, range_gib, push, alignment, subgroups, matrix=None):
    limits = Limits(
        invocations=1024,
        shared_bytes=shared_kib * 1024,
        push_bytes=push,
        storage_range=range_gib * 2**30 - 16,
        offset_alignment=max(16, alignment),
        allocation_bytes=2**31,
        subgroup_size=subgroups[1],
        subgroup_sizes=subgroups,
        cooperative_shapes=(matrix,) if matrix else (),
    )
    device = Device(0, name, vendor, kind, "", limits, frozenset(FEATURES))
    return device.without(["buffer_addresses", *([] if matrix else ["cooperative_matrix"])])


CARDS = [
    _card("NVIDIA", "NVIDIA", "discrete", 48, 4, 256, 16, (32, 32), (16, 16, 16)),
    _card("AMD on Windows", "AMD", "discrete", 32, 4, 128, 4, (32, 64), (16, 16, 16)),
    _card("AMD on RADV", "AMD", "discrete", 64, 4, 256, 4, (32, 64)),
    _card("Intel on Windows", "Intel", "discrete", 32, 1, 256, 64, (8, 32), (8, 8, 16)),
    _card("Intel on Mesa", "Intel", "integrated", 48, 1, 128, 4, (8, 32)),
    _card("Apple", "Apple", "integrated", 32, 4, 4096, 16, (4, 32)),
]


def posing(host, profile):
    """`profile`, cut down to what `host` can run. Its subgroups are the host's, in the end."""
    ours, theirs = host.limits, profile.limits
    least, most = theirs.subgroup_sizes
    sizes = min(least, ours.subgroup_sizes[0]), max(most, ours.subgroup_sizes[1])
    limits = replace(
        ours,
        invocations=min(ours.invocations, theirs.invocations),
        shared_bytes=min(ours.shared_bytes, theirs.shared_bytes),
        push_bytes=min(ours.push_bytes, theirs.push_bytes),
        subgroup_sizes=ours.subgroup_sizes if least == most else sizes,
    )
    lacking = {*FEATURES} - host.features | {"cooperative_matrix"}
    return replace(profile, limits=limits).without(lacking)


# The numbers below are those of the SPIR-V specification.
_FEATURE_OF_CAPABILITY = {
    1: None,  # Shader
    9: "float16",
    11: "int64",
    61: None,  # GroupNonUniform, which Vulkan 1.1 guarantees
    63: "subgroup_arithmetic",
    65: "subgroup_shuffle",
    4433: "storage16",
    5345: "cooperative_matrix",  # VulkanMemoryModel
    5346: "cooperative_matrix",  # VulkanMemoryModelDeviceScope
    5347: "buffer_addresses",
    6022: "cooperative_matrix",
}
_OPERATIONS = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    137: operator.mod,
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: operator.lshift,
    197: operator.or_,
    199: operator.and_,
}


class Module:
    """The features that a module uses, and its shared memory under given constants."""

    def __init__(self, spirv):
        words, at = np.frombuffer(spirv, np.uint32).tolist(), 5
        self.features, self._shared, self._spec_ids, self._declared = set(), [], {}, {}
        while (code := words[at] & 0xFFFF) != 54:  # declarations end at the first function
            operands, at = words[at + 1 : at + (words[at] >> 16)], at + (words[at] >> 16)
            match code, operands:
                case 17, [capability]:
                    self.features |= {_FEATURE_OF_CAPABILITY[capability]} - {None}
                case 71, [target, 1, number]:
                    self._spec_ids[target] = number
                case 59, [pointer, _, 4, *_]:
                    self._shared.append(pointer)
                case _, [result, *rest] if 19 <= code <= 39:  # a type
                    self._declared[result] = code, rest
                case _, [_, result, *rest] if 41 <= code <= 52:  # a constant
                    self._declared[result] = code, rest

    def shared_bytes(self, constants):
        @functools.cache
        def value(result):
            if result in self._spec_ids:
                return constants[self._spec_ids[result]]
            match self._declared[result]:
                case 41 | 42 as code, _:
                    return code == 41
                case 43, [number]:
                    return number
                case 52, [operation, *operands]:
                    return int(_OPERATIONS[operation](*map(value, operands))) & 0xFFFFFFFF
            raise NotImplementedError(self._declared[result])

        def size(result):
            match self._declared[result]:
                case 20, _:
                    return 4
                case 21 | 22, [bits, *_]:
                    return bits // 8
                case 23, [element, count]:
                    return size(element) * 2 ** math.ceil(math.log2(count))
                case 28, [element, length]:
                    return size(element) * value(length)
                case 32, [_, pointee]:
                    return size(pointee)
            raise NotImplementedError(self._declared[result])

        return sum(map(size, self._shared))
