"""Optimisers that follow PyTorch's steps, in place, and that a captured function can call."""

from typing import TYPE_CHECKING, Any

from lapilli.base import spelling as _spelling
from lapilli.optim.algorithms import SGD, AdamW
from lapilli.optim.clipping import clip_grad_norm
from lapilli.optim.optimizer import Optimizer

__all__ = ["SGD", "AdamW", "Optimizer", "clip_grad_norm"]

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> Any:
        raise AttributeError(f"lp.optim has no attribute {name!r}{_spelling.advice(name, __all__)}")
