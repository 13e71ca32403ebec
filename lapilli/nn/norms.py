"""Normalisation layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, ShapeError
from lapilli.engine.dtypes import FLOAT32, INT32
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.graph import stop_gradient
from lapilli.nn.arguments import Sizes, size
from lapilli.nn.module import Module
from lapilli.nn.parameters import Shape, Slot, buffer, parameter

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class LayerNorm(Module):
    """It normalises over the last axes, which have `normalized_shape`."""

    weight: Matrix | None
    bias: Matrix | None

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Engine | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        shape = self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        has_bias = elementwise_affine and bias
        self.weight = parameter(shape, np.ones, device, dtype) if elementwise_affine else None
        self.bias = parameter(shape, np.zeros, device, dtype) if has_bias else None

    def forward(self, x: Matrix) -> Matrix:
        axis = _first_axis(x, self.normalized_shape, "LayerNorm")
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps, begin_axis=axis)


class RMSNorm(Module):
    """It divides by the root mean square over the last axes. `eps=None` is float32's epsilon."""

    weight: Matrix | None

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Engine | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        shape = self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = parameter(shape, np.ones, device, dtype) if elementwise_affine else None

    def forward(self, x: Matrix) -> Matrix:
        axis = _first_axis(x, self.normalized_shape, "RMSNorm")
        eps = _FLOAT32_EPSILON if self.eps is None else self.eps
        return ops.rms_norm(x, self.weight, eps=eps, begin_axis=axis)


def _shape(normalized_shape: Sizes) -> Shape:
    given = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    return tuple([size(each, "normalized_shape") for each in given])


def _first_axis(x: Matrix, shape: Shape, layer: str) -> int:
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{layer}: expected a shape that ends in {list(shape)}, got {list(x.shape)}"
        )
    return -len(shape)


class GroupNorm(Module):
    """It normalises each group of channels of each sample of x `[N, num_channels, ...]`."""

    weight: Matrix | None
    bias: Matrix | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Engine | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = size(num_groups, "num_groups")
        self.num_channels = size(num_channels, "num_channels")
        if num_channels % num_groups:
            raise ArgumentError(f"{num_groups} groups do not divide {num_channels} channels")
        self.eps, self.affine, shape = eps, affine, (self.num_channels,)
        self.weight = parameter(shape, np.ones, device, dtype) if affine else None
        self.bias = parameter(shape, np.zeros, device, dtype) if affine and bias else None

    def forward(self, x: Matrix) -> Matrix:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, eps=self.eps)


class _BatchNorm(Module):
    """In training it uses the batch's statistics, and moves the running ones towards them. In
    evaluation it uses the running ones.
    """

    _ranks: ClassVar[tuple[int, ...]] = (4,)
    _last_axes: ClassVar[str] = "height, width"
    weight: Matrix | None
    bias: Matrix | None
    running_mean: Matrix
    running_var: Matrix
    num_batches_tracked: Matrix

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Engine | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = size(num_features, "num_features")
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.track_running_stats, shape = track_running_stats, (self.num_features,)
        self.weight = parameter(shape, np.ones, device, dtype) if affine else None
        self.bias = parameter(shape, np.zeros, device, dtype) if affine and bias else None
        statistics = {
            "running_mean": buffer(shape, np.zeros, device, dtype),
            "running_var": buffer(shape, np.ones, device, dtype),
            # Checkpoints from before PyTorch 0.4.1 lack the count.
            "num_batches_tracked": Slot((), INT32, device, is_buffer=True, is_optional=True),
        }
        for name, slot in statistics.items():
            setattr(self, name, slot if track_running_stats else None)

    def forward(self, x: Matrix) -> Matrix:
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}: expected [N, {self.num_features}, {self._last_axes}], got "
                f"{list(x.shape)}"
            )
        if self.training or not self.track_running_stats:
            return self._by_own_statistics(x)
        mean, variance = self.running_mean, self.running_var
        return ops.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)

    def _by_own_statistics(self, x: Matrix) -> Matrix:
        mean, variance, count = self._moments(x, (0, *range(2, x.ndim)))
        if self.track_running_stats:
            self.num_batches_tracked += 1
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self._track(mean, variance * (count / (count - 1)), share)
        return ops.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)

    def _moments(self, x: Matrix, axes: tuple[int, ...]) -> tuple[Matrix, Matrix, int]:
        """The float32 mean and biased variance over these axes, and the count of their values."""
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise ShapeError(
                f"{type(self).__name__}: statistics need more than one value for each channel, "
                f"but x is {list(x.shape)}; for the running statistics, call eval()"
            )
        wide = x if x.dtype == FLOAT32 else x.astype(FLOAT32)
        return ops.mean(wide, axes), ops.var(wide, axes), count

    def _track(self, mean: Matrix, variance: Matrix, share: Matrix | float) -> None:
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            wide = running.astype(FLOAT32)
            running.assign((wide + (stop_gradient(new) - wide) * share).astype(running.dtype))


class BatchNorm1d(_BatchNorm):
    """It normalises each channel of x `[N, num_features]` or `[N, num_features, length]`."""

    _ranks = (2, 3)
    _last_axes = "an optional length"


class BatchNorm2d(_BatchNorm):
    """It normalises each channel of x `[N, num_features, height, width]`."""


class InstanceNorm2d(_BatchNorm):
    """It normalises each channel of each sample of x `[N, num_features, height, width]`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Engine | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, x: Matrix) -> Matrix:
        return super().forward(x[None])[0] if x.ndim == 3 else super().forward(x)

    def _by_own_statistics(self, x: Matrix) -> Matrix:
        if self.track_running_stats and self.momentum is not None:
            mean, variance, count = self._moments(x, (2, 3))
            self._track(mean.mean(0), variance.mean(0) * (count / (count - 1)), self.momentum)
        return ops.instance_norm(x, self.weight, self.bias, eps=self.eps)
