"""The GEMM on matrix hardware: which products it takes, its tiles, and its operands."""

from collections.abc import Mapping
from dataclasses import replace

from lapilli.base.integers import aligned
from lapilli.engine.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.tiling import Product, Tiling, in_tiles

COOPERATIVE = Kernel("gemm/cooperative", "linear/cooperative.comp")
VEC8 = 8  # 16-bit elements in one load
_STEP = 32  # as in cooperative.comp
_TILES = ((128, 128), (128, 64), (64, 64), (32, 32))
_FEATURES = {FLOAT16: "cooperative_matrix", BFLOAT16: "cooperative_bfloat16"}


def matrix_constants(target: Target) -> dict[str, int]:
    """Those of `matrices.glsl`; empty if the device has no shape that the kernels can use."""
    shapes = [s for s in target.limits.cooperative_shapes if all(n in (8, 16) for n in s)]
    if not shapes or "cooperative_matrix" not in target.features:
        return {}
    names = ("MATRIX_M", "MATRIX_N", "MATRIX_K", "LANES", "FEW_REGISTERS")
    return dict(zip(names, (*shapes[0], target.lanes, target.subgroup_sums < 2048), strict=True))


def operand_type(target: Target, left: Layout, right: Layout, round_inputs: bool) -> DType | None:
    """The type in which matrix hardware would take these, if it can."""
    dtype, *others = {left.dtype, right.dtype} - ({FLOAT32} if round_inputs else set()) or {FLOAT32}
    offered = not others and _FEATURES.get(dtype) in target.features and matrix_constants(target)
    return dtype if offered else None


def tilings(target: Target, product: Product) -> list[Tiling]:
    dtype = operand_type(target, product.left, product.right, product.round_inputs)
    if dtype is None or not all(has_room(target, view) for view in (product.left, product.right)):
        return []
    matrix, found = matrix_constants(target), []
    sharers = 16 if matrix["FEW_REGISTERS"] else 4  # more subgroups each fetch less
    forms = [
        (rows, columns, min(target.subgroup_sums, max(rows * columns // sharers, 256)), "")
        for rows, columns in _TILES
    ]
    if (
        target.registers > 192 and not matrix["FEW_REGISTERS"]
    ):  # half the reads of shared memory, and half the subgroups
        forms.append((128, 128, 4096, "-wide"))
    for rows, columns, sums, suffix in forms:
        if (rows, columns) == (128, 128) and "cooperative_128x128" in target.avoided:
            continue
        across = {256: 16, 4096: 64}.get(sums, 32)
        subgroups = rows * columns // sums
        results = subgroups * matrix["MATRIX_M"] * (across // 4 + 1)
        invocations, limits = subgroups * target.lanes, target.limits
        even = invocations <= min(limits.invocations, columns * _STEP // VEC8)
        if even and 16 * max(5 * (rows + columns), results) <= limits.shared_bytes:
            found.append(
                Tiling(
                    f"cooperative-{rows}x{columns}{suffix}",
                    COOPERATIVE,
                    rows,
                    columns,
                    invocations,
                    {**matrix, "SHARE_M": sums // across, "SHARE_N": across},
                    {"BFLOAT16_OPERANDS": "1"} if dtype == BFLOAT16 else {},
                    target.lanes,
                    convert_left=_convert_left,
                    run=_run,
                )
            )
    return found


def has_room(target: Target, view: Layout) -> bool:
    """For the copy that it may need."""
    rows = strided.distinct(view, view.ndim - 1).size // view.shape[-1]
    return 2 * rows * aligned(view.shape[-1], VEC8) <= target.limits.storage_range


def _convert_left(b: Builder, tiling: Tiling, product: Product) -> Layout:
    dtype = BFLOAT16 if tiling.defines else FLOAT16
    b.declare(matrix_units=dtype.name)
    if {product.left.dtype, product.right.dtype} != {dtype}:
        b.declare(rounded=dtype.name)
    return in_vec8s(b, product.left, dtype, keep=False)


def _run(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    left, dtype = product.left, product.left.dtype
    right = in_vec8s(b, product.right, dtype, keep=product.keep)
    along = {"A_ALONG_K": moves_in(VEC8, left), "B_ALONG_K": moves_in(VEC8, right)}
    constants = {**tiling.constants, **along, "RAGGED": push["k"] % _STEP > 0}
    product = replace(product, right=right)
    if product.windows:  # the copy of an image has its own strides
        line = {**product.windows.push, "image_line": left.strides[2]}
        product = replace(product, windows=product.windows._replace(push=line))
    in_tiles(b, replace(tiling, constants=constants), product, push)


def in_vec8s(b: Builder, view: Layout, dtype: DType, *, keep: bool) -> Layout:
    """The operand in whole 16-byte pieces along either axis: if need be a copy, ending in zeros."""
    if view.dtype == dtype and (moves_in(VEC8, view) or moves_in(VEC8, view.move_last(-2))):
        return view
    length = aligned(view.shape[-1], VEC8)
    if not keep:
        return strided.padded(b, view, length, dtype)
    source = strided.distinct(view, view.ndim - 1)
    shape = (*source.shape[:-1], length)
    kept = b.packed("octets", [source], shape, dtype, lambda y: strided.copy_padded(b, source, y))
    return kept.broadcast_to((*view.shape[:-1], length))
