"""How each engine takes a training step of a small net, from a batch on the host to its loss.

Lapilli's layers take PyTorch's arguments, so one function builds a net from either library.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engines import Arrays, Loaded

CLASSES = 10


def _mlp(nn: Any) -> Any:
    blocks = [[nn.Linear(n, 512), nn.LayerNorm(512), nn.GELU()] for n in (784, 512, 512)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(512, CLASSES))


def _cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 64, CLASSES)),
    )


def _transformer(nn: Any) -> Any:
    def attend(*qkv: Any) -> Any:
        if hasattr(nn, "functional"):
            return nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        from lapilli import ops

        return ops.attention(*qkv, causal=True)

    class Block(nn.Module):
        def __init__(self, width: int = 256, heads: int = 4) -> None:
            super().__init__()
            self.heads, self.out = heads, nn.Linear(width, width)
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.mlp, self.head = (
                nn.Sequential(nn.LayerNorm(width), *layers),
                nn.Linear(width, CLASSES),
            )

        def forward(self, x: Any) -> Any:
            qkv = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1)
            attended = attend(*(qkv[:, :, part].swapaxes(1, 2) for part in range(3)))
            x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
            return self.head((x + self.mlp(x)).mean(1))

    return Block()


# row -> the net, and the shape of a batch
NETS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "train_mlp": (_mlp, (256, 784)),
    "train_cnn": (_cnn, (32, 3, 32, 32)),
    "train_transformer": (_transformer, (4, 128, 256)),
}


def lapilli(row: str, folder: Path, inputs: Arrays, trains: bool = True) -> Loaded:
    import lapilli as lp

    engine = lp.Engine(os.environ.get("LAPILLI_DEVICE", ""), "direct")
    net = NETS[row][0](lp.nn).to(engine)
    net.load_state_dict(dict(np.load(folder / f"{row}.weights.npz")))
    optimizer = lp.optim.AdamW(net)

    def loss_of(model: Any, x: lp.Matrix, labels: lp.Matrix) -> lp.Matrix:
        return lp.ops.cross_entropy(model(x), labels)

    @lp.capture
    def step(x: lp.Matrix, labels: lp.Matrix) -> lp.Matrix:
        if not trains:
            return loss_of(net, x, labels)
        loss, grads = lp.value_and_grad(loss_of)(net, x, labels)
        optimizer.step(grads)
        return loss

    return lambda: step(*map(engine.matrix, inputs)).numpy(), engine.device.name


def torchvulkan(row: str, folder: Path, inputs: Arrays) -> Loaded:
    import torch
    import torchvulkan  # noqa: F401 - registers the device

    net = NETS[row][0](torch.nn)
    weights = np.load(folder / f"{row}.weights.npz")
    net.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    optimizer = torch.optim.AdamW(net.to("vulkan").parameters())
    x, labels = torch.from_numpy(inputs[0]), torch.from_numpy(inputs[1]).long()

    def run() -> np.ndarray:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(x.to("vulkan")), labels.to("vulkan"))
        loss.backward()
        optimizer.step()
        return loss.detach().cpu().numpy()

    return run, "weights on the vulkan device"


TRAINERS: dict[str, Callable[[str, Path, Arrays], Loaded]] = {
    "lapilli": lapilli,
    "lapilli-forward": lambda *row: lapilli(*row, trains=False),
    "torchvulkan": torchvulkan,
}
