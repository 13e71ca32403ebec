import torch
from torch.utils import _pytree


def assert_alike(found, expected, share=1e-4):
    """Types and shapes are the same, and floats agree to a share of each tensor's scale."""
    for ours, theirs in zip(*map(_pytree.tree_leaves, (found, expected)), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, torch.Tensor):
            floats = theirs.is_floating_point() and theirs.numel()
            limit = share * theirs.detach().abs().max().item() if floats else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=limit)
        else:
            assert ours == theirs


def contracts(trace):
    return {part.contract.name for op in trace.ops for part in op.parts or [op]}
