"""Products of the same few rows as one kernel: a decoder's q, k and v, or its gate and up.

The parts are an optional RMS norm, then one to three `linear`s of its result. Each is an output,
unless there are two, and an activation of the first and its product with the second follow. Nothing
is rounded between the parts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS, activated
from lapilli.ops.fused.parts import Part, Parts, infer_parts, malformed, parse_parts, sample_parts
from lapilli.ops.linear.tiles import VECTOR_ROWS
from lapilli.ops.linear.tiling import Tiling
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import tiles
from lapilli.ops.quantized.formats import FORMATS, GROUP

KERNEL = Kernel("quantized/projections")
LINEARS = ("linear", "quantized_linear")
MOST_PRODUCTS = 3
_NAME = "fused_projections"
_LONGEST_ROW = 4 * bounds.LONGEST_CHAIN


class _Stages(NamedTuple):
    x: int  # which input
    norm: Part | None
    products: list[Part]
    gate: str | None  # the activation
    outputs: list[Spec]


def _stages(inputs: Sequence[Spec | None], parts: Parts) -> _Stages:
    allowed = {"rms_norm", "multiply", *LINEARS, *filter(None, ACTIVATIONS)}
    found, count = parse_parts(_NAME, parts, len(inputs), allowed), len(inputs)
    norm = found[0] if found[0].name == "rms_norm" else None
    products = [part for part in found if part.name in LINEARS]
    first = bool(norm)
    results, rest = infer_parts(found, inputs), found[first + len(products) :]
    place = found[0].operands[0]
    x = inputs[place] if isinstance(place, int) else None
    if x is None or not isinstance(place, int) or found[first : first + len(products)] != products:
        raise malformed(_NAME, parts)
    width, rows = x.shape[-1], x.size // x.shape[-1]
    valid = 0 < rows <= VECTOR_ROWS and not width % GROUP and width <= _LONGEST_ROW
    valid &= 0 < len(products) <= MOST_PRODUCTS and all(
        part.operands[0] == (count if norm else place) and not part.keywords["activation"]
        for part in products
    )
    given = [o for part in found[: first + len(products)] for o in part.operands[1:]]
    valid &= all(operand in (None, *range(count)) for operand in given)
    valid &= norm is None or norm.keywords["begin_axis"] in (-1, x.ndim - 1)
    if rest:
        gate, up = count + first, count + first + 1
        valid &= len(rest) == len(products) == 2 and results[first] == results[first + 1]
        valid &= rest[0].name in ACTIVATIONS and rest[0].operands == (gate,)
        valid &= rest[-1].name == "multiply" and set(rest[-1].operands) == {up, up + 1}
    if not valid:
        raise malformed(_NAME, parts)
    outputs = results[-1:] if rest else results[first:]
    return _Stages(place, norm, products, rest[0].name if rest else None, outputs)


def _product(part: Part, x: Expected, arrays: Sequence[Array | None]) -> Expected:
    """Its own error, and how far that of `x` can move it."""
    weight, bias = (arrays[o] if isinstance(o, int) else None for o in part.operands[1:])
    (own,) = part.contract.expect([x.value, weight, bias], part.keywords)
    assert own is not None
    assert weight is not None
    if not np.any(x.error):
        return own
    format = FORMATS.get(part.keywords.get("format", ""))
    pieces = format.pieces(weight, x.value.shape[-1]) if format else [(bounds.wide(weight), weight)]
    moved = [x.error @ np.abs(values).T for values, _ in pieces]
    return Expected(own.value, own.error + np.concatenate(moved, -1))


def _reference(*arrays: Any, parts: Parts) -> list[Expected]:
    stages = _stages([None if a is None else Spec(a.shape, a.dtype) for a in arrays], parts)
    x = stages.norm.expect(arrays)[0] if stages.norm else Expected(arrays[stages.x])
    results = [_product(part, x, arrays) for part in stages.products]
    if stages.gate is None:
        return results
    gate, up = activated(results[0], stages.gate), results[1]
    value = gate.value * up.value
    error = gate.error * (np.abs(up.value) + up.error) + up.error * np.abs(gate.value)
    return [Expected(value, error + 2 * UNIT * np.abs(value))]


@Overridable
def forms(b: Builder, m: int, k: int) -> list[Tiling]:
    """The default first."""
    return [replace(tiling, kernel=KERNEL) for tiling in tiles.few_rows(b, m, k)]


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    count = len(views) - _count_outputs(parts)
    inputs, outputs = views[:count], views[count:]
    stages = _stages([view and view.spec for view in inputs], parts)
    k = inputs[stages.x].shape[-1]
    x = tiles.in_quads(b, strided.reshaped(b, inputs[stages.x], inputs[stages.x].size // k, k))
    operands: list[Any] = [part.pick([*inputs, None]) for part in stages.products]
    norm_weight = stages.norm.pick(inputs)[1] if stages.norm else None
    vectors, starts = _vectors(b, [norm_weight, *(bias for _, _, bias in operands)])
    candidates = {tiling.name: tiling for tiling in forms(b, x.shape[0], k)}
    tiling = candidates[b.choose("projections", list(candidates))]

    buffers: dict[str, Layout | None] = {"x": x, "vectors": vectors}
    push: dict[str, float] = {"m": x.shape[0], "k": k, "x_row": x.strides[0]}
    push["eps"] = stages.norm.keywords["eps"] if stages.norm else 0.0
    push |= {f"{key}{i}": 0 for key in ("n", "row", "bias") for i in range(MOST_PRODUCTS)}
    constants = {"GROUP_SIZE": tiling.invocations, **tiling.constants}
    constants |= {"GATED": bool(stages.gate), "ACTIVATION": ACTIVATIONS.index(stages.gate)}
    constants |= {"NORMED": bool(stages.norm), "NORM_WEIGHT": bool(norm_weight)}
    constants["BIASED"] = sum(bool(bias) << i for i, (_, _, bias) in enumerate(operands))
    codes = [
        FORMATS[f].code if (f := part.keywords.get("format")) else 0 for part in stages.products
    ]
    constants |= dict(zip(("FORMAT", "FORMAT1", "FORMAT2"), codes * 3, strict=False))
    for i, (_, weight, _) in enumerate(operands):
        if not moves_in(4 if codes[i] else 8, weight):
            weight = strided.padded(b, weight, weight.shape[-1], weight.dtype)
        buffers[f"w{i}"] = weight
        push |= {f"n{i}": weight.shape[0], f"row{i}": weight.strides[0], f"bias{i}": starts[i + 1]}
    buffers |= {f"y{i}": y.view(x.shape[0], y.shape[-1]) for i, y in enumerate(outputs)}
    across = sum(ceil_div(y.shape[-1], tiling.columns) for y in outputs)
    flops = 2.0 * x.size * sum(weight.shape[0] for _, weight, _ in operands)
    groups = across * ceil_div(x.shape[0], tiling.rows)
    b.dispatch(
        tiling.kernel,
        groups,
        buffers,
        push,
        constants,
        defines=tiling.defines,
        flops=flops,
        subgroup_size=tiling.subgroup_size,
    )


def _count_outputs(parts: Parts) -> int:
    return 1 if parts[-1][0] == "multiply" else sum(name in LINEARS for name, _, _ in parts)


def _vectors(b: Builder, given: Sequence[Layout | None]) -> tuple[Layout | None, list[int]]:
    """All in one binding, since a kernel has only eight; and where each starts."""
    ends = np.cumsum([aligned(view.size, 4) if view else 0 for view in given]).tolist()
    starts, present = [0, *ends[:-1]], list(filter(None, given))
    if len(present) < 2:
        only = strided.flat(b, next(iter(present), None))
        return only and tiles.in_quads(b, only), [0] * len(given)

    def fill(table: Layout) -> None:
        for view, start, end in zip(given, starts, ends, strict=True):
            if view:
                strided.copy_padded(b, view, table.narrow(0, start, end - start))

    return b.packed("vectors", given, (ends[-1],), FLOAT32, fill), starts


FUSED_PROJECTIONS = register(
    Contract(
        _NAME,
        lambda *specs, parts: _stages(specs, parts).outputs,
        _reference,
        "each part's, carried through the later ones",
        multiplies=True,
    ),
    _lower,
    sample=sample_parts,
)
