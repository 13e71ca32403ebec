"""The attention kernels for GPUs, and which suits a target and a call best."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lapilli.base.integers import aligned, ceil_div, power_of_two
from lapilli.engine.dtypes import FLOAT16, INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.cooperative import VEC8, has_room, matrix_constants
from lapilli.ops.overrides import Overridable

TILED = Kernel("attention/tiled")
COOPERATIVE = Kernel("attention/cooperative")
DECODE = Kernel("attention/decode")
_INVOCATIONS = 128
_WIDEST = 256  # head that the cooperative kernel holds whole
_WIDEST_DECODED = 512
_DECODED_ROWS = 8
# q, k, v and any mask, each [batch, heads, length, width]. Keys and values in q8_0 have the type
# int32 and the shape of their elements, which is enough to choose a kernel.
Operands = dict[str, Layout]


class Tiling(NamedTuple):
    kernel: Kernel
    invocations: int
    rows: int  # queries per invocation
    queries: int  # per workgroup, of each head
    key_quads: int
    value_quads: int
    iterations_per_key: float  # of the shader's loops
    subgroup_size: int = 0
    # May put copies in the operands' place, and gives further specialization constants.
    prepare: Callable[[Builder, "Tiling", Operands], dict[str, int]] | None = None
    defines: Mapping[str, str] = {}
    keys: int = 32  # in a step
    skips: bool = False  # the steps that a mask hides
    fold: int = 1  # heads per workgroup
    reads_all_keys: bool = False  # and so cannot honour `key_lengths`

    def count(self, operands: Operands) -> int:
        batch, heads, queries, _ = operands["q"].shape
        strips = ceil_div(operands["v"].shape[-1], 4 * self.value_quads)
        return batch * heads // self.fold * ceil_div(queries, self.queries) * strips


@Overridable
def candidates(b: Builder, operands: Operands) -> dict[str, Tiling]:
    """By name, the default first."""
    target = b.target

    def ranked(found: dict[str, Tiling]) -> dict[str, Tiling]:
        def cost(name: str) -> float:
            return max(found[name].count(operands), target.saturation) * (found[name].queries + 32)

        return {name: found[name] for name in sorted(found, key=cost)}

    many = ranked(_cooperative(target, operands)) | ranked(_tiled(target, operands))
    return _decoding(target, operands) | many


def _tiled(target: Target, operands: Operands) -> dict[str, Tiling]:
    k, v = operands["k"], operands["v"]
    key_quads, value_quads = ceil_div(k.shape[-1], 4), ceil_div(v.shape[-1], 4)
    narrow = k.dtype.itemsize == v.dtype.itemsize == 2
    lanes = target.lanes if target.lanes >= 8 and "subgroup_shuffle" in target.features else 0
    defines = {name: "1" for name, on in (("NARROW", narrow), ("SUBGROUP_SHUFFLE", lanes)) if on}
    found = {}
    for rows in (4, 2, 1):
        tile = rows * _INVOCATIONS // 8
        for limit in (32, 16, 8):
            held, kept = min(aligned(key_quads, 8), limit), min(aligned(value_quads, 8), limit)
            staged = max(held, kept) * 33 * (8 if narrow else 16)
            if 16 * (held * (tile + 1) + tile * 11) + staged <= min(
                target.limits.shared_bytes, 36 * 1024
            ):
                iterations = (ceil_div(key_quads, held) * (2 * held + 4) + kept + 12) / 32
                shape = (rows, tile, held, kept, iterations, lanes)
                if rows * kept // 2 <= target.registers // 3:  # the sums of one invocation
                    found[f"tiled-{tile}"] = Tiling(
                        TILED, _INVOCATIONS, *shape, defines=defines, skips=True
                    )
                break
    return found


def _decoding(target: Target, operands: Operands) -> dict[str, Tiling]:
    q, k, v = (operands[name] for name in "qkv")
    _, heads, queries, width = q.shape
    # In shared memory each row has its query and a step's weights, beside 20 bytes an invocation.
    row_bytes = 4 * (aligned(width, 16) + _INVOCATIONS + 1)
    rows = min(_DECODED_ROWS, (target.limits.shared_bytes - 20 * _INVOCATIONS) // row_bytes)
    if queries > rows or width > _WIDEST_DECODED or "subgroup_arithmetic" not in target.features:
        return {}
    sharing = math.gcd(heads // k.shape[1], heads // v.shape[1])
    fold = max(n for n in range(1, rows // queries + 1) if sharing % n == 0)
    value_quads = min(max(power_of_two(ceil_div(v.shape[-1], 4)), 4), _INVOCATIONS)
    iterations = max(width, 4 * value_quads, 256) / 512
    shape = (fold * queries, queries, aligned(width, 16) // 4, value_quads, iterations)
    mask = operands.get("mask")
    skips = fold == 1 or not (mask and mask.strides[1])

    def prepare(b: Builder, tiling: Tiling, operands: Operands) -> dict[str, int]:
        return {"KEY_OCTETS": moves_in(VEC8, k) and width % 16 == 0, "FOLD": fold}

    tiling = Tiling(
        DECODE, _INVOCATIONS, *shape, prepare=prepare, keys=_INVOCATIONS, skips=skips, fold=fold
    )
    return {"decode": tiling}


def _cooperative(target: Target, operands: Operands) -> dict[str, Tiling]:
    views, matrix = [operands[name] for name in "qkv"], matrix_constants(target)
    width, values = aligned(views[0].shape[-1], 16), aligned(views[2].shape[-1], 16)
    fitting = all(_is_q8_0(v) or (v.dtype == FLOAT16 and has_room(target, v)) for v in views)
    if not (matrix and fitting and width <= _WIDEST and "subgroup_shuffle" in target.features):
        return {}
    height, lanes, limits = matrix["MATRIX_M"], target.lanes, target.limits
    if 2 * height % lanes or "cooperative_attention" in target.avoided:
        return {}
    found = {}
    for tile in (128, 64, 32):
        invocations = tile // height * lanes
        parked = tile if matrix["FEW_REGISTERS"] else 0  # queries that wait in shared memory
        # The others stay in registers, so a wide head leaves fewer for the sums.
        for most in (64,) if parked or width > 128 else (128, 64):
            strip = aligned(ceil_div(values, ceil_div(values, most)), 16)
            shared_bytes = (32 + parked) * (2 * width + 16) + 80 * strip + 84 * tile + 16
            if shared_bytes <= limits.shared_bytes and invocations <= limits.invocations:
                shape = (2 * height // lanes, tile, width // 4, strip // 4, 1, lanes)
                found[f"cooperative-{tile}"] = Tiling(
                    COOPERATIVE, invocations, *shape, _in_vec8s, skips=True
                )
                break
    return found


def _is_q8_0(view: Layout) -> bool:
    return view.dtype == INT32


def _in_vec8s(b: Builder, tiling: Tiling, operands: Operands) -> dict[str, int]:
    b.declare(matrix_units=FLOAT16.name)
    for name in "qkv":
        view = operands[name]
        if not (moves_in(VEC8, view) or _is_q8_0(view)):
            operands[name] = strided.padded(b, view, aligned(view.shape[-1], VEC8), FLOAT16)
    return matrix_constants(b.target)
