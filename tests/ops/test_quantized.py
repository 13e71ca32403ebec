"""Quantised weights, against the gguf package."""

import gguf
import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.ops.quantized.formats import FORMATS
from tests.ops.oracles.quantized import dequantized
from tests.trace import faults


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def drawn(engine, name, rows=21, width=768):
    blocks = FORMATS[name].random_blocks(rows, width).reshape(rows, -1)
    return engine.quantized(blocks, name, (rows, width)), dequantized(blocks, name)


def assert_near(result, expected):
    np.testing.assert_allclose(result.numpy(), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.turns(1)
@pytest.mark.parametrize("name", FORMATS)
def test_every_kernel_reads_a_format_as_gguf_does(one_engine, name):
    weight, values = drawn(one_engine, name)
    assert (weight.format, weight.shape) == (name, values.shape)
    assert_near(weight.dequantize(), values)
    assert_near(ops.embedding(one_engine.matrix([20, 0]), weight), values[[20, 0]])
    for rows in (1, 40):
        x = np.random.default_rng(rows).normal(size=(rows, 768)).astype(np.float32)
        assert_near(ops.linear(one_engine.matrix(x), weight), x @ values.T)


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_quantize_makes_the_blocks_that_gguf_makes(engine, name):
    values = np.random.default_rng(0).standard_t(3, (7, 96)).astype(np.float32)
    values[3] = 0
    blocks = gguf.quantize(values, kind(name))
    for weight in (
        lp.quantize(values, name, engine=engine),
        lp.quantize(engine.matrix(values), name),
    ):
        assert np.array_equal(weight.dequantize().numpy(), gguf.dequantize(blocks, kind(name)))
        assert blocks.nbytes <= weight.nbytes < blocks.nbytes + 16 * len(values)


def test_a_weight_is_held_once_however_it_is_used(binding):
    with lp.Engine(binding=binding) as engine:
        weight, _ = drawn(engine, "q4_0", 2048, 1024)
        for rows in (1, 40, 1, 40):
            ops.linear(engine.ones((rows, 1024)), weight).numpy()
        assert engine.memory().live_bytes < 1.1 * weight.nbytes


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda e, q: lp.quantize(e.ones((2, 33)), "q4_0"), lp.ShapeError, "multiple of 32"),
        (lambda e, q: lp.quantize(e.ones((2, 256)), "q4_k"), lp.ArgumentError, "q4_0 and q8_0"),
        (lambda e, q: lp.quantize(e.full((1, 32), np.nan), "q8_0"), lp.LimitError, "nan"),
        (lambda e, q: e.quantized(bytes(18), "iq2_s", (1, 32)), lp.ArgumentError, "iq2_s"),
        (lambda e, q: e.quantized(bytes(17), "q4_0", (1, 32)), lp.ShapeError, "18 bytes.*17"),
        (lambda e, q: e.quantized(np.ones(18), "q4_0", (1, 32)), lp.DTypeError, "uint8"),
        (lambda e, q: ops.linear(e.ones((1, 64)), q), lp.ShapeError, "64.*768"),
        (lambda e, q: ops.embedding(e.matrix([21]), q).numpy(), IndexError, "21"),
        (lambda e, q: ops.matmul(e.ones((1, 21)), q), lp.DTypeError, "Quantized"),
    ],
)
def test_a_wrong_call_names_its_cause(one_engine, call, error, words):
    weight, values = drawn(one_engine, "q4_0")
    with pytest.raises(error, match=words):
        call(one_engine, weight)
    assert_near(weight.dequantize(), values)


def test_a_faulty_product_is_found_and_reduced(one_engine):
    weight, _ = drawn(one_engine, "q4_k")
    x = one_engine.matrix(np.random.default_rng(0).normal(size=(2, 768)))
    fault = faults.broken(one_engine, faults.one_percent, contract="quantized_linear")
    with one_engine.record("all") as trace, fault:
        ops.relu(ops.linear(x, weight))
    small = trace.reduce(trace.check().first_failure.index)
    assert small.check().first_failure.contract.name == "quantized_linear"
    assert small.ops[0].outputs[0].numpy().size < 2 * 21
