"""A small transformer in PyTorch, and its port to `lp.nn`, in which mistakes can be planted."""

import numpy as np
import torch

import lapilli as lp
from lapilli import ops

WIDTH, HEADS, TOKENS = 32, 2, 6
HEAD_DIM = WIDTH // HEADS
ANGLES = np.arange(TOKENS)[:, None] * 1e4 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
TABLES = [torch.tensor(f(ANGLES), dtype=torch.float32) for f in (np.cos, np.sin)]


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        cos, sin = (table.to(x.dtype) for table in TABLES)

        def rotated(y):
            a, b = y.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        weights = torch.softmax(rotated(q) @ rotated(k).transpose(2, 3) / HEAD_DIM**0.5, -1)
        return self.out((weights @ v).transpose(1, 2).flatten(2)), weights


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = torch.nn.LayerNorm(WIDTH), Attention()
        self.up, self.act = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.GELU()
        self.down, self.twice = torch.nn.Linear(2 * WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attn(self.norm(x))[0]
        return x + self.twice(self.twice(self.down(0.5 * self.act(self.up(x)))))


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(), Block())
        self.head = torch.nn.Linear(WIDTH, 8)

    def forward(self, x):
        return 3 * self.head(self.blocks(x))


class PortedAttention(lp.nn.Module):
    """It takes `[batch * tokens, width]`."""

    def __init__(self, mistake):
        self.mistake = mistake
        self.q, self.k, self.v, self.out = (lp.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def rotated(self, y):
        if self.mistake != "written-out rotation":
            base = 1e5 if self.mistake == "base" else 1e4
            interleaved = self.mistake in ("rotation", "permuted for the rotation")
            return ops.rope(y, np.arange(TOKENS), base=base, interleaved=interleaved)
        cos, sin = (y.engine.matrix(f(ANGLES)) for f in (np.cos, np.sin))
        a, b = y[..., 0::2], y[..., 1::2]
        return ops.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(y.shape)

    def forward(self, x):
        heads = (-1, TOKENS, HEADS, HEAD_DIM)
        q, k, v = (f(x).reshape(heads).swapaxes(1, 2) for f in (self.q, self.k, self.v))
        causal, scale = self.mistake == "causal", 1 if self.mistake == "attention scale" else None
        y = ops.attention(self.rotated(q), self.rotated(k), v, causal=causal, scale=scale)
        return self.out((y if self.mistake == "heads" else y.swapaxes(1, 2)).reshape(x.shape))


class PortedBlock(lp.nn.Module):
    def __init__(self, mistake):
        self.mistake = mistake
        self.norm = lp.nn.LayerNorm(WIDTH, 1e-6 if mistake == "eps" else 1e-5)
        self.attn, self.up = PortedAttention(mistake), lp.nn.Linear(WIDTH, 2 * WIDTH)
        self.act = lp.nn.GELU("tanh" if mistake == "gelu" else "none")
        self.down, self.twice = lp.nn.Linear(2 * WIDTH, WIDTH), lp.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        attended = self.attn(self.norm(x))
        x = attended if self.mistake == "residual" else x + attended
        y = self.up(x) if self.mistake == "no activation" else self.act(self.up(x))
        y = self.twice(self.down((0.25 if self.mistake == "scale" else 0.5) * y))
        y = self.twice(y + 0.125 if self.mistake == "between calls" else y)
        return y if self.mistake == "last residual" else x + y


class Port(lp.nn.Module):
    """The mistake is in its second block, or in its own code."""

    def __init__(self, mistake=None):
        self.factor = 2 if mistake == "root" else 3
        self.blocks = lp.nn.Sequential(PortedBlock(None), PortedBlock(mistake))
        self.head = lp.nn.Linear(WIDTH, 8)

    def forward(self, x):
        return self.factor * self.head(self.blocks(x.reshape(-1, WIDTH)))


def original():
    """The model and its input."""
    torch.manual_seed(0)
    model = Original().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model, torch.randn(2, TOKENS, WIDTH)


def ported(engine, model, mistake=None):
    state = {name: tensor.float().numpy().copy() for name, tensor in model.state_dict().items()}
    interleaving = np.arange(WIDTH).reshape(HEADS, 2, -1).swapaxes(1, 2).ravel()
    orders = {
        "permuted for the rotation": dict.fromkeys(("attn.q", "attn.k"), interleaving),
        "interleaved rows": {"attn.q": interleaving},
        "shuffled rows": {"up": np.random.default_rng(0).permutation(2 * WIDTH)},
    }
    for name, order in orders.get(mistake, {}).items():
        for key in (f"blocks.1.{name}.weight", f"blocks.1.{name}.bias"):
            state[key] = state[key][order]
    if mistake == "transposed":
        state["blocks.1.attn.v.weight"] = state["blocks.1.attn.v.weight"].T
    if mistake == "bias":
        state["blocks.1.down.bias"] *= 0
    if mistake == "other weight":
        state["blocks.1.up.weight"] = state["blocks.0.up.weight"]
    port = Port(mistake).to(engine).eval()
    port.load_state_dict(state)
    return port


def traced(engine, function, x, dtype="float32", values="all"):
    matrix = engine.matrix(x.float().numpy(), dtype)
    with engine.record(values=values) as trace:
        function(matrix)
    return trace
