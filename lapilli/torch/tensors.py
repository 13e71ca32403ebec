"""Tensors to the device and back, with their types and the order of their axes in memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import lapilli as lp
from lapilli import Matrix
from lapilli.engine import dtypes
from lapilli.engine.dtypes import DType
from lapilli.frontend import wide

_NAMES = "float32 float16 bfloat16 float64 bool uint8 int8 int16 int32 int64"
NUMPY_TYPES: dict[torch.dtype, DType] = {getattr(torch, n): np.dtype(n) for n in _NAMES.split()}


def held_as(dtype: torch.dtype) -> DType:
    return wide.on_device(NUMPY_TYPES[dtype])


def values_of(tensor: Tensor, dtype: DType, what: str) -> dtypes.Array:
    array = dtypes.as_array(tensor.resolve_neg(), what)
    return dtypes.convert(array, dtype, what, warn=True)


def upload(engine: lp.Engine, tensor: Tensor, what: str) -> Matrix:
    return engine.matrix(values_of(tensor, held_as(tensor.dtype), what))


def memory_order(traced: Tensor) -> list[int] | None:
    """Its axes from the outermost in memory to the innermost, or None if that is their order."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in traced.stride()]
    if not all(strides):
        return None
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


def strides_for(shape: Sequence[int], order: Sequence[int] | None) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def download(matrix: Matrix, dtype: torch.dtype, order: Sequence[int] | None) -> Tensor:
    """In PyTorch's own memory, so that it can be resized and shared as any other."""
    strides = strides_for(matrix.shape, order)
    tensor = torch.empty_strided(matrix.shape, strides, dtype=dtype, device="cpu")
    return tensor.copy_(torch.from_dlpack(matrix)) if matrix.size else tensor
