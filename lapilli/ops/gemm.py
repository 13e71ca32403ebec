"""The GEMM family's lowering: behind `linear`, its gradients, `matmul` and `conv2d`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lapilli.engine.builder import Builder, aligned, moves_in_quads
from lapilli.engine.dtypes import FLOAT16
from lapilli.engine.kernel import Kernel
from lapilli.engine.layout import Layout
from lapilli.ops import strided
from lapilli.ops.activations import ACTIVATIONS
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.gemm_tiles import PANEL, REGISTER, Problem, Tiling, saturation, tilings

MERGE = Kernel("gemm/merge")
_LONGEST_LOOP = 2**17  # steps of k; lavapipe ends a shader's loops after 65,535 rounds in all
_SHORTEST_SPLIT = 256


@dataclass(frozen=True)
class Epilogue:
    """y = activation(product * scale + bias + residual).

    `bias` and `scale` have a value for each output feature or channel; `residual` has y's shape.
    """

    bias: Layout | None = None
    scale: Layout | None = None
    residual: Layout | None = None
    activation: str | None = None

    def contiguous(self, b: Builder) -> "Epilogue":
        """The same values as contiguous vectors."""
        views = (strided.flat(b, view) for view in (self.bias, self.scale, self.residual))
        bias, scale, residual = views
        return Epilogue(bias, scale, residual, self.activation)

    def like(self, y: Layout, start: int) -> "Epilogue":
        """With the contiguous residual viewed as `y` views an output that begins at `start`."""
        if self.residual is None:
            return self
        offset = self.residual.offset + y.offset - start
        view = self.residual._replace(shape=y.shape, strides=y.strides, offset=offset)
        return replace(self, residual=view)

    def features(self, start: int, count: int) -> "Epilogue":
        bias, scale = (view and view.narrow(0, start, count) for view in (self.bias, self.scale))
        return replace(self, bias=bias, scale=scale)

    def buffers(self) -> dict[str, Layout | None]:
        return {"bias": self.bias, "scale": self.scale, "residual": self.residual}

    def results_along(self, y: Layout, axis: int) -> dict[str, Layout | None]:
        """The buffers and y, for a kernel whose quads of y and the residual run along `axis`."""
        residual = self.residual and self.residual.move_last(axis)
        return {**self.buffers(), "y": y.move_last(axis), "residual": residual}

    def constants(self, by_row: bool) -> dict[str, int]:
        per_row = by_row and (self.bias or self.scale) is not None
        return {"ACTIVATION": ACTIVATIONS.index(self.activation), "BY_ROW": per_row}


PLAIN = Epilogue()


class Window(NamedTuple):
    """Makes the right operand an image, as `gemm/operands.glsl` describes."""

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
    key: str = "gemm",
) -> None:
    """y[p, q, i, j] = the sum over k of left[p, q, i, k] * right[p, q, j, k], then the epilogue.

    The residual must have y's strides. With a window, `right` is [p, q, height, width, channels].
    `key` names this product's choices.
    """
    if not y.size:
        return
    (outer, inner, m, n), k = y.shape, left.shape[-1]
    if k == 0:
        _merge(b, b.temporary((0,)), 0, y, epilogue, by_row)
        return
    float16 = left.dtype == right.dtype == FLOAT16
    along_k = (left.strides[-1] == 1, right.strides[-1] == 1)
    problem = Problem(outer * inner, m, n, k, *along_k, float16, by_row)
    candidates = {tiling.name: tiling for tiling in tilings(b.device, problem)}
    tiling = candidates[b.choose(key, list(candidates))]
    k_per_split = aligned(-(-k // _splits(b, key, problem, tiling)), 32)
    splits = -(-k // k_per_split)

    target = y if splits == 1 else b.temporary((splits, *y.shape))
    finish = epilogue if splits == 1 else PLAIN
    results = {"y": target, **finish.buffers()}
    whole_quads = right.shape[-1] % 4 == 0
    if tiling.kernel is PANEL and by_row:
        left = _in_quads(b, left)
        results = finish.results_along(target, -2)
    elif tiling.kernel is PANEL:
        right = _in_quads(b, right)
    along_n = tiling.kernel is REGISTER and not window and moves_in_quads(right.move_last(-2))
    push = {"m": m, "n": n, "k": k, "k_per_split": k_per_split, "splits": splits}
    push |= {"inner_batches": inner, "y_split": y.size, **_strides("a", left.strides)}
    push |= _strides("b", right.strides[:2] + right.strides[-2:]) | _strides("y", target.strides)
    constants = {"GROUP_SIZE": tiling.invocations, "TILE_M": tiling.rows, "TILE_N": tiling.columns}
    constants |= {"WHOLE_QUADS": whole_quads, **finish.constants(by_row)}
    if along_n:
        right, constants["B_ALONG_N"] = right.move_last(-2), True
    b.dispatch(
        tiling.kernel,
        tiling.count(problem) * splits,
        {"a": left, "b": right, **results},
        push | dict(window.push if window else {}),
        constants | dict(tiling.constants) | dict(window.constants if window else {}),
        defines=tiling.defines,
        flops=2.0 * y.size * k,
        subgroup_size=tiling.subgroup_size,
    )
    if splits > 1:
        _merge(b, target, splits, y, epilogue, by_row)


def _in_quads(b: Builder, view: Layout) -> Layout:
    """The operand with rows of contiguous, aligned quads: if need be a copy, ending in zeros."""
    if moves_in_quads(view):
        return view
    *outer, k = view.shape
    distinct = view.select(tuple(slice(None if stride else 1) for stride in view.strides[:-1]))
    padded = b.temporary((*distinct.shape[:-1], aligned(k, 4)), view.dtype)
    strided.copy_padded(b, distinct, padded)
    return padded.broadcast_to((*outer, aligned(k, 4)))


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
