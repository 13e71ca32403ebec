"""The rows of the comparison as PyTorch modules: what the peers run, or are exported from."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as functional

Tensor = torch.Tensor


class Workload(torch.nn.Module):
    """`function(weights, *inputs)`, with the weights of `<row>.weights.npz` as buffers."""

    def __init__(self, row: str, folder: Path) -> None:
        super().__init__()
        self.function = FUNCTIONS[row]
        for name, array in np.load(folder / f"{row}.weights.npz").items():
            self.register_buffer(name.replace(".", "_"), torch.from_numpy(array))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(lambda name: getattr(self, name.replace(".", "_"), None), *inputs)


Weights = Callable[[str], Tensor]


def resnet18(w: Weights, x: Tensor) -> Tensor:
    def unit(x: Tensor, conv: str, norm: str, stride: int, padding: int) -> Tensor:
        x = functional.conv2d(x, w(f"{conv}.weight"), None, stride, padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(w(f"{norm}.{part}") for part in parts))

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = unit(x, f"{name}.conv1", f"{name}.bn1", stride, 1).relu()
            y = unit(y, f"{name}.conv2", f"{name}.bn2", 1, 1)
            if stride > 1:
                x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, 0)
            x = (x + y).relu()
    x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
    return functional.linear(x, w("fc.weight"), w("fc.bias"))


def minilm(w: Weights, ids: Tensor) -> Tensor:
    """Every text has the full length, so the peers are spared a mask."""
    texts, length, heads, width = 8, 64, 12, 384

    def dense(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, w(f"{name}.weight"), w(f"{name}.bias"))

    def norm(x: Tensor, name: str) -> Tensor:
        parameters = w(f"{name}.LayerNorm.weight"), w(f"{name}.LayerNorm.bias")
        return functional.layer_norm(x, (width,), *parameters, 1e-12)

    x = functional.embedding(ids, w("embeddings.word_embeddings.weight"))
    x = norm(x + w("places"), "embeddings")
    for layer in range(6):
        name = f"encoder.layer.{layer}"
        q, k, v = (
            dense(x, f"{name}.attention.self.{part}")
            .reshape(texts, length, heads, -1)
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        y = dense(y.reshape(1, texts * length, width), f"{name}.attention.output.dense")
        x = norm(x + y, f"{name}.attention.output")
        y = dense(functional.gelu(dense(x, f"{name}.intermediate.dense")), f"{name}.output.dense")
        x = norm(x + y, f"{name}.output")
    pooled = x.reshape(1, texts, length, width).mean(2)
    return pooled / (pooled * pooled).sum(-1, keepdim=True).sqrt()


def linear(w: Weights, x: Tensor) -> Tensor:
    return functional.linear(x, w("weight"), w("bias"))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "linear": linear,
    "linear_row": linear,
    "layer_norm": lambda w, x: functional.layer_norm(x, (768,), w("weight"), w("bias")),
    "group_norm": lambda w, x: functional.group_norm(x, 32, w("weight"), w("bias")),
    "conv2d": lambda w, x: functional.conv2d(x, w("weight"), w("bias"), padding=1),
    "attention": lambda w, q, k, v: functional.scaled_dot_product_attention(q, k, v),
    "resnet18": resnet18,
    "minilm": minilm,
}
