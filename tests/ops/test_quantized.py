"""Quantised weights, against the gguf package."""

import gguf
import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.ops.quantized import code_books
from lapilli.ops.quantized.formats import FORMATS
from scripts import code_books as code_books_script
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


def test_the_code_books_are_those_that_the_script_takes_from_gguf():
    assert code_books.FILE.read_text("utf-8") == code_books_script.text()


@pytest.mark.turns(1)
@pytest.mark.parametrize("name", [name for name in FORMATS if code_books.shared_bytes(name)])
def test_a_kernel_finds_every_entry_of_a_code_book(engine, name):
    # So many random indices leave none of a book's 2,048 entries out.
    weight, values = drawn(engine, name, rows=128, width=2048)
    np.testing.assert_array_equal(FORMATS[name].values(weight.words.numpy(), 2048)[0], values)
    np.testing.assert_allclose(weight.dequantize().numpy(), values, rtol=2**-22)


def test_mxfp4_has_every_level_at_every_exponent(one_engine):
    exponents = np.arange(2, 253, dtype=np.uint8)  # beyond these, float32 cannot hold all levels
    levels = np.broadcast_to(np.arange(16, dtype=np.uint8) * 15 + 15, (len(exponents), 16))
    blocks = np.column_stack([exponents, levels])
    weight = one_engine.quantized(blocks, "mxfp4", (len(blocks), 32))
    np.testing.assert_array_equal(weight.dequantize().numpy(), dequantized(blocks, "mxfp4"))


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
        (lambda e, q: lp.quantize(e.ones((2, 256)), "iq2_s"), lp.ArgumentError, "llama-quantize"),
        (lambda e, q: lp.quantize(e.full((1, 32), np.nan), "q8_0"), lp.LimitError, "nan"),
        (lambda e, q: e.quantized(bytes(18), "tq2_0", (1, 32)), lp.ArgumentError, "tq2_0"),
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
