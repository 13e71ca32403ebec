"""Winograd's convolution on a software driver, whose products want the tiles as their rows."""

from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.conv import winograd
from lapilli.ops.linear.gemm import gemm
from lapilli.ops.linear.tiling import Product
from lapilli.ops.software import strips

_BLOCK = 32


@winograd.arrangement.on_processors
def _arrangement(b: Builder, y: Layout) -> winograd.Arrangement:
    return winograd.Arrangement(32, 16, 2**21, along_channels=True)


@winograd.filter_block.on_processors
def _filter_block(b: Builder, tiles: int, filters: int, channels: int) -> int:
    """For the GEMM in strips, and wherever so few tiles leave the processor waiting for filters."""
    forms = strips.tilings(b.target, tiles, filters, channels)
    block = forms[0].columns if forms else _BLOCK
    return block if (forms or tiles < 32) and filters % block == 0 else 0


@winograd.multiply.on_processors
def _multiply(b: Builder, inputs: Layout, filters: Layout, sums: Layout) -> None:
    points, blocks, block, _ = filters.shape
    split = sums.view(points, sums.shape[2], blocks, block).permute((0, 2, 1, 3))
    gemm(b, Product(inputs.broadcast_to((points, blocks, *inputs.shape[2:])), filters, split))
