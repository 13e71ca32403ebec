import torch
import torch.nn.functional as functional


def _gather(x, indices, axis=0):
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


ORACLES = {
    "embedding": functional.embedding,
    "gather": _gather,
    "gather_elements": lambda x, at, axis: torch.gather(x, axis, at.long() % x.shape[axis]),
}
