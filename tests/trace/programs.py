"""Small programs to record. They share their shapes, so that few shaders are built."""

import numpy as np

from lapilli import ops
from tests.trace.faults import WRONG_EPS, broken

ROWS, WIDTH = 12, 16
NORM = 1  # the index of the block's layer_norm


def random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(np.float32)


def block(engine, seed=0):
    """linear, layer_norm, multiply, add."""
    x = engine.matrix(random(2, ROWS, WIDTH, seed=seed))
    weight, gain = engine.matrix(random(WIDTH, WIDTH, seed=1)), engine.matrix(random(WIDTH, seed=2))
    with engine.scope("block"):
        with engine.scope("mix"):
            y = ops.linear(x, weight, gain)
        with engine.scope("norm"):
            y = ops.layer_norm(y, gain, gain)
        return y * 0.5 + x


def recorded(engine, values="all", seed=0):
    with engine.record(values) as trace:
        block(engine, seed)
    return trace


def faulty(engine, values="all"):
    with broken(engine, WRONG_EPS, contract="layer_norm"):
        return recorded(engine, values)


def names(trace):
    return [op.contract.name for op in trace.ops]


def result(trace):
    return trace.ops[-1].outputs[0].numpy()
