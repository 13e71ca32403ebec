"""The lowering of `expert_linear` and `expert_glu`, and of their inputs' gradient.

A pair is a token with one of its experts. For a few tokens, one matrix-vector kernel follows each
pair's index. Otherwise the pairs are sorted by expert into tiles, the ordinary GEMM kernels compute
those, and a last kernel applies biases, the activation and the scores. The host reads nothing, so
there are workgroups for as many tiles as any routing could need, and the spare ones end at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.dtypes import INT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.runtime.reports import fault_code
from lapilli.ops.bounds import LONGEST_CHAIN
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS
from lapilli.ops.index.gather import entry_ranges
from lapilli.ops.linear import gemm as dense
from lapilli.ops.linear.tiling import Product, Tiling
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import gemm as quantized
from lapilli.ops.quantized import integer_matvec, transposed
from lapilli.ops.quantized.formats import GROUP

GLU, LINEAR = Kernel("experts/glu"), Kernel("experts/linear")
GROUP_PAIRS, FINISH = Kernel("experts/group"), Kernel("experts/finish")
_MOST_PAIRS = 2**16  # that one workgroup sorts


class _Stack(NamedTuple):
    weight: Layout  # [experts, out, in], or [experts, out, words]
    format: str  # empty for floats
    bias: Layout | None


@dataclass(frozen=True)
class _Call:
    """Either op's operands. The constants are those of `experts/epilogue.glsl`."""

    x: Layout
    stacks: tuple[_Stack, ...]  # one, or the gate and up
    indices: Layout
    y: Layout
    constants: Mapping[str, int]
    round_inputs: bool
    fault: Layout
    scores: Layout | None = None
    residual: Layout | None = None
    limit: float = 0.0
    alpha: float = 0.0
    is_transposed: bool = False  # x is a gradient, and the sum runs over a quantised stack's rows

    @property
    def experts(self) -> int:
        return self.stacks[0].weight.shape[0]

    @property
    def pairs(self) -> int:
        return self.indices.size

    @property
    def n(self) -> int:
        return self.y.shape[-1]

    @property
    def k(self) -> int:
        return self.x.shape[-1]

    def tokens(self, start: int, count: int) -> "_Call":
        """Return the same call for a run of its tokens."""
        x, indices, y = (view.narrow(0, start, count) for view in (self.x, self.indices, self.y))
        scores, residual = (v and v.narrow(0, start, count) for v in (self.scores, self.residual))
        return replace(self, x=x, indices=indices, y=y, scores=scores, residual=residual)


def pair_push(indices: Layout, experts: int) -> dict[str, int]:
    """Return the push constants of `experts/pairs.glsl`."""
    row, step = indices.strides
    counts = {"top_k": indices.shape[1], "num_experts": experts}
    return {**counts, "indices_row": row, "indices_step": step}


def lower_linear(
    b: Builder,
    x: Layout,
    weight: Layout,
    indices: Layout,
    bias: Layout | None,
    scores: Layout | None,
    residual: Layout | None,
    y: Layout,
    *,
    formats: tuple[str, ...],
    sigmoid_scores: bool,
    round_inputs: bool = False,
) -> None:
    stacks = (_stack(b, weight, formats[0], bias),)
    scores, residual = (view and strided.contiguous(b, view) for view in (scores, residual))
    constants = {"SIGMOID_SCORES": sigmoid_scores}
    _lower(b, _Call(x, stacks, indices, y, constants, round_inputs, b.fault(), scores, residual))


def lower_glu(
    b: Builder,
    x: Layout,
    gate: Layout,
    up: Layout,
    indices: Layout,
    gate_bias: Layout | None,
    up_bias: Layout | None,
    y: Layout,
    *,
    formats: tuple[str, ...],
    activation: str,
    limit: float | None = None,
    alpha: float = 0.0,
    round_inputs: bool = False,
) -> None:
    stacks = (_stack(b, gate, formats[0], gate_bias), _stack(b, up, formats[1], up_bias))
    constants = {"ACTIVATION": ACTIVATIONS.index(activation), "CLAMPED": limit is not None}
    call = _Call(x, stacks, indices, y, constants, round_inputs, b.fault())
    _lower(b, replace(call, limit=limit or 0.0, alpha=alpha))


def lower_input_gradient(
    b: Builder,
    grad: Layout,
    words: Layout,
    indices: Layout,
    y: Layout,
    *,
    format: str,
    width: int,
    round_inputs: bool = False,
) -> None:
    stacks = (_stack(b, words, format, None),)
    _in_groups(b, _Call(grad, stacks, indices, y, {}, round_inputs, b.fault(), is_transposed=True))


def _stack(b: Builder, weight: Layout, format: str, bias: Layout | None) -> _Stack:
    if format and not moves_in(4, weight):
        weight = strided.padded(b, weight, weight.shape[-1], weight.dtype)
    return _Stack(weight, format, bias and strided.contiguous(b, bias))


def _lower(b: Builder, call: _Call) -> None:
    tokens, top_k = call.indices.shape
    is_readable = call.k % GROUP == 0 and all(
        b.fits(stack.weight) and (stack.format or moves_in(8, stack.weight))
        for stack in call.stacks
    )
    # Until there are more pairs than experts, few tokens share one, and grouping saves little.
    if is_readable and (tokens <= dense.VECTOR_ROWS or call.pairs <= call.experts):
        segments = top_k if call.scores else 1
        tilings = [*_integer_forms(b, call, segments), *matvec_forms(b, segments * call.k)]
        forms = {tiling.name: tiling for tiling in tilings}
        name = b.choose("experts", [*forms, "grouped"])
        if name in forms:
            _by_pairs(b, call, forms[name])
            return
    _in_groups(b, call)


def _in_groups(b: Builder, call: _Call) -> None:
    """Lower a call by grouped GEMMs, for as many tokens at a time as their buffers allow."""
    tokens, top_k = call.indices.shape
    splits = ceil_div(call.k, LONGEST_CHAIN)
    widest = max(call.k, len(call.stacks) * splits * call.n)
    most_pairs = min(b.target.limits.storage_range // (8 * widest), _MOST_PAIRS)
    step = max(most_pairs // top_k, 1)
    for start in range(0, tokens, step):
        _grouped(b, call.tokens(start, min(step, tokens - start)), splits)


@Overridable
def matvec_forms(b: Builder, length: int) -> list[Tiling]:
    """Return the forms of the one-dispatch kernels for a sum of this length, the default first."""
    return quantized.matvec_tilings(b, 1, length)


def _integer_forms(b: Builder, call: _Call, segments: int) -> list[Tiling]:
    """Return the forms with integer dot products. Their workgroups always round x themselves."""
    if not call.round_inputs:
        return []
    formats, sizes = [stack.format for stack in call.stacks], {"k": call.k, "n": call.y.size}
    tilings = integer_matvec.tilings(b, LINEAR, formats, m=1, **sizes, segments=segments)
    return [tiling for tiling in tilings if not integer_matvec.is_prerounded(tiling)]


def _by_pairs(b: Builder, call: _Call, tiling: Tiling) -> None:
    x, is_gated = quantized.in_vec4s(b, call.x), len(call.stacks) == 2
    buffers: dict[str, Layout | None] = {"x": x, "indices": call.indices}
    buffers |= {"y": call.y, "fault": call.fault}
    push: dict[str, float] = {"n": call.n, "k": call.k, "fault_code": fault_code(b.name)}
    push |= {"x_row": x.strides[0], "x_slot": x.strides[1] if x.ndim == 3 else 0}
    integer_matvec.declare(b, tiling)
    tiling = quantized.for_formats(b, tiling, *(stack.format for stack in call.stacks))
    constants = {"GROUP_SIZE": tiling.invocations, **tiling.constants, **call.constants}
    names = (("weight", "bias"), ("up", "up_bias"))
    for stack, (weight, bias) in zip(call.stacks, names, strict=False):
        buffers |= {weight: stack.weight, bias: stack.bias}
        push[f"{weight}_expert"], push[f"{weight}_row"], _ = stack.weight.strides
    if is_gated:
        push |= {"limit": call.limit, "alpha": call.alpha}
    else:
        buffers |= {"scores": call.scores, "residual": call.residual}
    b.dispatch(
        GLU if is_gated else LINEAR,
        call.y.size // call.n * ceil_div(call.n, tiling.columns),
        buffers,
        {**push, **pair_push(call.indices, call.experts)},
        constants,
        defines=tiling.defines,
        flops=2.0 * len(call.stacks) * call.pairs * call.n * call.k,
        subgroup_size=tiling.subgroup_size,
    )


def _grouped(b: Builder, call: _Call, splits: int) -> None:
    x = strided.contiguous(b, call.x).view(1, 1, call.x.size // call.k, call.k)
    k_per_split = aligned(ceil_div(call.k, splits), 512)  # a multiple of every kernel's step
    sums = b.temporary((len(call.stacks), ceil_div(call.k, k_per_split), 1, 1, call.pairs, call.n))
    # A stack that no binding can reach is taken in ranges of experts, each with its own table.
    stacks = [stack.weight.select(None) for stack in call.stacks]
    ranges = entry_ranges(b, max(stacks, key=lambda w: w.byte_span[1] - w.byte_span[0]), 0)
    most = max(count for _, count in ranges)
    whole = Product(x, stacks[0], sums.select(0), round_inputs=call.round_inputs)
    if call.is_transposed:
        whole = transposed.with_scaled_left(b, whole)
    tilings = _tilings(b, call, whole, [weight.narrow(1, 0, most) for weight in stacks])
    left = tilings[0].convert_left(b, tilings[0], whole)
    for first, count in ranges:
        table = _tile_table(b, call, tilings[0].rows, first, count)
        for which, (weight, tiling) in enumerate(zip(stacks, tilings, strict=True)):
            right = weight.narrow(1, first, count)
            product = replace(whole, left=left, right=right, y=sums.select(which), tile_table=table)
            constants = {**tiling.constants, "PAIRS_PER_ROW": call.pairs // x.shape[2]}
            dense.launch(b, replace(tiling, constants=constants), product, call.k, k_per_split)
    _finish(b, call, sums)


def _tilings(b: Builder, call: _Call, whole: Product, weights: list[Layout]) -> list[Tiling]:
    """Choose one tiling, as if the pairs were spread evenly, and return it for each weight."""
    busy = min(call.experts, call.pairs)
    rows = ceil_div(call.pairs, busy)
    left = whole.left._replace(shape=(1, busy, rows, call.k), strides=(0, 0, call.k, 1))
    y = Layout.dense((1, busy, rows, call.n), left.dtype)
    offers = []
    for stack, weight in zip(call.stacks, weights, strict=True):
        even = replace(whole, left=left, right=weight, y=y, is_grouped=True)
        if call.is_transposed:
            candidates = transposed.candidates(b, even, stack.format)
        elif stack.format:
            candidates = quantized.candidates(b, even, stack.format)
        else:
            candidates = dense.candidates(b, even)
        offers.append({tiling.name: tiling for tiling in candidates})
    shared = [name for name in offers[0] if all(name in offer for offer in offers)]
    chosen = b.choose("grouped", shared)
    return [offer[chosen] for offer in offers]


def _tile_table(b: Builder, call: _Call, tile_rows: int, first: int, count: int) -> Layout:
    """Sort the pairs of `count` experts into tiles. Each expert may leave one tile nearly empty."""
    tiles = (call.pairs + min(count, call.pairs) * (tile_rows - 1)) // tile_rows
    table = b.temporary((tiles, 1 + tile_rows), INT32)
    push = {"pairs": call.pairs, "first_expert": first, "experts": count, "tiles": tiles}
    b.dispatch(
        GROUP_PAIRS,
        1,
        {"indices": call.indices, "table": table},
        {**push, **pair_push(call.indices, call.experts)},
        {"GROUP_SIZE": b.group_size(), "TILE_M": tile_rows},
    )
    return table


def _finish(b: Builder, call: _Call, sums: Layout) -> None:
    rows, size = call.y.size // call.n, b.group_size()
    buffers = {"sums": sums, "indices": call.indices, "y": call.y, "fault": call.fault}
    biases = dict(zip(("bias", "up_bias"), (stack.bias for stack in call.stacks), strict=False))
    push = {"rows": rows, "pairs": call.pairs, "n": call.n, "splits": sums.shape[1]}
    push |= {"fault_code": fault_code(b.name), **pair_push(call.indices, call.experts)}
    b.dispatch(
        FINISH,
        ceil_div(rows * ceil_div(call.n, 4), size),
        {**buffers, **biases, "scores": call.scores, "residual": call.residual},
        {**push, "limit": call.limit, "alpha": call.alpha},
        {"GROUP_SIZE": size, "GATED": len(call.stacks) == 2, **call.constants},
    )
