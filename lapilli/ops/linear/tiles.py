"""The GEMM kernels' shapes, and which suits a device and a problem best."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lapilli.engine.bindings.device import Device
from lapilli.engine.lowering.builder import aligned
from lapilli.engine.lowering.kernel import Kernel

REGISTER = Kernel("gemm/register", "software/gemm_register.comp")
PANEL = Kernel("gemm/panel", "software/gemm_panel.comp")
STRIPS = Kernel("gemm/strips", "software/gemm_strips.comp")
TILED = Kernel("gemm/tiled", "linear/tiled.comp")
VECTOR = Kernel("gemm/vector", "linear/vector.comp")
DOTS = Kernel("gemm/dots", "software/gemm_dots.comp")
COOPERATIVE = Kernel("gemm/cooperative", "linear/cooperative.comp")
VECTOR_ROWS = 8
# Workgroups that keep a device busy. Vulkan does not tell how many compute units there are.
_SATURATION = {"discrete": 128, "cpu": 4}
_OTHER_SATURATION = 32
# A software driver may take seconds over a kernel, so only products of many terms get special ones.
_PANEL_OFFERED, _LARGE = 2**19, 2**22
_PANEL_MESA = 26  # lavapipe 22.3 runs it seven times as slowly as the register kernel
_LONGEST_PANEL_SUM = 2**14  # lavapipe ends a shader's loops after 65,535 rounds in all
# Tile rows and columns, then an invocation's rows and quads of columns.
_SHARED_TILES = ((128, 128, 8, 2), (128, 64, 8, 1), (64, 64, 4, 1), (32, 32, 4, 1))


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    a_along_k: bool  # whether consecutive steps of k are neighbours in memory
    b_along_k: bool
    float16: bool  # both operands
    by_row: bool  # a has the weights, as in a convolution
    addressable: bool = False  # both are float32 matrices with contiguous rows

    @property
    def terms(self) -> int:
        return self.batches * self.m * self.n * self.k


@dataclass(frozen=True)
class Tiling:
    name: str
    kernel: Kernel
    rows: int
    columns: int
    invocations: int
    constants: Mapping[str, int] = field(default_factory=dict)
    defines: Mapping[str, str] = field(default_factory=dict)
    subgroup_size: int = 0
    split_at: int = 32  # a sum is cut at multiples of this

    def count(self, problem: Problem) -> int:
        return problem.batches * -(-problem.m // self.rows) * -(-problem.n // self.columns)


def saturation(device: Device) -> int:
    return _SATURATION.get(device.type, _OTHER_SATURATION)


def shuffle_lanes(device: Device) -> int:
    """The subgroup size where a kernel can count on it and shuffle within it, else 0."""
    least, most = device.limits.subgroup_sizes
    fixed = device.is_software and least == most and "subgroup_shuffle" in device.features
    return most if fixed and 4 <= most <= 16 else 0


def address_lanes(device: Device) -> int:
    """The subgroup size for a kernel that reads as `addresses.glsl` does, or 0 if none may."""
    return shuffle_lanes(device) if "buffer_addresses" in device.features else 0


@functools.cache
def few_vector_registers() -> bool:
    """Whether this processor, which runs any software driver, has 16 vector registers, not 32."""
    show_config: Any = np.show_config  # NumPy 1's stubs lack `mode`
    extensions = show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return not found & {"AVX512_SKX", "X86_V4", "ASIMD"}


def tilings(device: Device, problem: Problem) -> list[Tiling]:
    """The candidates, the default first."""
    vector = _vector(device, problem) if problem.m <= VECTOR_ROWS else []
    register = _register(device, problem)
    shared = _cooperative(device, problem) + _tiled(device, problem)
    if vector:
        return [*_dots(device, problem), *vector, shared[-1]]
    if not device.is_software:
        return shared + register
    panels = _panels(device, problem)
    large = problem.terms >= _LARGE and (problem.by_row or problem.m >= 32)
    return (panels + register if large and few_vector_registers() else register + panels) + shared


def _vector(device: Device, problem: Problem) -> list[Tiling]:
    teams = [1, 64]
    if problem.b_along_k and problem.k >= 64 and not device.is_software:
        teams = [64, 16, 1] if problem.k >= 1024 else [16, 64, 1]
    size = (shuffle_lanes(device) or 8) if device.is_software else 64
    rows = 1 << (problem.m - 1).bit_length()
    return [
        Tiling(f"vector-{t}", VECTOR, rows, 4 * max(size, t) // t, max(size, t), {"TEAM": t})
        for t in teams
    ]


def _dots(device: Device, problem: Problem) -> list[Tiling]:
    lanes = address_lanes(device)
    if not (lanes and problem.addressable) or problem.m > 2 or problem.k < 64 or problem.k % lanes:
        return []
    depth = math.gcd(problem.k // lanes, 16)
    return [Tiling("dots", DOTS, problem.m, 4, lanes, {"DEPTH": depth}, split_at=depth * lanes)]


def _register(device: Device, problem: Problem) -> list[Tiling]:
    lanes = shuffle_lanes(device)
    if not lanes:
        size = 8 if device.is_software else 32
        return [Tiling("register-8x4", REGISTER, 8, 4 * size, size)]
    large = problem.terms >= _LARGE

    def fitted(most: int) -> int:
        """Rows that share m out evenly, where that gains enough to compile another kernel."""
        even = -(-problem.m // -(-problem.m // most))
        return aligned(even, 4) if large and problem.m <= 4 * most else most

    shapes = dict.fromkeys((fitted(rows), n) for rows, n in ((16, 4), (32, 4), (64, 4), (32, 8)))
    defines = {"SUBGROUP_SHUFFLE": "1"}
    found = [
        Tiling(f"register-{rows}x{columns}", REGISTER, rows, columns * lanes, lanes, {}, defines)
        for rows, columns in shapes
    ]

    def cost(tiling: Tiling) -> float:
        # One load of a vector takes a software driver about as long as 20 multiply-adds.
        loads = (aligned(tiling.rows, lanes) + tiling.columns) / lanes
        sums = tiling.rows * tiling.columns / lanes
        spills = 1.6 if sums > 64 and few_vector_registers() else 1
        return max(tiling.count(problem), 2) * (20 * loads + sums) * spills

    return sorted(found, key=cost)[: 4 if large else 1]


def _panels(device: Device, problem: Problem) -> list[Tiling]:
    lanes = shuffle_lanes(device)
    held, streamed = (problem.m, problem.n) if problem.by_row else (problem.n, problem.m)
    if device.mesa < _PANEL_MESA or not lanes or (problem.by_row and held % 4):
        return []
    width = 8 * lanes
    fills = held >= 0.5 * width and streamed >= 16 and 32 <= problem.k <= _LONGEST_PANEL_SUM
    if not fills or problem.terms < _PANEL_OFFERED:
        return []
    length = min(device.limits.shared_bytes // (4 * width), 128)
    rows, columns = (width, length) if problem.by_row else (length, width)
    return [Tiling("panel", PANEL, rows, columns, lanes, {"HOLD_A": problem.by_row})]


def _staging(problem: Problem) -> dict[str, int]:
    return {"A_ALONG_K": problem.a_along_k, "B_ALONG_K": problem.b_along_k}


def _ranked(found: list[Tiling], device: Device, problem: Problem) -> list[Tiling]:
    """Large tiles reuse operands best, but pad more and may leave compute units idle."""

    def cost(tiling: Tiling) -> float:
        step = tiling.rows * tiling.columns + 32 * (tiling.rows + tiling.columns)
        return max(tiling.count(problem), saturation(device)) * step

    ranked = sorted(found, key=cost)
    return [tiling for tiling in ranked if cost(tiling) <= 4 * cost(ranked[0])]


def _tiled(device: Device, problem: Problem) -> list[Tiling]:
    found = []
    for rows, columns, own_rows, own_quads in _SHARED_TILES:
        invocations = rows // own_rows * (columns // (4 * own_quads))
        shared_bytes = 64 * (rows + columns + 12)
        # 64 sums take 136 registers. Intel has 128, as has RDNA 3 under Mesa 22, and on AMD's GCN
        # they would leave one subgroup per SIMD.
        roomy = own_rows * own_quads < 16 or device.vendor not in ("AMD", "Intel")
        limits = device.limits
        if roomy and invocations <= limits.invocations and shared_bytes <= limits.shared_bytes:
            constants = {"ROWS": own_rows, "COLUMN_QUADS": own_quads, **_staging(problem)}
            name = f"tiled-{rows}x{columns}"
            found.append(Tiling(name, TILED, rows, columns, invocations, constants))
    return _ranked(found, device, problem)


def _cooperative(device: Device, problem: Problem) -> list[Tiling]:
    shapes = [
        (m, n, k)
        for m, n, k in device.limits.cooperative_shapes
        if 32 % m == 0 and 32 % n == 0 and 32 % k == 0 and n % 4 == 0
    ]
    if not (problem.float16 and shapes and "cooperative_matrix" in device.features):
        return []
    m, n, k = shapes[0]
    least, most = device.limits.subgroup_sizes
    # Intel's matrix engines work at their narrowest subgroup, the others' at 32 lanes.
    lanes = least if device.vendor == "Intel" else min(max(32, least), most)
    constants = {"MATRIX_M": m, "MATRIX_N": n, "MATRIX_K": k, **_staging(problem)}
    found = [
        Tiling(f"cooperative-{side}", COOPERATIVE, side, side, 4 * lanes, constants, {}, lanes)
        for side in (128, 64, 32)
        if side // 2 % max(m, n) == 0
        and (side * side <= 512 * lanes or device.is_software)  # a lane's registers hold 128 sums
        and 160 * side + 16 * m * n <= device.limits.shared_bytes
    ]
    return _ranked(found, device, problem)
