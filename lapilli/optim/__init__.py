"""Optimisers that follow PyTorch's steps, in place, and that a captured function can call."""

from lapilli.optim.algorithms import SGD, AdamW
from lapilli.optim.clipping import clip_grad_norm
from lapilli.optim.optimizer import Optimizer

__all__ = ["SGD", "AdamW", "Optimizer", "clip_grad_norm"]
