"""The graph of ops: recording it, rewriting it, replaying it, and taking its gradient."""

from lapilli.graph.function import capture
from lapilli.graph.gradients import checkpoint, grad, stop_gradient, value_and_grad, vjp

__all__ = ["capture", "checkpoint", "grad", "stop_gradient", "value_and_grad", "vjp"]
