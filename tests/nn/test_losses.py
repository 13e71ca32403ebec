"""The chunked loss gives PyTorch's cross-entropy and gradients, and never holds all the logits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lapilli as lp
from lapilli import ops
from lapilli.nn import chunked_cross_entropy

RANDOM = np.random.default_rng(0)
HIDDEN, WEIGHT, BIAS = (
    RANDOM.normal(size=shape).astype(np.float32) for shape in ((2, 5, 32), (12, 32), (12,))
)
TARGET = np.array([[3, -100, 0, 11, 7], [-100, -100, -100, 5, 5]], np.int32)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_scaled_and_capped_head_gets_pytorchs_loss_and_gradients(one_engine, reduction):
    def losses(hidden, weight, bias):
        def head(x):
            return 3 * ops.tanh(ops.linear(x, weight, bias) * 0.25)

        return chunked_cross_entropy(head, hidden, TARGET, reduction=reduction, chunk_size=4)

    hidden, weight, bias = leaves = [
        torch.tensor(x, requires_grad=True) for x in (HIDDEN, WEIGHT, BIAS)
    ]
    logits = 3 * torch.tanh((hidden @ weight.T + bias) * 0.25)
    expected = torch.nn.functional.cross_entropy(
        logits.mT, torch.tensor(TARGET).long(), reduction=reduction
    )
    cotangent = np.linspace(1, 2, expected.numel(), dtype=np.float32).reshape(expected.shape)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(cotangent))

    loss, pullback = lp.vjp(losses, *map(one_engine.matrix, (HIDDEN, WEIGHT, BIAS)))
    assert_allclose(loss.numpy(), expected.detach(), rtol=1e-5)
    for ours, theirs in zip(pullback(one_engine.matrix(cotangent)), gradients, strict=True):
        assert_allclose(ours.numpy(), theirs, atol=1e-5)


@pytest.mark.parametrize(
    "transform", [lambda function: function, lp.capture], ids=["eager", "captured"]
)
def test_neither_pass_holds_all_the_logits(transform):
    tokens, classes = 512, 2048
    with lp.Engine(binding="direct") as engine:
        weight = engine.ones((classes, 4))

        def loss(hidden, target):
            return chunked_cross_entropy(
                lambda x: ops.linear(x, weight), hidden, target, chunk_size=32
            )

        step = transform(lp.value_and_grad(loss))
        value, _ = step(engine.ones((tokens, 4)), engine.zeros(tokens, "int32"))
        assert_allclose(value.numpy(), np.log(classes), rtol=1e-5)
        assert engine.memory().peak_bytes < 4 * tokens * classes / 2


def test_no_tokens_give_a_sum_of_zero(one_engine):
    hidden, target = one_engine.zeros((0, 4)), one_engine.zeros(0, "int32")
    assert chunked_cross_entropy(lambda x: x, hidden, target, reduction="sum").numpy() == 0


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"head": WEIGHT}, "head must be a module or a function"),
        ({"head": lambda x: x[:1]}, r"logits \[10, classes\] .* but gave \[1, 32\]"),
        ({"target": TARGET.T}, r"target \[5, 2\] must have a class for each"),
        ({"target": TARGET * 1.0}, "must hold int32 classes"),
        ({"target": TARGET.clip(0) + 21}, "the index 32 is out of range"),
        ({"chunk_size": 0}, "chunk_size"),
    ],
)
def test_a_bad_argument_is_named(one_engine, changed, message):
    arguments = {"head": lambda x: x, "hidden": one_engine.matrix(HIDDEN), "target": TARGET}
    with pytest.raises(lp.LapilliError, match=message):
        chunked_cross_entropy(**arguments | changed).numpy()
