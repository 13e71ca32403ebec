"""Products of the same few rows as one kernel: a decoder's q, k and v, or its gate and up.

An RMS norm of the rows may come first. Nothing is rounded between the parts, unless all the
products have `round_inputs` and the device has integer dot products.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.elementwise.activations import ACTIVATIONS, activated
from lapilli.ops.fused.parts import Match, Part, Parts, Pattern, Step, sample_parts
from lapilli.ops.linear.gemm import VECTOR_ROWS
from lapilli.ops.linear.tiling import Tiling
from lapilli.ops.overrides import Overridable
from lapilli.ops.quantized import gemm as quantized
from lapilli.ops.quantized import integer_matvec
from lapilli.ops.quantized.formats import FORMATS, GROUP

KERNEL = Kernel("quantized/projections")
LINEARS = ("linear", "quantized_linear")
MOST_PRODUCTS = 3
_LONGEST_ROW = 4 * bounds.LONGEST_CHAIN


def _has_few_rows(x: Any, *weights: Any, activation: Any = None, **attributes: Any) -> bool:
    if not x.ndim or activation or attributes.get("begin_axis", -1) not in (-1, x.ndim - 1):
        return False
    width = int(x.shape[-1])
    return 0 < x.size <= VECTOR_ROWS * width and not width % GROUP and width <= _LONGEST_ROW


def _have_one_spec(gate: Any, up: Any, **attributes: Any) -> bool:
    return bool((gate.shape, gate.dtype) == (up.shape, up.dtype))


def _linear(role: str, optional: bool = False) -> Step:
    return Step(role, LINEARS, ("x",), role, _has_few_rows, optional)


_NORM = Step("norm", {"rms_norm"}, ("x",), "x", _has_few_rows, optional=True)
GATING = [
    Step("activation", set(filter(None, ACTIVATIONS)), ("first",), "gate"),
    Step("gating", {"multiply"}, ("gate", "second"), "y", _have_one_spec),
]
# A lone product is left out: each workgroup would repeat the norm, for little gain.
PATTERN = Pattern(
    "fused_projections",
    [
        [_NORM, _linear("first"), _linear("second"), *GATING],
        [_NORM, _linear("first"), _linear("second"), _linear("third", optional=True)],
    ],
    main="first",
)


def stages(match: Match) -> tuple[Part | None, list[Part], str | None]:
    """Return the norm, the products and the name of the gate's activation."""
    products = [part for part in match.parts.values() if part.name in LINEARS]
    activation = match.parts.get("activation")
    return match.parts.get("norm"), products, activation.name if activation else None


def _product(part: Part, x: Expected, arrays: Sequence[Array | None], arithmetic: Any) -> Expected:
    """Return a product whose error includes what the error of `x` can add."""
    _, weight, bias = part.pick(arrays)
    (own,) = part.contract.expect([x.value, weight, bias], part.keywords, arithmetic)
    assert own is not None
    if not np.any(x.error):
        return own
    format = FORMATS.get(part.keywords.get("format", ""))
    pieces = format.pieces(weight, x.value.shape[-1]) if format else [(bounds.wide(weight), weight)]
    moved = [x.error @ np.abs(values).T for values, _ in pieces]
    return Expected(own.value, own.error + np.concatenate(moved, -1))


def reference(pattern: Pattern, *arrays: Any, parts: Parts, **arithmetic: Any) -> list[Expected]:
    """The reference of a pattern with these roles. All its products have the one arithmetic."""
    norm, products, activation = stages(pattern.match_arrays(arrays, parts))
    x = norm.expect(arrays)[0] if norm else Expected(products[0].pick(arrays)[0])
    results = [_product(part, x, arrays, arithmetic) for part in products]
    if activation is None:
        return results
    gate, up = activated(results[0], activation), results[1]
    value = gate.value * up.value
    error = gate.error * (np.abs(up.value) + up.error) + up.error * np.abs(gate.value)
    return [Expected(value, error + 2 * UNIT * np.abs(value))]


@Overridable
def forms(b: Builder, m: int, k: int) -> list[Tiling]:
    """Return the candidate tilings, the default first."""
    return [replace(tiling, kernel=KERNEL) for tiling in quantized.matvec_tilings(b, m, k)]


def _choose_tiling(b: Builder, products: Sequence[Part], x: Layout, n: int) -> Tiling:
    (m, k), formats = x.shape, [part.keywords.get("format", "") for part in products]
    tilings = forms(b, m, k)
    if all(part.keywords.get("round_inputs") for part in products):
        tilings = [*integer_matvec.tilings(b, KERNEL, formats, m=m, k=k, n=n), *tilings]
    by_name = {tiling.name: tiling for tiling in tilings}
    tiling = by_name[b.choose("projections", list(by_name))]
    integer_matvec.declare(b, tiling)
    return quantized.for_formats(b, tiling, *(formats * MOST_PRODUCTS)[:MOST_PRODUCTS])


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    count = len(views) - count_outputs(parts)
    inputs, outputs = views[:count], views[count:]
    norm, products, activation = stages(PATTERN.match_arrays(inputs, parts))
    x = (norm or products[0]).pick(inputs)[0]
    k = x.shape[-1]
    x = quantized.in_vec4s(b, strided.reshaped(b, x, x.size // k, k))
    operands = [part.pick(inputs) for part in products]
    norm_weight = norm.pick(inputs)[1] if norm else None
    tiling = _choose_tiling(b, products, x, sum(y.shape[-1] for y in outputs))
    if integer_matvec.is_prerounded(tiling):
        norm_weight, _ = _vectors(b, [norm_weight])
        eps = norm.keywords["eps"] if norm else None
        x = integer_matvec.preround(b, tiling, x, norm_weight, eps)
        norm, norm_weight = None, None
    vectors, starts = _vectors(b, [norm_weight, *(bias for _, _, bias in operands)])

    buffers: dict[str, Layout | None] = {"x": x, "vectors": vectors}
    push: dict[str, float] = {"m": x.shape[0], "k": k, "x_row": x.strides[0]}
    push["eps"] = norm.keywords["eps"] if norm else 0.0
    push |= {f"{key}{i}": 0 for key in ("n", "row", "bias") for i in range(MOST_PRODUCTS)}
    constants = {"GROUP_SIZE": tiling.invocations, **tiling.constants}
    constants |= {"GATED": bool(activation), "ACTIVATION": ACTIVATIONS.index(activation)}
    constants |= {"NORMED": bool(norm), "NORM_WEIGHT": bool(norm_weight)}
    constants["BIASED"] = sum(bool(bias) << i for i, (_, _, bias) in enumerate(operands))
    for i, (_, weight, _) in enumerate(operands):
        if not moves_in(4 if "format" in products[i].keywords else 8, weight):
            weight = strided.padded(b, weight, weight.shape[-1], weight.dtype)
        buffers[f"w{i}"] = weight
        push |= {f"n{i}": weight.shape[0], f"row{i}": weight.strides[0], f"bias{i}": starts[i + 1]}
    buffers |= {f"y{i}": y.view(x.shape[0], y.shape[-1]) for i, y in enumerate(outputs)}
    across = sum(ceil_div(y.shape[-1], tiling.columns) for y in outputs)
    flops = 2.0 * x.shape[0] * k * sum(weight.shape[0] for _, weight, _ in operands)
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


def count_outputs(parts: Parts) -> int:
    return 1 if parts[-1][0] == "multiply" else sum(name in LINEARS for name, _, _ in parts)


def _vectors(b: Builder, given: Sequence[Layout | None]) -> tuple[Layout | None, list[int]]:
    """Pack the vectors into one binding, since a kernel has only eight. Also return the starts."""
    ends = np.cumsum([aligned(view.size, 4) if view else 0 for view in given]).tolist()
    starts, present = [0, *ends[:-1]], list(filter(None, given))
    if len(present) < 2:
        only = strided.flat(b, next(iter(present), None))
        return only and quantized.in_vec4s(b, only), [0] * len(given)

    def fill(table: Layout) -> None:
        for view, start, end in zip(given, starts, ends, strict=True):
            if view:
                strided.copy_padded(b, view, table.narrow(0, start, end - start))

    return b.packed("vectors", given, (ends[-1],), FLOAT32, fill), starts


FUSED_PROJECTIONS = register(
    Contract(
        PATTERN.name,
        PATTERN.infer,
        functools.partial(reference, PATTERN),
        "each part's, carried through the later ones",
        arithmetics=("integer_dots",),
        multiplies=True,
    ),
    _lower,
    sample=sample_parts,
)
