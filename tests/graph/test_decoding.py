"""A decoder's step as a user would write it, and what capture makes of it."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops

WIDTH, HEADS, KEY_HEADS, HEAD, HIDDEN, CAPACITY = 256, 4, 2, 64, 320, 64


class Layer:
    def __init__(self, engine, stored):
        random = np.random.default_rng(0)

        def weight(*shape):
            values = random.normal(size=shape) / np.sqrt(shape[-1])
            return (
                lp.quantize(values, stored, engine=engine)
                if "q" in stored
                else engine.matrix(values, stored)
            )

        self.q, self.k, self.v = (weight(n * HEAD, WIDTH) for n in (HEADS, KEY_HEADS, KEY_HEADS))
        self.gate, self.up = weight(HIDDEN, WIDTH), weight(HIDDEN, WIDTH)
        self.out, self.down = weight(WIDTH, WIDTH), weight(WIDTH, HIDDEN)
        self.norms = [engine.matrix(random.uniform(0.5, 2, WIDTH)) for _ in range(2)]
        self.keys, self.values = (engine.zeros((KEY_HEADS, CAPACITY, HEAD)) for _ in range(2))

    def __call__(self, x, position, length):
        h = ops.rms_norm(x, self.norms[0])
        q, k, v = (ops.linear(h, w).reshape(-1, 1, HEAD) for w in (self.q, self.k, self.v))
        self.keys[:, position] = ops.rope(k, position)
        self.values[:, position] = v
        cached = self.keys[None], self.values[None]
        y = ops.attention(ops.rope(q, position)[None], *cached, key_lengths=length)
        x = x + ops.linear(y.reshape(1, WIDTH), self.out)
        h = ops.rms_norm(x, self.norms[1])
        return x + ops.linear(
            ops.silu(ops.linear(h, self.gate)) * ops.linear(h, self.up), self.down
        )


@pytest.mark.thorough(binding="kompute")
@pytest.mark.turns(2)
@pytest.mark.parametrize("stored", ["q4_0", "float16", "float32"])
def test_a_plain_layer_takes_nine_dispatches_at_most_and_gives_the_same(engine, stored):
    eager, step = Layer(engine, stored), lp.capture(Layer(engine, stored).__call__)
    for position in range(3):
        x = engine.matrix(np.random.default_rng(position).normal(size=(1, WIDTH)))
        arguments = x, engine.matrix([position]), engine.matrix([position + 1])
        with engine.record("all") as trace:
            result = step(*arguments)
        np.testing.assert_allclose(result.numpy(), eager(*arguments).numpy(), atol=1e-4)
    assert trace.check().ok
    own = [op for op in trace.ops if op.contract.name not in ("copy", "assign")]
    assert sum(len(op.dispatches) for op in own) <= 9


def test_products_do_not_merge_across_a_write_to_what_they_read(one_engine):
    weights = [one_engine.matrix(np.eye(32) * scale) for scale in (1, 2)]

    def twice(x):
        first = ops.linear(x, weights[0])
        x[0, 0] = 5
        return first, ops.linear(x, weights[1])

    first, second = lp.capture(twice)(one_engine.ones((1, 32)))
    assert (first[0, 0].item(), second[0, 0].item()) == (1, 10)
