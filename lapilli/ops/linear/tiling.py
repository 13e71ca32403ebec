"""A GEMM to be computed (`Product`), and a kernel with a tile size that can do it (`Tiling`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lapilli.base.integers import ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.linear.epilogue import PLAIN, Epilogue

_NO_IMAGE = dict.fromkeys(
    ("channels", "height", "width", "out_width", "out_pixels", "image_line"), 0
)


class Image(NamedTuple):
    """The geometry of an implicit convolution, as `linear/operands.glsl` takes it."""

    push: Mapping[str, int]
    constants: Mapping[str, int]


@dataclass(frozen=True)
class Product:
    """A batched GEMM: y[p, q, i, j] = the sum over k of left[p, q, i, k] * right[p, q, j, k].

    The epilogue follows, and its residual must have y's strides. In an implicit convolution, one
    operand is an image `[p, q, height, width, channels]`.
    """

    left: Layout
    right: Layout
    y: Layout
    epilogue: Epilogue = PLAIN
    by_row: bool = False  # the output features are y's rows, since left has the weights
    image: Image | None = None  # right is an image, in any layout
    keep: bool = False  # right is a weight, so a repack of it is worth keeping between calls
    windows: Image | None = None  # left is an image, whose channels fill whole vectors
    by_group: bool = False  # each q has its own bias and scale, as in a grouped convolution
    round_inputs: bool = False  # a float32 operand may be rounded to the other's 16-bit type
    is_grouped: bool = False  # only kernels that can follow a `tile_table` may be offered
    tile_table: Layout | None = None  # which rows meet which q of right; see linear/operands.glsl
    peer_columns: int = 0  # of the products of the same rows that run at the same time as this

    @property
    def batches(self) -> int:
        return self.y.shape[-4] * self.y.shape[-3]

    @property
    def m(self) -> int:
        return self.y.shape[-2]

    @property
    def n(self) -> int:
        return self.y.shape[-1]

    @property
    def k(self) -> int:
        return (self.right if self.windows else self.left).shape[-1]

    @property
    def terms(self) -> int:
        """The number of multiply-adds."""
        return self.batches * self.m * self.n * self.k


def named_strides(name: str, strides: tuple[int, ...]) -> dict[str, int]:
    """Return an operand's last four strides as push constants."""
    axes = ("outer", "inner", "row", "step")
    return {f"{name}_{axis}": stride for axis, stride in zip(axes, strides[-4:], strict=True)}


def dispatch_tiles(
    b: Builder,
    tiling: "Tiling",
    product: Product,
    push: Mapping[str, int],
    rebound: Mapping[str, Layout | None] | None = None,
) -> None:
    """Dispatch a kernel that includes `linear/operands.glsl`. `rebound` overrides bindings."""
    left, right, epilogue = product.left, product.right, product.epilogue
    image = product.image or product.windows or Image(_NO_IMAGE, {})
    strides = named_strides("a", left.strides[:2] + left.strides[-2:])
    strides |= named_strides("b", right.strides[:2] + right.strides[-2:])
    constants = {"GROUP_SIZE": tiling.invocations, "TILE_M": tiling.rows, "TILE_N": tiling.columns}
    constants["WHOLE_VEC4S"] = (right.shape[-1] if product.image else push["k"]) % 4 == 0
    constants["BY_GROUP"] = product.by_group
    buffers = {"a": left, "b": right, "y": product.y, "table": product.tile_table}
    sizes = {name: size for name, size in push.items() if name != "splits"}
    if product.tile_table:  # a batch is a tile, and only b has batches in memory
        sizes |= {"m": tiling.rows, "inner_batches": product.tile_table.shape[0]}
        strides |= {"a_inner": 0, "y_inner": 0}
    b.dispatch(
        tiling.kernel,
        tiling.count(product) * push["splits"],
        {**buffers, **epilogue.buffers(), **(rebound or {})},
        {**sizes, **strides, **image.push},
        {**constants, **epilogue.constants(product.by_row), **tiling.constants, **image.constants},
        defines=tiling.defines,
        flops=2.0 * product.batches * product.m * product.n * push["k"],
        subgroup_size=tiling.subgroup_size,
    )


def _unconverted(b: Builder, tiling: "Tiling", product: Product) -> Layout:
    return product.left


@dataclass(frozen=True)
class Tiling:
    """A kernel, of which a workgroup of `invocations` computes `rows` x `columns` of y."""

    name: str  # as the tuner and traces know it
    kernel: Kernel
    rows: int
    columns: int
    invocations: int
    constants: Mapping[str, int] = field(default_factory=dict)
    defines: Mapping[str, str] = field(default_factory=dict)
    subgroup_size: int = 0  # unless this is 0, the kernel needs full subgroups of that size
    split_at: int = 32  # split-K may cut the sum at multiples of this
    # One rounded addition to an accumulator stands for so many of the sum's terms, since a team
    # shares them out or they are first summed exactly. A sum may be that much longer unsplit.
    terms_per_addition: int = 1
    # This returns the left operand as the kernel reads it, and declares any rounding of it.
    convert_left: Callable[[Builder, "Tiling", Product], Layout] = _unconverted
    # This makes the dispatches, given the sizes, the splits and y's strides as push constants.
    run: Callable[[Builder, "Tiling", Product, Mapping[str, int]], None] = dispatch_tiles

    def count(self, product: Product) -> int:
        """Return the number of tiles in all batches."""
        tiles_m = product.batches * ceil_div(product.m, self.rows)
        if product.tile_table:
            tiles_m = product.tile_table.shape[0]
        return tiles_m * ceil_div(product.n, self.columns)

    def busy(self, product: Product) -> int:
        """Return the number of tiles that the device works on together, with those of any peers."""
        own, joint = (ceil_div(product.n + n, self.columns) for n in (0, product.peer_columns))
        return self.count(product) // own * joint
