"""The GEMM on cooperative matrices: which products it takes, in what tiles and layouts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lapilli.base.integers import aligned
from lapilli.engine.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.lowering.target import Target
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.tiling import Product, Tiling, dispatch_tiles

COOPERATIVE = Kernel("gemm/cooperative", "linear/cooperative.comp")
VEC8 = 8  # 16-bit elements in one load
TILE_K = 32  # as in cooperative.comp
_TILES = ((128, 128), (128, 64), (64, 64), (32, 32))
_FEATURES = {FLOAT16: "cooperative_matrix", BFLOAT16: "cooperative_bfloat16"}


def matrix_constants(target: Target) -> dict[str, int]:
    """Return the constants of `matrices.glsl`, or none if the device has no usable matrix shape."""
    shapes = [s for s in target.limits.cooperative_shapes if all(n in (8, 16) for n in s)]
    if not shapes or "cooperative_matrix" not in target.features:
        return {}
    names = ("MATRIX_M", "MATRIX_N", "MATRIX_K", "LANES", "FEW_REGISTERS")
    return dict(zip(names, (*shapes[0], target.lanes, has_few_registers(target)), strict=True))


def has_few_registers(target: Target) -> bool:
    """Whether a subgroup's registers are as few as on Intel, where more of them would spill."""
    return target.subgroup_sums < 2048


def prefetch_defines(target: Target) -> dict[str, str]:
    """Return the defines of `ordered_loads.glsl`, for a kernel that fetches ahead."""
    return {"ORDERED_LOADS": "1"} if target.sinks_loads else {}


def operand_type(target: Target, left: Layout, right: Layout, round_inputs: bool) -> DType | None:
    """Return the one 16-bit type in which matrix hardware can take both operands, or None."""
    dtypes = {left.dtype, right.dtype} - ({FLOAT32} if round_inputs else set())
    if len(dtypes) != 1 or not matrix_constants(target):
        return None
    (dtype,) = dtypes
    return dtype if _FEATURES.get(dtype) in target.features else None


def tilings(target: Target, product: Product) -> list[Tiling]:
    """Return the tilings of `cooperative.comp` that suit the product's types and fit the device."""
    dtype = operand_type(target, product.left, product.right, product.round_inputs)
    if dtype is None or not all(has_room(target, view) for view in (product.left, product.right)):
        return []
    matrix, limits, result = matrix_constants(target), target.limits, []
    defines = {"BFLOAT16_OPERANDS": "1"} if dtype == BFLOAT16 else {}
    if not has_few_registers(target):
        defines |= prefetch_defines(target)
    for name, rows, columns, sums in _shapes(target, bool(matrix["FEW_REGISTERS"])):
        subgroup_n, subgroups = {256: 16, 4096: 64}.get(sums, 32), rows * columns // sums
        invocations = subgroups * target.lanes
        # These count 16-byte fragments of shared memory, as the kernel does.
        operands = (TILE_K // VEC8 + 1) * (rows + columns)
        results = subgroups * matrix["MATRIX_M"] * (subgroup_n // 4 + 1)
        if not 32 <= invocations <= min(limits.invocations, columns * TILE_K // VEC8):
            continue  # a workgroup stages at least 8 rows at once, and a fragment for each lane
        if 16 * max(operands, results) <= limits.shared_bytes:
            constants = {**matrix, "SUBGROUP_M": sums // subgroup_n, "SUBGROUP_N": subgroup_n}
            form = (COOPERATIVE, rows, columns, invocations, constants, defines, target.lanes)
            result.append(Tiling(name, *form, convert_left=_convert_left, run=_run))
    return result


def _shapes(target: Target, few_registers: bool) -> Iterator[tuple[str, int, int, int]]:
    """Yield each tile's name, its rows and columns, and the sums that one subgroup keeps."""
    subgroups = 16 if few_registers else 4  # with more of them, each has less to fetch
    has_largest = "cooperative_128x128" not in target.avoided
    for rows, columns in _TILES if has_largest else _TILES[1:]:
        sums = min(target.subgroup_sums, max(rows * columns // subgroups, 256))
        yield f"cooperative-{rows}x{columns}", rows, columns, sums
    if has_largest and target.registers > 192 and not few_registers:
        # It halves the reads of shared memory, and the subgroups.
        yield "cooperative-128x128-wide", 128, 128, 4096


def has_room(target: Target, view: Layout) -> bool:
    """Whether one binding can hold the copy that `in_vec8s` may make of an operand."""
    rows = strided.distinct(view, view.ndim - 1).size // view.shape[-1]
    return 2 * rows * aligned(view.shape[-1], VEC8) <= target.limits.storage_range


def _convert_left(b: Builder, tiling: Tiling, product: Product) -> Layout:
    dtype = BFLOAT16 if "BFLOAT16_OPERANDS" in tiling.defines else FLOAT16
    b.declare(matrix_units=dtype.name)
    if {product.left.dtype, product.right.dtype} != {dtype}:
        b.declare(rounded=dtype.name)
    return in_vec8s(b, product.left, dtype, keep=False)


def _run(b: Builder, tiling: Tiling, product: Product, push: Mapping[str, int]) -> None:
    left, dtype = product.left, product.left.dtype
    right = in_vec8s(b, product.right, dtype, keep=product.keep)
    along = {"A_ALONG_K": moves_in(VEC8, left), "B_ALONG_K": moves_in(VEC8, right)}
    constants = {**tiling.constants, **along, "PARTIAL_K_TILE": push["k"] % TILE_K > 0}
    product = replace(product, right=right)
    if product.windows:  # the copy of an image has its own strides
        line = {**product.windows.push, "image_line": left.strides[2]}
        product = replace(product, windows=product.windows._replace(push=line))
    dispatch_tiles(b, replace(tiling, constants=constants), product, push)


def in_vec8s(b: Builder, view: Layout, dtype: DType, *, keep: bool) -> Layout:
    """Return an operand in `dtype` that moves in 16-byte loads along one of its last two axes.

    If the view does not, this is a copy whose rows end in zeros. With `keep` it outlasts the call.
    """
    if view.dtype == dtype and (moves_in(VEC8, view) or moves_in(VEC8, view.move_last(-2))):
        return view
    length = aligned(view.shape[-1], VEC8)
    if not keep:
        return strided.padded(b, view, length, dtype)
    source = strided.distinct(view, view.ndim - 1)
    shape = (*source.shape[:-1], length)
    packed = b.packed("octets", [source], shape, dtype, lambda y: strided.copy_padded(b, source, y))
    return packed.broadcast_to((*view.shape[:-1], length))
