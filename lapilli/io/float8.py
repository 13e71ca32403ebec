"""Weights that were published as 8-bit floats with scales. They are widened as they are read."""

import numpy as np

from lapilli.base.errors import FormatError
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import StoredTensor

FLOAT8 = "float8_e4m3fn"


def widened_from_transformers(tensors: Checkpoint, block: tuple[int, int] | None) -> Checkpoint:
    """Apply the scales of transformers' method "fp8": one for each block, or for a whole weight."""
    return _widened(tensors, ".weight_scale_inv", ".activation_scale", block)


def widened_from_gguf(tensors: Checkpoint) -> Checkpoint:
    """Apply the one scale that llama.cpp's converter writes for a weight, unless that is 1."""
    return _widened(tensors, ".scale", ".input_scale", None, needs_scale=False)


def has_float8(tensors: Checkpoint) -> bool:
    return any(tensor.type == FLOAT8 for tensor in tensors.values())


def _widened(
    tensors: Checkpoint,
    scale_suffix: str,
    input_suffix: str,
    block: tuple[int, int] | None,
    *,
    needs_scale: bool = True,
) -> Checkpoint:
    """The inputs' scales are dropped: they only serve hardware that rounds inputs to 8 bits."""
    widened, used = {}, set()
    for name, weight in tensors.items():
        if weight.type != FLOAT8 or len(weight.shape) != 2 or not name.endswith(".weight"):
            continue
        module = name.removesuffix(".weight")
        scale = tensors.get(module + scale_suffix)
        if scale is None and needs_scale:
            raise FormatError(f"{tensors.origin} has no {module + scale_suffix} for {name}")
        widened[name] = _scaled(weight, scale, block, tensors.origin)
        used |= {module + scale_suffix, module + input_suffix}
    return tensors.updated(widened).only(lambda name: name not in used)


def _scaled(
    weight: StoredTensor, scale: StoredTensor | None, block: tuple[int, int] | None, origin: str
) -> StoredTensor:
    rows, width = weight.shape
    block_rows, block_width = block or (max(rows, 1), max(width, 1))
    grid = (ceil_div(rows, block_rows), ceil_div(width, block_width))
    if scale is not None and scale.shape != grid and (grid != (1, 1) or set(scale.shape) - {1}):
        raise FormatError(
            f"{origin}: {scale.name} has the shape {list(scale.shape)}, but {weight.name} needs "
            f"{list(grid)}"
        )

    def read_rows(start: int, end: int) -> Array:
        values = weight.read_rows(start, end).astype(np.float32)
        if scale is not None:
            of_rows = scale.read_floats().reshape(grid)[np.arange(start, end) // block_rows]
            values *= of_rows if grid[1] == 1 else of_rows[:, np.arange(width) // block_width]
        return values

    return StoredTensor(weight.name, "float32", weight.shape, read_rows)
