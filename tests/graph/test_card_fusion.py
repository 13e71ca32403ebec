"""The fusions that save a GPU its conversions, on an emulated card. The results are PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

import lapilli as lp
from lapilli import ops

RANDOM = np.random.default_rng(0)
X, NORM = RANDOM.standard_normal((12, 32)), RANDOM.uniform(0.5, 1.5, 32)
WEIGHTS = RANDOM.standard_normal((3, 32, 32)) / 32**0.5


def traced(engine, function, *arguments):
    """Return a captured function's results, and the names of the parts of each op that ran."""
    with engine.record() as trace:
        results = lp.capture(function)(*arguments)
    assert trace.check().ok
    names = [[part.contract.name for part in op.parts or [op]] for op in trace.ops]
    return [y.numpy() for y in results], names, trace


def linear(x, weight):
    return ops.linear(x, weight, round_inputs=True)


def test_a_gated_layer_converts_its_rows_in_the_norm_and_gates_in_an_epilogue(emulated):
    card = emulated("amd-rdna3")
    norm, gate, up = card.matrix(NORM), *(card.matrix(w, "float16") for w in WEIGHTS[:2])

    def layer(x):
        x = ops.rms_norm(x, norm, eps=1e-5)
        return [linear(x, up) * ops.silu(linear(x, gate))]

    (y,), _, trace = traced(card, layer, card.matrix(X))
    assert [[d.kernel for d in op.dispatches] for op in trace.ops] == [
        ["norm", "gemm/cooperative", "gemm/cooperative"]
    ]
    x, weights = functional.rms_norm(torch.tensor(X), [32], torch.tensor(NORM), 1e-5), WEIGHTS
    expected = functional.silu(x @ weights[0].T) * (x @ weights[1].T)
    np.testing.assert_allclose(y, expected, atol=1e-2)


def test_a_norm_that_is_returned_and_weights_of_another_type_stay_apart(emulated):
    card = emulated("amd-rdna3")
    types = ("float16", "float32", "float16")
    weights = [card.matrix(w, dtype) for w, dtype in zip(WEIGHTS, types, strict=True)]

    def layer(x):
        x = ops.rms_norm(x, eps=1e-5)
        return [x, *(linear(x, weight) for weight in weights)]

    (normed, *products), names, _ = traced(card, layer, card.matrix(X))
    assert sorted(names) == [["linear"], ["linear", "linear"], ["rms_norm"]]
    np.testing.assert_allclose(products, normed @ WEIGHTS.swapaxes(1, 2), atol=1e-2)


@pytest.mark.parametrize(
    ("x_type", "rounds", "is_fused"),
    [("float16", True, True), ("float16", False, False), ("bfloat16", True, False)],
)
def test_a_product_takes_in_a_widening_only_from_the_type_that_it_rounds_to(
    emulated, x_type, rounds, is_fused
):
    card = emulated("amd-rdna3")
    x, weight = card.matrix(X.reshape(12, 2, 16), x_type), card.matrix(WEIGHTS[0], "float16")

    def layer(x):
        return [ops.linear(x.astype("float32").reshape(12, 32), weight, round_inputs=rounds)]

    (y,), names, _ = traced(card, layer, x)
    assert names == ([["copy", "linear"]] if is_fused else [["copy"], ["linear"]])
    assert y.dtype == np.float32
    exact = x.numpy().astype(np.float64).reshape(12, 32) @ weight.numpy().astype(np.float64).T
    np.testing.assert_allclose(y, exact, atol=1e-4)
