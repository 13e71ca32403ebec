"""Convolution as a GEMM that finds each window's pixels as it goes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lapilli.base.integers import aligned
from lapilli.engine.layout import Layout, Shape
from lapilli.engine.lowering.builder import Builder, moves_in
from lapilli.ops.elementwise import strided
from lapilli.ops.linear import cooperative
from lapilli.ops.linear.epilogue import Epilogue
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Image, Product
from lapilli.ops.overrides import Overridable


class Convolution(NamedTuple):
    x: Layout
    weight: Layout  # [groups, filters, channels, height, width]
    y: Layout
    epilogue: Epilogue  # contiguous, with the residual laid out as y is
    geometry: Mapping[str, Shape]  # STRIDE, DILATION and SPREAD, down and across
    padding: Shape
    round_inputs: bool = False

    @property
    def pixels(self) -> Layout:
        """x as [images, groups, height, width, channels]."""
        images, _, height, width = self.x.shape
        groups, _, channels, *_ = self.weight.shape
        return self.x.view(images, groups, channels, height, width).move_last(2)

    @property
    def results(self) -> Layout:
        """y as [images, groups, filters, pixels]."""
        return self.y.view(self.y.shape[0], *self.weight.shape[:2], math.prod(self.y.shape[2:]))

    def image(self, pixels: Layout, width_constant: str) -> Image:
        push = dict(zip(("height", "width", "channels"), pixels.shape[2:], strict=True))
        push |= {"out_width": self.y.shape[3], "out_pixels": math.prod(self.y.shape[2:])}
        constants = {"PAD_TOP": self.padding[0], "PAD_LEFT": self.padding[1]}
        constants[width_constant] = self.weight.shape[4]
        for name, (down, across) in self.geometry.items():
            constants |= {f"{name}_Y": down, f"{name}_X": across}
        return Image({**push, "image_line": pixels.strides[2]}, constants)


def lower(b: Builder, conv: Convolution) -> None:
    pixels, (groups, filters, channels, *window) = conv.pixels, conv.weight.shape
    unmoved = not any(conv.padding) and {(*window,), *conv.geometry.values()} == {(1, 1)}
    rows = (*pixels.shape[:2], math.prod(pixels.shape[2:4]), channels)
    plain = pixels.reshape(rows) if unmoved else None
    if plain is None:
        under_windows(b, conv)
    elif conv.y.is_contiguous:
        by_filters(b, conv, conv.weight.view(groups, filters, channels), plain)
    else:
        _by_pixels(b, conv, plain, conv.weight.view(groups, filters, channels))


@Overridable
def under_windows(b: Builder, conv: Convolution, /) -> None:
    """The image is read in whole vectors of channels, from a copy unless it lies so already."""
    pixels = conv.pixels
    narrow = cooperative.operand_type(b.target, pixels, conv.weight, conv.round_inputs)
    piece = cooperative.VEC8 if narrow else 4
    channels = aligned(pixels.shape[-1], piece)
    if not moves_in(piece, pixels):
        room = b.target.limits.storage_range // pixels.dtype.itemsize
        images, each = pixels.shape[0], math.prod(pixels.shape[1:4]) * channels
        if images > 1 and images * each > room:  # the padded channels outgrow one binding
            for start, count in ((0, images // 2), (images // 2, images - images // 2)):
                x, y = conv.x.narrow(0, start, count), conv.y.narrow(0, start, count)
                epilogue = conv.epilogue.for_view(y, conv.y.offset)
                under_windows(b, conv._replace(x=x, y=y, epilogue=epilogue))
            return
        pixels = strided.padded(b, pixels, channels, pixels.dtype)
    filters = taps_first(b, conv.weight, channels)
    _by_pixels(b, conv, pixels, filters, conv.image(pixels, "A_WINDOW"))


def by_filters(
    b: Builder, conv: Convolution, filters: Layout, pixels: Layout, image: Image | None = None
) -> None:
    """The product whose rows are the filters."""
    y = conv.results
    left, epilogue = (
        filters.broadcast_to((y.shape[0], *filters.shape)),
        conv.epilogue.for_view(y, y.offset),
    )
    gemm(b, Product(left, pixels, y, epilogue, True, image, round_inputs=conv.round_inputs))


def _by_pixels(
    b: Builder, conv: Convolution, pixels: Layout, filters: Layout, windows: Image | None = None
) -> None:
    """The product whose rows are the output pixels, of all images at once where strides allow."""
    y = conv.results.move_last(2)
    tall_y, tall_pixels = _tall(y), pixels if windows else _tall(pixels)
    if tall_y and tall_pixels:
        y, pixels = tall_y, tall_pixels
    groups = filters.shape[0]
    product = Product(
        pixels,
        filters.broadcast_to((y.shape[0], *filters.shape)),
        y,
        conv.epilogue.for_view(y, y.offset).in_groups(groups),
        keep=True,
        windows=windows,
        by_group=groups > 1,
        round_inputs=conv.round_inputs,
    )
    gemm(b, product)


def _tall(view: Layout) -> Layout | None:
    """[images, groups, rows, columns] as one image with all the rows."""
    images, groups, rows, columns = view.shape
    return view.permute((1, 0, 2, 3)).reshape((1, groups, images * rows, columns))


def taps_first(b: Builder, weight: Layout, channels: int) -> Layout:
    """The filters as rows that run over taps and, inside each, channels padded with zeros."""
    groups, filters, own, height, width = weight.shape
    shape = (groups, filters, height, width, channels)
    if (height, width, own) == (1, 1, channels):
        return weight.view(groups, filters, channels)

    def fill(target: Layout) -> None:
        strided.copy_padded(b, weight.move_last(2), target)

    packed = b.packed("taps-first", [weight], shape, weight.dtype, fill)
    return packed.view(groups, filters, math.prod(shape[2:]))
