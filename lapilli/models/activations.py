"""Activation functions, by the names that transformers' configs give them."""

from collections.abc import Callable
from functools import partial

from lapilli import Matrix, ops
from lapilli.io.config import Config

ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate="tanh"),
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
}


def read_activation(config: Config, key: str, default: str | None = None) -> str:
    return config.choice(key, ACTIVATIONS, "the activation", default)
