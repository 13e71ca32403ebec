import numpy as np
import torch
import torch.nn.functional as functional


def _take(x, indices, axis):
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def _scatter(x, value, indices):
    """PyTorch leaves the winner among repeated indices open, and NumPy takes the last."""
    array = x.numpy().copy()
    array[tuple(index.numpy() for index in indices)] = value.numpy()
    return torch.from_numpy(np.asarray(array))


ORACLES = {
    "embedding": functional.embedding,
    "take": _take,
    "take_along_axis": lambda x, at, axis: x.take_along_dim(at.long() % x.shape[axis], axis),
    "one_hot": lambda indices, classes, dtype: functional.one_hot(indices.long(), classes),
    "index": lambda x, indices: x[tuple(index.long() for index in indices)],
    "scatter": _scatter,
    "nonzero": lambda mask: mask.flatten().nonzero()[:, 0],
    "masked_assign": lambda x, value, mask: torch.where(mask, value, x),
}
