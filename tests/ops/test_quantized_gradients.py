"""The quantised product's gradient: each format, small gradients, and large weights."""

from dataclasses import replace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.engine.bindings.emulated import cards
from lapilli.ops.quantized.backward import quantized_linear_backward
from lapilli.ops.quantized.formats import FORMATS
from tests import glslang
from tests.engine.profiles import CARD
from tests.ops.test_quantized import drawn


def row_errors(engine, weight, values, grad, round_inputs=False):
    """Return each row's relative error in the gradient of x, and the backward op's arithmetic."""
    x = engine.zeros((len(grad), weight.shape[1]))
    _, pullback = lp.vjp(lambda x: ops.linear(x, weight, round_inputs=round_inputs), x)
    with engine.record(values="none") as trace:
        (dx,) = pullback(engine.matrix(grad))
    (op,) = [op for op in trace.ops if op.contract.name == "quantized_linear_backward"]
    exact = grad.astype(np.float64) @ values
    errors = np.linalg.norm(dx.numpy() - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return errors, dict(op.arithmetic)


def gradient(rows, out):
    return np.random.default_rng(rows).standard_normal((rows, out), np.float32)


@pytest.fixture
def matrix_hardware():
    if "cooperative_matrix" in glslang.missing_features():
        glslang.skip_if_any(["cooperative"])


@pytest.mark.thorough
@pytest.mark.turns(4)
@pytest.mark.parametrize("name", FORMATS)
def test_each_kernel_reads_a_format_as_gguf_does(one_engine, emulated, matrix_hardware, name):
    card = emulated("amd-rdna3")
    for engine, round_inputs, most in (
        (one_engine, False, 1e-6),
        (card, False, 1e-6),
        (card, True, 1e-3),
    ):
        weight, values = drawn(engine, name, rows=37, width=512)
        grad = engine.matrix(gradient(3, 37))
        dx = quantized_linear_backward(grad, weight, round_inputs=round_inputs).numpy()
        exact = gradient(3, 37) @ values.astype(np.float64)
        assert np.linalg.norm(dx - exact) < most * np.linalg.norm(exact)


def test_matrix_hardware_keeps_gradients_of_any_size(emulated, matrix_hardware):
    engine = emulated("amd-rdna3")
    sizes = np.logspace(-30, 30, 13, dtype=np.float32)[:, None]
    weight, values = drawn(engine, "q8_0", rows=40, width=32)
    errors, arithmetic = row_errors(engine, weight, values, sizes * gradient(13, 40), True)
    assert arithmetic["rounded"] == "float16"
    assert errors.max() < 1e-3


def test_a_row_that_is_zero_or_not_finite_leaves_the_others_alone(emulated, matrix_hardware):
    engine = emulated("amd-rdna3")
    weight, values = drawn(engine, "q8_0", rows=40, width=32)
    grad = gradient(4, 40)
    grad[0], grad[1, 3], grad[2, 5] = 0, np.nan, np.inf
    dx = quantized_linear_backward(engine.matrix(grad), weight, round_inputs=True).numpy()
    assert not dx[0].any()
    assert not np.isfinite(dx[1:3]).any()
    np.testing.assert_allclose(dx[3], grad[3] @ values, atol=0.02)


@pytest.mark.parametrize(("round_inputs", "most"), [(False, 1e-6), (True, 1e-3)])
def test_a_weight_that_no_binding_can_reach_is_taken_in_slabs(matrix_hardware, round_inputs, most):
    card = CARD["amd-rdna3"]
    card = replace(card, limits=replace(card.limits, storage_range=100 * 80))
    with lp.Engine(cards.emulate(card)) as engine:
        weight, values = drawn(engine, "q8_0", rows=203, width=64)  # a row has 80 bytes
        errors, _ = row_errors(engine, weight, values, 1e-9 * gradient(2, 203), round_inputs)
    assert errors.max() < most


@pytest.mark.thorough
def test_the_backward_pass_keeps_no_copy_of_the_weight():
    with lp.Engine(binding="direct") as engine:
        weight, values = drawn(engine, "q4_0", rows=3500, width=1024)
        errors, _ = row_errors(engine, weight, values, gradient(12, 3500))
        assert errors.max() < 1e-5
        memory = engine.memory()
        assert memory.live_bytes < 1.1 * weight.nbytes
        assert memory.peak_bytes < weight.nbytes + 0.6 * values.nbytes
