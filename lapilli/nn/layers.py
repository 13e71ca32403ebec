"""Linear layers, embeddings, activations and dropout."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lapilli import ops
from lapilli.base.errors import ArgumentError, UnsupportedError
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.engine import Engine
from lapilli.engine.matrix import Matrix
from lapilli.graph.gradients import stop_gradient
from lapilli.nn.arguments import size
from lapilli.nn.module import Module
from lapilli.nn.parameters import Shape, Weight, fan_in_uniform, parameter


class Linear(Module):
    """`x @ weight.T + bias`, with a weight `[out_features, in_features]` that may be quantised.

    With `round_inputs`, a float32 x may be rounded beside a 16-bit or quantised weight, as in
    `ops.linear`. That lets the product run on matrix hardware.
    """

    weight: Weight
    bias: Matrix | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Engine | None = None,
        dtype: DTypeLike = None,
        *,
        round_inputs: bool = False,
    ) -> None:
        self.in_features = size(in_features, "in_features")
        self.out_features = size(out_features, "out_features")
        self.round_inputs = round_inputs
        initial = partial(fan_in_uniform, self.in_features)
        self.weight = parameter((self.out_features, self.in_features), initial, device, dtype)
        self.bias = parameter((self.out_features,), initial, device, dtype) if bias else None

    def forward(self, x: Matrix) -> Matrix:
        weight = self.weight
        is_narrow = not isinstance(weight, Matrix) or weight.dtype != FLOAT32
        rounds = self.round_inputs and is_narrow and x.dtype == FLOAT32
        if isinstance(x, Matrix) and x.ndim == 1:
            return ops.linear(x[None], weight, self.bias, round_inputs=rounds)[0]
        return ops.linear(x, weight, self.bias, round_inputs=rounds)


class Embedding(Module):
    """A table `[num_embeddings, embedding_dim]` that may be quantised, read by int32 indices."""

    weight: Weight

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Engine | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        if max_norm is not None or scale_grad_by_freq:
            refused = "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
            raise UnsupportedError(f"Embedding: {refused} is not supported")
        self.num_embeddings = size(num_embeddings, "num_embeddings")
        self.embedding_dim = size(embedding_dim, "embedding_dim")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ArgumentError(
                f"padding_idx is {padding_idx}, but there are {num_embeddings} rows"
            )
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        initial = partial(_normal_table, self.padding_idx)
        self.weight = parameter((self.num_embeddings, self.embedding_dim), initial, device, dtype)

    def forward(self, indices: Matrix) -> Matrix:
        rows = ops.embedding(indices, self.weight)
        if self.padding_idx is None:
            return rows
        # As in PyTorch, the padding row gets no gradient, so training leaves it as it is.
        is_padding = (indices == self.padding_idx)[..., None]
        return ops.where(is_padding, stop_gradient(rows), rows)


def _normal_table(padding_idx: int | None, shape: Shape) -> Array:
    table = np.random.standard_normal(shape)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table


class Identity(Module):
    """It returns its input. Its constructor ignores its arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """It joins the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Matrix) -> Matrix:
        return ops.flatten(x, self.start_dim, self.end_dim)


class Tanh(Module):
    def forward(self, x: Matrix) -> Matrix:
        return ops.tanh(x)


class Sigmoid(Module):
    def forward(self, x: Matrix) -> Matrix:
        return ops.sigmoid(x)


class Softmax(Module):
    """Without `dim`, it follows PyTorch: axis 0 of an input with 1 or 3 axes, and else axis 1."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Matrix) -> Matrix:
        implicit = 0 if x.ndim in (0, 1, 3) else 1
        return ops.softmax(x, implicit if self.dim is None else self.dim)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Matrix) -> Matrix:
        result = ops.leaky_relu(x, self.negative_slope)
        return _written(x, result) if self.inplace else result


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Matrix) -> Matrix:
        return _written(x, ops.relu(x)) if self.inplace else ops.relu(x)


class SiLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Matrix) -> Matrix:
        return _written(x, ops.silu(x)) if self.inplace else ops.silu(x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r:.60}")
        self.approximate = approximate

    def forward(self, x: Matrix) -> Matrix:
        return ops.gelu(x, self.approximate)


class Dropout(Module):
    """In training, it zeroes each element with probability `p`, and scales up the others."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ArgumentError(f"p must be from 0 to 1, not {p!r}")
        self.p, self.inplace = p, inplace

    def forward(self, x: Matrix) -> Matrix:
        if not self.training or self.p == 0:
            return x
        dropped = ops.dropout(x, self.p)
        return _written(x, dropped) if self.inplace else dropped


def _written(x: Matrix, values: Matrix) -> Matrix:
    x.assign(values)
    return x
