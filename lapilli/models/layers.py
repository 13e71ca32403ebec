"""Ops together with their weights, under the names that PyTorch's modules give them."""

import numpy as np

from lapilli import Matrix, ops
from lapilli.models.weights import Weights


class Linear:
    """One `linear` op. Several layers that read the same input are stacked into one."""

    def __init__(
        self, weights: Weights, *names: str, inputs: int, outputs: int, bias: bool = True
    ) -> None:
        def stacked(part: str, *shape: int) -> Matrix:
            arrays = [weights.read(f"{name}.{part}", shape) for name in names]
            whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            return weights.upload(whole, f"{names[0]}.{part}")

        self._weight = stacked("weight", outputs, inputs)
        self._bias = stacked("bias", outputs) if bias else None

    def __call__(self, x: Matrix) -> Matrix:
        # Whoever loads a model in 16 bits has asked for their precision.
        mixed = x.dtype != self._weight.dtype
        return ops.linear(x, self._weight, self._bias, round_inputs=mixed)


class LayerNorm:
    def __init__(
        self, weights: Weights, name: str, width: int, eps: float, *, bias: bool = True
    ) -> None:
        self._weight = weights.load(f"{name}.weight", [width])
        self._bias = weights.load(f"{name}.bias", [width]) if bias else None
        self._eps = eps

    def __call__(self, x: Matrix) -> Matrix:
        return ops.layer_norm(x, self._weight, self._bias, eps=self._eps)


class ConvNorm:
    """A convolution that keeps the size but for its stride, and the BatchNorm after it."""

    def __init__(
        self, weights: Weights, conv: str, norm: str, inputs: int, size: int, stride: int = 1
    ) -> None:
        self._weight = weights.load(f"{conv}.weight", [None, inputs, size, size])
        self.channels = self._weight.shape[0]
        parts = ("running_mean", "running_var", "weight", "bias")
        self._norm = [weights.load(f"{norm}.{part}", [self.channels]) for part in parts]
        self._stride = stride
        self._padding = size // 2

    def __call__(self, x: Matrix) -> Matrix:
        x = ops.conv2d(x, self._weight, stride=self._stride, padding=self._padding)
        mean, variance, weight, bias = self._norm
        return ops.batch_norm(x, mean, variance, weight, bias)
