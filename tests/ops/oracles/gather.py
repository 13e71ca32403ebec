import numpy as np
import torch
import torch.nn.functional as functional


def _take(x, indices, axis):
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def _scatter(x, value, indices):
    """PyTorch leaves the winner among repeated indices open, so NumPy places the elements."""
    sources = np.arange(x.numel()).reshape(x.shape)
    written = x.numel() + np.arange(value.numel()).reshape(value.shape)
    sources[tuple(index.numpy() for index in indices)] = written
    return torch.cat([x.flatten(), value.flatten()])[torch.from_numpy(sources)]


def _scatter_add(x, indices, values, axis=0):
    indices = indices.long() % x.shape[axis]
    if indices.shape == values.shape:
        return x.scatter_add(axis, indices, values)
    return x.index_add(axis, indices.flatten(), values.flatten(axis, axis + indices.ndim - 1))


def _bincount(x, weights=None, *, length):
    """PyTorch's own has no gradient for the weights."""
    if weights is None:
        return torch.bincount(x, minlength=length)
    return weights.new_zeros(length).index_add(0, x, weights)


ORACLES = {
    "embedding": functional.embedding,
    "take": _take,
    "take_along_axis": lambda x, at, axis: x.take_along_dim(at.long() % x.shape[axis], axis),
    "one_hot": lambda indices, classes, dtype: functional.one_hot(indices.long(), classes),
    "index": lambda x, indices: x[tuple(index.long() for index in indices)],
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "bincount": _bincount,
    "nonzero": lambda mask: mask.flatten().nonzero()[:, 0],
    "masked_assign": lambda x, value, mask: torch.where(mask, value, x),
}
