"""Inputs on which other engines have gone wrong."""

import os
import subprocess
import sys
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lapilli as lp
from lapilli import ops

ROW_NORMS = {
    "layer_norm": ops.layer_norm,
    "group_norm": lambda x: ops.group_norm(x, 1),
    "instance_norm": ops.instance_norm,
}


def ones(engine, *shape):
    return engine.matrix(np.ones(shape, np.float32))


def row(engine, values):
    return engine.matrix(np.array(values, np.float32).reshape(1, 1, 1, -1))


def flat(matrix):
    return matrix.numpy().ravel()


@pytest.mark.parametrize("norm", ROW_NORMS.values(), ids=ROW_NORMS)
def test_variance_survives_a_large_mean_and_a_constant_row(engine, norm):
    y = norm(row(engine, [30000, 30001, 30002, 30003]))
    assert_allclose(flat(y), [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)
    assert_array_equal(flat(norm(row(engine, [777] * 256))), 0)


def test_one_group_of_four_million_elements_keeps_its_variance(engine):
    x = np.random.default_rng(0).normal(1e4, 1, (1, 4, 2**20)).astype(np.float32)
    wide = x.astype(np.float64)
    y = ops.group_norm(engine.matrix(x), 1)
    assert np.abs(y.numpy() - (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5)).max() < 1e-5


def test_a_million_short_rows_are_all_normalised(engine):
    x = engine.matrix(np.tile(np.float32([30000, 30001, 30002, 30003]), (10**6, 1)))
    y = ops.layer_norm(x, ones(engine, 4))
    assert np.abs(y.numpy() - np.float32([-1.34164, -0.44721, 0.44721, 1.34164])).max() < 1e-5


@pytest.mark.parametrize("value", [300, 20000])
def test_16_bit_sums_do_not_overflow(engine, value):
    x = engine.matrix(np.full((1, 1024), value, np.float16))
    assert_array_equal(flat(ops.rms_norm(x)), 1)
    assert ops.mean(x).numpy() == value


def test_float16_rounds_to_nearest_even(engine):
    y = engine.matrix([1 + 3 / 4096, 70000]).astype("float16")
    assert y.numpy().view(np.uint16).tolist() == [0x3C01, 0x7C00]


def test_tanh_does_not_overflow(engine):
    y = ops.gelu(row(engine, [-20, -14, 0, 14, 20]), approximate="tanh")
    assert_allclose(flat(y), [0, 0, 0, 14, 20], rtol=1e-7, atol=1e-30)
    assert_array_equal(flat(ops.tanh(row(engine, [100, -100]))), [1, -1])


def test_a_fully_masked_row_of_attention_is_zeros(engine):
    q, v = engine.zeros((1, 1, 2, 2)), engine.matrix([[[[1.0, 2], [3, 4]]]])
    keep = engine.matrix([[True, True], [False, False]])
    assert_allclose(flat(ops.attention(q, q, v, keep)), [2, 3, 0, 0], rtol=1e-6)


def test_softmax_takes_large_negative_logits(engine):
    assert_allclose(ops.softmax(engine.matrix([[-1e5, -1e5]])).numpy(), [[0.5, 0.5]], rtol=1e-6)


def test_dropping_everything_gives_zeros(engine):
    assert_array_equal(flat(ops.dropout(row(engine, [1, 2, 3]), 1)), 0)


def test_more_workgroups_than_an_axis_holds_are_ordinary_work(engine):
    assert_allclose(ops.softmax(engine.zeros((70000, 2))).numpy(), 0.5, rtol=1e-6)
    assert_allclose(ops.softmax(engine.zeros((70000, 40))).numpy(), 0.025, rtol=1e-6)
    assert (ops.relu(ones(engine, 65537, 256)).numpy() == 1).all()
    assert (ops.linear(ones(engine, 4200000, 1), engine.matrix([[2.0]])).numpy() == 2).all()


def test_long_sums_reach_their_end(engine):
    assert ops.sum(ones(engine, 3_000_000)).numpy() == 3_000_000
    x = ones(engine, 200_000, 2)
    _, dweight, dbias = ops.linear_backward(x, ones(engine, 2, 2), x)
    assert_array_equal(dweight.numpy(), 200_000)
    assert_array_equal(dbias.numpy(), 200_000)
    mean, rstd = engine.zeros((200_000,)), ones(engine, 200_000)
    _, dweight, dbias = ops.layer_norm_backward(x, ones(engine, 2), x, mean, rstd)
    assert_array_equal(dweight.numpy(), 200_000)
    assert_array_equal(dbias.numpy(), 200_000)


def test_long_rows_and_windows_reach_their_end(engine):
    x = engine.matrix(np.arange(2**20, dtype=np.float32).reshape(1, 1024, 1024))
    assert ops.argmax(x).numpy() == 2**20 - 1
    assert flat(ops.max_pool2d(x, 1024)) == [2**20 - 1]
    assert flat(ops.max_pool2d(x.reshape(1, 1, -1), (1, 2**20))) == [2**20 - 1]
    assert_allclose(ops.softmax(engine.zeros((3_000_000,))).numpy(), 1 / 3e6, rtol=1e-6)


def test_matrices_past_the_storage_range_work_or_name_the_way_out(binding):
    with lp.Engine(binding=binding) as engine:  # its own, so that the memory goes back
        if binding == "kompute" and engine.device.limits.storage_range < 8193 * 4096 * 4:
            with pytest.raises(lp.LimitError, match="binding='direct'"):
                ops.linear(ones(engine, 1, 4096), ones(engine, 8193, 4096))
            return
        weight = ones(engine, 8193, 4096)
        assert_array_equal(ops.linear(ones(engine, 1, 4096), weight).numpy(), 4096)
        weight[-1].assign(np.float32(2))
        assert ops.embedding(engine.matrix([8192, 0]), weight).numpy().mean(1).tolist() == [2, 1]
        assert ops.sum(weight).numpy() == 8194 * 4096


HUGE, VECTOR = lp.Spec((2**22, 2**11)), lp.Spec((2**11,))
PLANES, STATISTIC = lp.Spec((2**11, 2**11, 2**6, 2**5)), lp.Spec((2**22,))
TOO_LARGE = {
    **dict.fromkeys(["relu", "gelu", "silu", "tanh", "sigmoid", "exp", "log", "sqrt"], (HUGE,)),
    **dict.fromkeys(["softmax", "sum", "mean", "max", "argmax", "layer_norm", "rms_norm"], (HUGE,)),
    "group_norm": (HUGE, 2),
    "instance_norm": (PLANES,),
    "batch_norm": (HUGE, VECTOR, VECTOR),
    "layer_norm_backward": (HUGE, None, HUGE, STATISTIC, STATISTIC),
    "linear": (HUGE, lp.Spec((1, 2**11))),
    "linear_backward": (HUGE, lp.Spec((1, 2**11)), lp.Spec((2**22, 1))),
    "matmul": (lp.Spec((2**22, 1)), lp.Spec((1, 2**11))),
    "attention": (HUGE, HUGE, HUGE),
    "embedding": (lp.Spec((2**22,), "int32"), lp.Spec((1, 2**11))),
    "conv2d": (PLANES, lp.Spec((1, 2**11, 1, 1))),
    "max_pool2d": (PLANES, 2),
    "avg_pool2d": (PLANES, 2),
    "dropout": (HUGE, 0.5),
    "concat": ([HUGE],),
    "where": (lp.Spec((2**22, 1), "bool"), VECTOR, VECTOR),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_index_past_32_bits_is_refused_before_anything_is_allocated(engine, name):
    peak = engine.memory().peak_bytes
    with pytest.raises(lp.LimitError, match=f"{name}: .* 32 bits"):
        engine.plan(getattr(ops, name), *TOO_LARGE[name])
    assert engine.memory().peak_bytes == peak


def test_an_empty_batch_gives_empty_results_and_zero_gradients(engine):
    x, weight = engine.zeros((0, 4)), ones(engine, 3, 4)
    y = ops.linear(x, weight)
    dx, dweight, dbias = ops.linear_backward(x, weight, y)
    assert (y.numpy().shape, dx.numpy().shape) == ((0, 3), (0, 4))
    assert (dweight.numpy().tolist(), dbias.numpy().tolist()) == ([[0] * 4] * 3, [0] * 3)


def test_strides_are_heeded(engine):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    frozen = np.broadcast_to(a, (2, 2, 3))
    for array in (a.T, a[1:], a[:, ::-1], frozen, a.astype(">f4")):
        assert_array_equal(engine.matrix(array).numpy(), array)
    for view in (lambda x: x.T, lambda x: x[1:], lambda x: x[:, ::-1]):
        assert_array_equal(ops.relu(view(engine.matrix(a))).numpy(), view(a))
        assert_array_equal(ops.max(view(engine.matrix(a)), 0).numpy(), view(a).max(0))


@pytest.mark.parametrize("index", [-1, 3, -(2**31), 2**31 - 1])
def test_an_index_out_of_range_is_named_and_reads_nothing(engine, index):
    table = ones(engine, 5, 4)[1:4]
    y = ops.embedding(engine.matrix([0, index]), table)
    with pytest.raises(IndexError, match=f"embedding: the index {index} is out of range for 3"):
        y.numpy()
    # No public read gives these values, but a trace holds them.
    stored = engine.core.runtime.read_span(y.storage, y.layout)
    assert stored.tolist() == [1] * 4 + [0] * 4


def test_an_overhanging_window_does_not_count_in_the_average(engine):
    x, window = row(engine, [3, 6, 9, 12]), {"stride": (1, 2), "padding": (0, 1), "ceil_mode": True}
    assert_allclose(flat(ops.avg_pool2d(x, (1, 3), **window)), [3, 9, 6], rtol=1e-6)
    y = ops.avg_pool2d(x, (1, 3), count_include_pad=False, **window)
    assert_allclose(flat(y), [4.5, 9, 12], rtol=1e-6)


def test_nan_wins_a_maximum(engine):
    x = row(engine, [1, nan, nan, 1, -inf, -inf])
    assert_array_equal(flat(ops.max_pool2d(x, (1, 2))), [nan, nan, -inf])
    assert_array_equal(flat(ops.max(x.reshape(3, 2), 1)), [nan, nan, -inf])


@pytest.mark.parametrize(("pool", "result"), [(ops.max_pool2d, 4), (ops.avg_pool2d, 3)])
def test_a_window_past_the_input_needs_ceil_mode(engine, pool, result):
    x = row(engine, [2, 4])
    with pytest.raises(lp.ShapeError, match="leaves no output"):
        pool(x, (1, 3), stride=2)
    assert flat(pool(x, (1, 3), stride=2, ceil_mode=True)).tolist() == [result]


def test_padding_may_be_uneven(engine):
    y = ops.conv2d(row(engine, [1, 2, 3, 4]), row(engine, [1, 1]), padding=(0, 2, 0, 0))
    assert_array_equal(flat(y), [0, 1, 3, 5, 7])


SUBGROUP_SCRIPT = """
import sys, numpy as np, lapilli as lp
from lapilli import ops
with lp.Engine(binding=sys.argv[1]) as engine:
    assert engine.device.limits.subgroup_size == int(sys.argv[2])
    a, b = engine.matrix(np.ones((65, 128))), engine.matrix(np.ones((128, 45)))
    np.testing.assert_array_equal((a @ b).numpy(), 128)
    np.testing.assert_allclose(ops.softmax(engine.zeros((1, 1000))).numpy(), 0.001, rtol=1e-6)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("lanes", [4, 16])
def test_no_subgroup_size_is_assumed(engine, lanes):
    if "llvmpipe" not in engine.device.name:
        pytest.skip("only lavapipe's subgroup size can be set")
    command = [sys.executable, "-W", "ignore", "-c", SUBGROUP_SCRIPT, engine.binding, str(lanes)]
    subprocess.run(
        command, env={**os.environ, "LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)}, check=True
    )
