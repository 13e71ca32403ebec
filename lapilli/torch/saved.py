"""What the forward graph keeps for the backward one stays on the device, behind an empty tensor."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lapilli import Matrix

_matrices: Any = WeakIdKeyDictionary()  # by storage, which is all that `detach` keeps


def can_stay() -> bool:
    """Not if a hook, such as `save_on_cpu`, wants to look at it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def stand_in(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """A tensor of its shape, with one element in memory. The matrix goes when that does."""
    fill = math.nan if dtype.is_floating_point else 0
    tensor = torch.full((), fill, dtype=dtype, device="cpu").expand(matrix.shape)
    _matrices[tensor.untyped_storage()] = matrix
    return tensor


def behind(tensor: Tensor) -> Matrix | None:
    matrix: Matrix | None = _matrices.get(tensor.untyped_storage())
    return matrix
