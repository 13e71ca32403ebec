"""The GEMM family's lowering: behind `linear`, its gradients, `matmul` and `conv2d`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lapilli.engine.dtypes import FLOAT16
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, aligned, moves_in_quads
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.epilogue import PLAIN, Epilogue
from lapilli.ops.linear.tiles import PANEL, REGISTER, STRIPS, Problem, Tiling, saturation, tilings
from lapilli.ops.software import strips

MERGE = Kernel("gemm/merge", "linear/merge.comp")
_LONGEST_LOOP = 2**17  # steps of k; lavapipe ends a shader's loops after 65,535 rounds in all
_SHORTEST_SPLIT = 256


class Window(NamedTuple):
    """Makes the right operand an image, as `linear/operands.glsl` describes."""

    push: Mapping[str, int]
    constants: Mapping[str, int]


def gemm(
    b: Builder,
    left: Layout,
    right: Layout,
    y: Layout,
    epilogue: Epilogue = PLAIN,
    *,
    by_row: bool = False,
    window: Window | None = None,
    keep: bool = False,
    key: str = "gemm",
) -> None:
    """y[p, q, i, j] = the sum over k of left[p, q, i, k] * right[p, q, j, k], then the epilogue.

    The residual must have y's strides. With a window, `right` is [p, q, height, width, channels].
    With `keep`, `right` is a weight whose repack is worth keeping. `key` names the choices.
    """
    if not y.size:
        return
    (outer, inner, m, n), k = y.shape, left.shape[-1]
    if k == 0:
        _merge(b, b.temporary((0,)), 0, y, epilogue, by_row)
        return
    float16 = left.dtype == right.dtype == FLOAT16
    along_k = (left.strides[-1] == 1, right.strides[-1] == 1)
    addressable = window is None and all(map(strided.is_addressable, (left, right)))
    problem = Problem(outer * inner, m, n, k, *along_k, float16, by_row, addressable)
    found = tilings(b.device, problem)
    if window is None:
        found = strips.among(found, b.device, problem, left, right, keep and b.keeps(right))
    candidates = {tiling.name: tiling for tiling in found}
    tiling = candidates[b.choose(key, list(candidates))]
    k_per_split = aligned(-(-k // _splits(b, key, problem, tiling)), tiling.split_at)
    splits = -(-k // k_per_split)

    target = y if splits == 1 else b.temporary((splits, *y.shape))
    finish = epilogue if splits == 1 else PLAIN
    push = {"m": m, "n": n, "k": k, "k_per_split": k_per_split, "splits": splits}
    push |= {"inner_batches": inner, "y_split": y.size, **_strides("y", target.strides)}
    if tiling.kernel is STRIPS:
        strips.product(b, tiling, left, right, target, finish, push, by_row=by_row, keep=keep)
    else:
        _in_tiles(b, problem, tiling, left, right, target, finish, push, window)
    if splits > 1:
        _merge(b, target, splits, y, epilogue, by_row)


def _in_tiles(
    b: Builder,
    problem: Problem,
    tiling: Tiling,
    left: Layout,
    right: Layout,
    y: Layout,
    epilogue: Epilogue,
    push: dict[str, int],
    window: Window | None,
) -> None:
    """Dispatch one of the kernels that are written on `linear/operands.glsl`."""
    results = {"y": y, **epilogue.buffers()}
    whole_quads = right.shape[-1] % 4 == 0
    if tiling.kernel is PANEL and problem.by_row:
        left = _in_quads(b, left)
        results = epilogue.results_along(y, -2)
    elif tiling.kernel is PANEL:
        right = _in_quads(b, right)
    along_n = tiling.kernel is REGISTER and not window and moves_in_quads(right.move_last(-2))
    push = push | _strides("a", left.strides)
    push |= _strides("b", right.strides[:2] + right.strides[-2:])
    constants = {"GROUP_SIZE": tiling.invocations, "TILE_M": tiling.rows, "TILE_N": tiling.columns}
    constants |= {"WHOLE_QUADS": whole_quads, **epilogue.constants(problem.by_row)}
    if along_n:
        right, constants["B_ALONG_N"] = right.move_last(-2), True
    b.dispatch(
        tiling.kernel,
        tiling.count(problem) * push["splits"],
        {"a": left, "b": right, **results},
        push | dict(window.push if window else {}),
        constants | dict(tiling.constants) | dict(window.constants if window else {}),
        defines=tiling.defines,
        flops=2.0 * problem.terms,
        subgroup_size=tiling.subgroup_size,
    )


def _in_quads(b: Builder, view: Layout) -> Layout:
    """The operand with rows of contiguous, aligned quads: if need be a copy, ending in zeros."""
    if moves_in_quads(view):
        return view
    return strided.padded(b, view, aligned(view.shape[-1], 4), view.dtype)


def _strides(name: str, strides: tuple[int, ...]) -> dict[str, int]:
    axes = ("outer", "inner", "row", "step")
    return {f"{name}_{axis}": stride for axis, stride in zip(axes, strides[-4:], strict=True)}


def _splits(b: Builder, key: str, problem: Problem, tiling: Tiling) -> int:
    """Into how many runs to cut the sum: to bound its error, and to fill the device."""
    room = b.device.limits.storage_range // (4 * problem.batches * problem.m * problem.n)
    needed = max(min(-(-problem.k // LONGEST_CHAIN), room), -(-problem.k // _LONGEST_LOOP))
    useful = min(2 * saturation(b.device) // tiling.count(problem), problem.k // _SHORTEST_SPLIT)
    useful = min(useful, room, 64)
    if useful <= needed:
        return needed
    starved = 2 * tiling.count(problem) <= saturation(b.device) and problem.k >= 1024
    options = ["many", "few"] if starved else ["few", "many"]
    return useful if b.choose(f"{key}-splits", options) == "many" else needed


def _merge(
    b: Builder, partial: Layout, splits: int, y: Layout, epilogue: Epilogue, by_row: bool
) -> None:
    _, inner, m, n = y.shape
    quads, size = math.prod(y.shape[:-1]) * -(-n // 4), b.group_size()
    push = {"quads": quads, "m": m, "n": n, "splits": splits, "split_size": y.size}
    b.dispatch(
        MERGE,
        -(-quads // size),
        {"partial": partial, "y": y, **epilogue.buffers()},
        {**push, "inner_batches": inner, **_strides("y", y.strides)},
        {"GROUP_SIZE": size, **epilogue.constants(by_row)},
    )
