"""The flash attention kernels for GPUs, and the tile sizes that suit a target and a call."""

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
_LARGEST_COOPERATIVE_HEAD, _LARGEST_DECODED_HEAD = 256, 512
_MOST_DECODED_ROWS, _DECODED_KEYS = 8, 64
_MOST_TILED_BYTES = 36 * 1024  # of shared memory
# q, k, v and any mask, each [batch, heads, length, head_dim]. Keys and values in q8_0 have the type
# int32 and the shape of their elements, which is enough to choose a kernel.
Operands = dict[str, Layout]


class Tiling(NamedTuple):
    """A kernel and its sizes, which `operands.glsl` has as specialization constants."""

    kernel: Kernel
    invocations: int
    rows: int  # the queries that an invocation works on
    queries: int  # of each head, in a workgroup's tile
    key_vec4s: int  # of a key, that are held at once
    value_vec4s: int  # in a workgroup's strip of the output's columns
    iterations_per_key: float  # of the shader's loops
    subgroup_size: int = 0
    # This may put copies in the operands' place, and returns further specialization constants.
    prepare: Callable[[Builder, "Tiling", Operands], dict[str, int]] | None = None
    defines: Mapping[str, str] = {}
    keys: int = 32  # in a block
    skips_blocks: bool = False  # that a mask hides
    heads: int = 1  # in a workgroup's tile
    reads_all_keys: bool = False  # and so cannot honour `key_lengths`
    oversubscription: int = 1  # how many times the target's `saturation` its splits aim for

    def count(self, operands: Operands) -> int:
        """Return the number of workgroups for each split of the keys."""
        batch, heads, queries, _ = operands["q"].shape
        strips = ceil_div(operands["v"].shape[-1], 4 * self.value_vec4s)
        return batch * heads // self.heads * ceil_div(queries, self.queries) * strips


@Overridable
def candidates(b: Builder, operands: Operands) -> dict[str, Tiling]:
    """Return the tilings that can run a call by name, the default first."""
    target = b.target

    def cheapest_first(tilings: dict[str, Tiling]) -> dict[str, Tiling]:
        def cost(name: str) -> float:
            tiling = tilings[name]
            return max(tiling.count(operands), target.saturation) * (tiling.queries + 32)

        return {name: tilings[name] for name in sorted(tilings, key=cost)}

    prefill = cheapest_first(_cooperative(target, operands))
    return _decode(target, operands) | prefill | cheapest_first(_tiled(target, operands))


def has_few_registers(target: Target) -> bool:
    """Whether kernels must take fewer rows to avoid spills, as on Intel's cards."""
    return target.registers <= 128 and target.lanes < 32


def team_lanes(target: Target) -> int:
    """Return the subgroup size if the teams of `team.glsl` can shuffle, and else 0."""
    return target.lanes if target.lanes >= 8 and "subgroup_shuffle" in target.features else 0


def _tiled(target: Target, operands: Operands) -> dict[str, Tiling]:
    """Return a tiling for each size of tile, with as much of a head as fits shared memory."""
    k, v = operands["k"], operands["v"]
    head_vec4s, output_vec4s = ceil_div(k.shape[-1], 4), ceil_div(v.shape[-1], 4)
    narrow = k.dtype.itemsize == v.dtype.itemsize == 2
    lanes = team_lanes(target)
    defines = {name: "1" for name, on in (("NARROW", narrow), ("SUBGROUP_SHUFFLE", lanes)) if on}
    tilings = {}
    for rows in (4, 2, 1):
        tile = rows * _INVOCATIONS // 8
        for most in (32, 16, 8):
            key_vec4s, value_vec4s = (min(aligned(n, 8), most) for n in (head_vec4s, output_vec4s))
            staged_bytes = max(key_vec4s, value_vec4s) * 33 * (8 if narrow else 16)
            shared_bytes = 16 * (key_vec4s * (tile + 1) + tile * 11) + staged_bytes
            if shared_bytes > min(target.limits.shared_bytes, _MOST_TILED_BYTES):
                continue
            scoring = ceil_div(head_vec4s, key_vec4s) * (2 * key_vec4s + 4)
            sizes = (rows, tile, key_vec4s, value_vec4s, (scoring + value_vec4s + 12) / 32, lanes)
            if rows * value_vec4s // 2 <= target.registers // 3:  # an invocation's accumulator
                tilings[f"tiled-{tile}"] = Tiling(
                    TILED, _INVOCATIONS, *sizes, defines=defines, skips_blocks=True
                )
            break
    return tilings


def _decode(target: Target, operands: Operands) -> dict[str, Tiling]:
    """Return the tiling for few queries, in which heads that share their keys share a workgroup."""
    q, k, v = (operands[name] for name in "qkv")
    _, heads, queries, head_dim = q.shape
    if queries > _MOST_DECODED_ROWS or head_dim > _LARGEST_DECODED_HEAD:
        return {}
    key_vec4s = aligned(head_dim, 64) // 4
    # In shared memory a row has its query, 9 vec4s for each 8 invocations, and a block's softmax.
    row_bytes = 16 * (key_vec4s + 9 * _INVOCATIONS // 8) + 5 * _DECODED_KEYS + 16
    rows = min(_MOST_DECODED_ROWS, (target.limits.shared_bytes - 4 * _DECODED_KEYS) // row_bytes)
    if has_few_registers(target):
        rows = min(rows, 4)
    tile_queries = ceil_div(queries, ceil_div(queries, rows))
    heads_per_key = math.gcd(heads // k.shape[1], heads // v.shape[1])
    tile_heads = max(n for n in range(1, rows // tile_queries + 1) if heads_per_key % n == 0)
    value_vec4s = min(max(power_of_two(ceil_div(v.shape[-1], 4)), 16), _INVOCATIONS)
    mask = operands.get("mask")

    def prepare(b: Builder, tiling: Tiling, operands: Operands) -> dict[str, int]:
        return {"KEYS_IN_VEC8S": _is_q8_0(k) or (k.dtype.itemsize == 2 and moves_in(VEC8, k))}

    tiling = Tiling(
        DECODE,
        _INVOCATIONS,
        rows=tile_heads * tile_queries,
        queries=tile_queries,
        key_vec4s=key_vec4s,
        value_vec4s=value_vec4s,
        iterations_per_key=1,
        prepare=prepare,
        keys=_DECODED_KEYS,
        skips_blocks=tile_heads == 1 or not (mask and mask.strides[1]),
        heads=tile_heads,
        oversubscription=2,  # its workgroups are small, and mostly wait for memory
    )
    return {"decode": tiling}


def _cooperative(target: Target, operands: Operands) -> dict[str, Tiling]:
    """Return a tiling for each size of tile, if matrix hardware can take the operands."""
    views, matrix = [operands[name] for name in "qkv"], matrix_constants(target)
    head_dim, value_dim = aligned(views[0].shape[-1], 16), aligned(views[2].shape[-1], 16)
    is_half = all(_is_q8_0(v) or (v.dtype == FLOAT16 and has_room(target, v)) for v in views)
    fits = is_half and head_dim <= _LARGEST_COOPERATIVE_HEAD
    if not (matrix and fits and "subgroup_shuffle" in target.features):
        return {}
    height, lanes, limits = matrix["MATRIX_M"], target.lanes, target.limits
    if 2 * height % lanes or "cooperative_attention" in target.avoided:
        return {}
    tilings = {}
    for tile in (128, 64, 32):
        invocations = tile // height * lanes
        staged_queries = tile if matrix["FEW_REGISTERS"] else 0
        # Other queries stay in registers, so a large head leaves fewer for the accumulator.
        for most in (64,) if staged_queries or head_dim > 128 else (128, 64):
            strip = aligned(ceil_div(value_dim, ceil_div(value_dim, most)), 16)
            shared_bytes = (32 + staged_queries) * (2 * head_dim + 16) + 84 * strip + 84 * tile + 16
            if shared_bytes <= limits.shared_bytes and invocations <= limits.invocations:
                sizes = (2 * height // lanes, tile, head_dim // 4, strip // 4, 1, lanes)
                tilings[f"cooperative-{tile}"] = Tiling(
                    COOPERATIVE, invocations, *sizes, _align_operands, skips_blocks=True
                )
                break
    return tilings


def _is_q8_0(view: Layout) -> bool:
    return view.dtype == INT32


def _align_operands(b: Builder, tiling: Tiling, operands: Operands) -> dict[str, int]:
    """Copy each operand that does not allow 16-byte loads."""
    b.declare(matrix_units=FLOAT16.name)
    for name in "qkv":
        view = operands[name]
        if not (moves_in(VEC8, view) or _is_q8_0(view)):
            operands[name] = strided.padded(b, view, aligned(view.shape[-1], VEC8), FLOAT16)
    return matrix_constants(b.target)
