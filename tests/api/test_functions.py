"""The ops that are composed of others, or whose functions do more than call a contract."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

import lapilli as lp
from lapilli import ops
from tests.api.helpers import assert_close, assert_same, numbered


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


MADE = {
    "ones": lambda m: m.ones((2, 3)),
    "full": lambda m: m.full((2, 3), 7),
    "full of values": lambda m: m.full((2, 3), [1.5, 2, 3]),
    "full of bools": lambda m: m.full(5, True),
    "arange": lambda m: m.arange(5),
    "arange down": lambda m: m.arange(7, -9, -3),
    "arange of floats": lambda m: m.arange(0.5, 3, 0.25),
    "arange of nothing": lambda m: m.arange(3, 1),
    "eye": lambda m: m.eye(3),
    "eye shifted": lambda m: m.eye(3, 5, k=-1, dtype="int32"),
    "eye far off": lambda m: m.eye(2, k=-2),
}


@pytest.mark.parametrize("make", MADE.values(), ids=MADE)
def test_making_is_numpys(one_engine, make):
    assert_same(make(one_engine), make(np))
    assert make(one_engine).dtype == one_engine.matrix(make(np)).dtype


def test_the_like_forms_keep_shape_type_and_engine(engine):
    x = engine.zeros((2, 3), lp.float16)
    for made in (ops.zeros_like(x), ops.ones_like(x), ops.full_like(x, 2.5), ops.empty_like(x)):
        assert (made.shape, made.dtype, made.engine) == (x.shape, x.dtype, engine)
    assert ops.full_like(x, 2.5, lp.int32).tolist() == [[2] * 3] * 2


def test_random_numbers_follow_their_distribution_and_their_seed(engine):
    def drawn(function, *given, **keywords):
        return function(*given, 200_000, engine=engine, **keywords).numpy().astype(np.float64)

    uniform, gaussian = (
        drawn(ops.random.uniform, 2, 5, seed=1),
        drawn(ops.random.normal, 1, 3, seed=1),
    )
    ranks = (np.arange(len(uniform)) + 0.5) / len(uniform)
    assert np.abs(np.sort(uniform - 2) / 3 - ranks).max() < 0.005
    assert (
        np.abs(torch.special.ndtr(torch.tensor(np.sort(gaussian - 1) / 3)).numpy() - ranks).max()
        < 0.005
    )
    assert abs(np.corrcoef(gaussian[::2], gaussian[1::2])[0, 1]) < 0.01
    assert np.array_equal(uniform, drawn(ops.random.uniform, 2, 5, seed=1))
    for dtype in (lp.float16, lp.bfloat16):
        assert drawn(ops.random.uniform, 0, 1, dtype=dtype, seed=2).max() < 1
    fresh = lp.capture(lambda: ops.random.normal(size=4, engine=engine))
    assert fresh().tolist() != fresh().tolist()


SAME = {
    "abs": lambda m, x, n: abs(x) + m.abs(n),
    "square": lambda m, x, n: m.square(n),
    "whole numbers stay": lambda m, x, n: m.floor(n) // 3,
    "round": lambda m, x, n: m.round(n * 5, -1),
    "floor division": lambda m, x, n: n // -4 + 17 % (n + 9) + x // 0.5,
    "bits": lambda m, x, n: ~n & 29 | n ^ 3,
    "logic": lambda m, x, n: ~(x > 0) & (n > 0) | (x > 1) ^ True,
    "logical": lambda m, x, n: m.logical_xor(m.logical_and(n, x), m.logical_not(n % 3)),
    "isnan": lambda m, x, n: m.isnan(m.sqrt(x)),
    "clip": lambda m, x, n: m.clip(x, None, 0.5) + x.clip(min=n),
    "methods": lambda m, x, n: n.cumsum(1).max(axis=0) + n.min() + n.argmin(0) + (n > 0).sum(),
    "truths": lambda m, x, n: n.all(axis=1, keepdims=True) & (x > 1).any(axis=0),
    "sorts": lambda m, x, n: m.sort(x, axis=None)[:4] + x.argsort(0),
    "arrays on either side": lambda m, x, n: np.float32([1, 2, 3, 4]) - n * np.arange(4) < x,
}


@pytest.mark.parametrize("use", SAME.values(), ids=SAME)
def test_an_expression_is_numpys_eager_and_captured(one_engine, use):
    arrays = normal(3, 4), numbered((3, 4)) - 6
    with np.errstate(invalid="ignore"):
        expected = use(np, *arrays)
    matrices = [one_engine.matrix(array) for array in arrays]
    assert_close(use(ops, *matrices), expected, 1e-6)
    with one_engine.record() as trace:
        assert_close(lp.capture(lambda x, n: use(ops, x, n))(*matrices), expected, 1e-6)
    assert trace.check().ok


def test_new_elementwise_ops_fuse_and_keep_the_fused_contract(one_engine):
    @lp.capture
    def chain(x):
        return ops.clip(ops.arctan2(ops.tan(x * 3) % 2, -ops.rsqrt(abs(x))), -1, 3)

    with one_engine.record() as trace:
        chain(one_engine.matrix(normal(4000)))
    assert [op.contract.name for op in trace.ops] == ["fused_elementwise"]
    assert trace.check().ok


def test_round_and_divide_take_their_options(one_engine):
    x = one_engine.matrix([1.234, -56.789, 3e38])
    assert_close(ops.round(x, 2), [1.23, -56.79, 3e38])
    n = one_engine.matrix([7, -7])
    assert ops.divide(n, 2, rounding_mode="trunc").tolist() == [3, -3]
    assert ops.divide(n, 2.0, rounding_mode="trunc").tolist() == [3, -3]
    assert ops.divide(n, 2, rounding_mode="floor").tolist() == [3, -4]


def test_one_long_row_is_sorted_stably_by_many_workgroups(engine):
    array = np.round(normal(256_000), 2)
    x, order = engine.matrix(array), np.argsort(-array, kind="stable")
    with engine.record("none") as trace:
        values, indices = ops.topk(x, 50)
        assert_same(ops.argsort(x, descending=True), order)
    assert_same(indices, order[:50])
    assert_same(values, array[order[:50]])
    assert all(op.dispatches[0].workgroups[0] >= 250 for op in trace.ops)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(3, 4), (4, 5), (5, 2)]),
        ("ii", [(4, 4)]),
        ("iij->ji", [(3, 3, 2)]),
        ("i,j", [(3,), (4,)]),
        ("i,i->", [(5,), (5,)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("a...b, b... -> ...a", [(2, 3, 4), (4, 1)]),
        ("ij,jk->k", [(3, 1), (4, 2)]),
        ("Ba,,c", [(2, 3), (), (2,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_einsum_is_numpys(one_engine, formula, shapes, dtype):
    arrays = [np.asarray(3 * normal(*shape)).astype(dtype) for shape in shapes]
    result = ops.einsum(formula, one_engine.matrix(arrays[0]), *arrays[1:])
    assert_close(result, np.einsum(formula, *arrays), 1e-4)
    assert result.dtype == dtype


LABELS = np.array([[1, -100, 4], [0, 2, 2]])
LAYERS = {
    "conv1d": (
        [(2, 4, 11), (6, 2, 3), (6,)],
        {"stride": 2, "padding": 1, "dilation": 2, "groups": 2},
    ),
    "conv1d same": ([(1, 2, 9), (3, 2, 3)], {"padding": "same"}),
    "conv_transpose2d": (
        [(1, 3, 4, 5), (3, 2, 3, 3)],
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "interpolate": ([(1, 2, 7, 9)], {"size": (23, 31)}),
    "interpolate by 2": ([(1, 2, 7, 9)], {"scale_factor": 2.1}),
    "interpolate keeping an axis": ([(1, 2, 7, 9)], {"scale_factor": (1.1, 2), "mode": "bilinear"}),
    "interpolate to one": ([(1, 2, 7)], {"size": 1, "mode": "linear", "align_corners": True}),
    "interpolate smaller": ([(1, 1, 50, 30)], {"size": 7, "mode": "bilinear", "antialias": True}),
    "grid_sample": (
        [(1, 2, 1, 5), (1, 3, 4, 2)],
        {"padding_mode": "reflection", "align_corners": True},
    ),
    "cross_entropy of probabilities": ([(4, 5), (4, 5)], {}),
    "leaky_relu": ([(4, 5)], {"negative_slope": 0.2}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_pytorchs(one_engine, name):
    (shapes, keywords), op = LAYERS[name], name.split()[0]
    arrays = [normal(*shape) for shape in shapes]
    expected = getattr(functional, op)(*map(torch.tensor, arrays), **keywords)
    assert_close(getattr(ops, op)(*map(one_engine.matrix, arrays), **keywords), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_is_pytorchs_at_any_offset(one_engine, reduction):
    logits = normal(2, 5, 3) + np.float32(1e4)
    expected = functional.cross_entropy(
        torch.tensor(logits), torch.tensor(LABELS), reduction=reduction
    )
    assert_close(
        ops.cross_entropy(one_engine.matrix(logits), LABELS, reduction=reduction), expected
    )
    with pytest.raises(IndexError, match="cross_entropy: the index 5 is out of range"):
        ops.cross_entropy(one_engine.matrix(logits), LABELS + 1, ignore_index=-99).numpy()


def test_rope_is_transformers(one_engine):
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    q, positions = torch.tensor(normal(1, 2, 5, 64)), torch.tensor([[0, 1, 17, 300, 900]])
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=128, num_attention_heads=2))
    expected, _ = llama.apply_rotary_pos_emb(q, q, *rotary(q, positions))
    assert_close(ops.rope(one_engine.matrix(q), positions[0]), expected, 2e-4)
    assert_close(
        ops.rope(one_engine.matrix(q), positions[0], frequencies=rotary.inv_freq), expected
    )


def test_a_window_of_two_sees_a_key_and_the_one_before(engine):
    q, v = engine.zeros((4, 1)), engine.matrix([[1.0], [2], [3], [4]])
    assert_close(ops.attention(q, q, v, causal=True, window=2)[:, 0], [1, 1.5, 2.5, 3.5])


@pytest.mark.parametrize("queries", [1, 40])
def test_what_lies_past_key_lengths_has_no_effect(engine, queries):
    q, cache = normal(2, 4, queries, 16), normal(2, 2, 600, 16)
    cache[0, :, 45:] = cache[1, :, 300:] = np.nan
    matrices = [engine.matrix(array) for array in (q, cache, cache)]
    y = ops.attention(*matrices, causal=True, key_lengths=engine.matrix([45, 300]))
    for entry, length in enumerate((45, 300)):
        kept = matrices[1][entry, :, :length]
        assert_close(y[entry], ops.attention(matrices[0][entry], kept, kept, causal=True).numpy())


REFUSALS = [
    (lambda e, x: e.arange(0, 5, 0), "arange: a step of 0"),
    (lambda e, x: e.arange(2**31 + 1, 2**31 + 3), "does not fit int32"),
    (lambda e, x: e.full(2, 2**40), "full: the value 1099511627776 does not fit"),
    (lambda e, x: ops.ones(2, engine="gpu"), "ones: engine must be an Engine"),
    (lambda e, x: ops.random.normal(0, -1), "normal: scale must be"),
    (lambda e, x: ops.random.uniform(dtype="int32", engine=e), "uniform: dtype is int32"),
    (lambda e, x: x & 1, "bitwise_and: is not defined for float32"),
    (lambda e, x: ops.maximum(np.ones(2), 1), "at least one operand must be a Matrix"),
    (lambda e, x: ops.topk(x, 4), r"topk: k is 4, but axis 1 of \[2, 3\] has only 3"),
    (lambda e, x: ops.var(x > 0), "var: x is bool"),
    (lambda e, x: ops.split(x, 2, 1), "split: an axis of 3 has no 2 equal parts"),
    (lambda e, x: ops.pad(x, (1, 1, 2, 2)), "pad: pad_width must be"),
    (lambda e, x: ops.pad(x, 1, "replicate"), "is called 'edge' here"),
    (lambda e, x: ops.tile(x, 2**40), "tile: .* too large"),
    (lambda e, x: ops.repeat(x, [2**40, 1], 0), "repeat: .* too large"),
    (lambda e, x: ops.einsum("ij,jk", x, x), r"sizes of \[2, 3\], \[2, 3\] do not agree"),
    (lambda e, x: ops.einsum("i$", x), "einsum: 'i\\$' must have a term"),
    (lambda e, x: ops.einsum("ij->k", x), "must be an operand's"),
    (lambda e, x: ops.conv1d(x[None], x[None, :1]), "conv1d: .* 2 channels"),
    (lambda e, x: ops.interpolate(x[None], 4, mode="bilinear"), "2 axes in the mode 'bilinear'"),
    (lambda e, x: ops.grid_sample(x, x), "grid_sample: x"),
    (lambda e, x: ops.resample(x, 4, 2.0**23), "must be below 2"),
    (lambda e, x: ops.resample(x[:0], 4, 1, axis=0), "no pixel to sample"),
    (lambda e, x: ops.rotate(x, x, x), "up to half of a row"),
    (lambda e, x: ops.rope(x, 0), "of an even width"),
    (lambda e, x: ops.cross_entropy(x, [0, 1, 2]), r"target has shape \[3\], but must be \[2\]"),
    (lambda e, x: ops.attention(x, x, x, key_lengths=3), "key_lengths 3 must be from 0 to 2"),
    (lambda e, x: ops.attention(x, x, x, key_lengths=[1, 1]), "does not match the first axes"),
    (lambda e, x: ops.attention(x, x, x, window=0), "window must be at least 1"),
]


@pytest.mark.parametrize(("use", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_bad_input_is_refused_by_name(one_engine, use, message):
    with pytest.raises(lp.LapilliError, match=message):
        use(one_engine, one_engine.ones((2, 3)))
