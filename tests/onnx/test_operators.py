"""Operators that ONNX's own cases leave out, or try only at toy sizes, against ONNX Runtime."""

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli.onnx import InferenceSession
from tests.onnx.models import compare, exported, normal, of_node, parse

RANDOM = np.random.default_rng(0)
X, W, V = normal(2, 5, 32), normal(32, 96) / 6, normal(32)
ANGLES = RANDOM.uniform(0, 6, (16, 8)).astype(np.float32)
ROTARY = [np.cos(ANGLES), np.sin(ANGLES)]
KEEP = np.int32([[1, 1, 1, 0, 0], [1] * 5])


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def number(value, dtype=np.float32):
    return np.array(value, dtype)


def grouped(length, room, past, **attributes):
    qkv = [normal(2, length, 64), normal(2, length, 32), normal(2, length, 32)[::-1]]
    caches = [normal(2, 2, room, 16), normal(2, 2, room, 16) * 2]
    for cache in caches:
        cache[:, :, past:] = 0
    lengths = [np.int32([past + length - 1] * 2), number(past + length, np.int32)]
    given = [*qkv, *caches, *lengths, *(ROTARY if attributes.get("do_rotary") else [])]
    return "GroupQueryAttention", given, 3, {"num_heads": 4, "kv_num_heads": 2, **attributes}


CONTRIBUTED = [
    ("Attention", [X, W, normal(96), KEEP], 1, {"num_heads": 2}),
    (
        "Attention",
        [X, W, normal(96), np.int32([3, 5]), None, normal(1, 2, 5, 5)],
        1,
        {"num_heads": 2},
    ),
    (
        "Attention",
        [X, W, normal(96), None, normal(2, 2, 2, 3, 16)],
        2,
        {"num_heads": 2, "unidirectional": 1},
    ),
    (
        "QAttention",
        [
            whole("u1", 2, 5, 32),
            whole("i1", 32, 96),
            normal(96),
            number(0.01),
            number(0.003),
            KEEP,
            number(120, "u1"),
            number(0, "i1"),
        ],
        1,
        {"num_heads": 2},
    ),
    (
        "MultiHeadAttention",
        [X, X[::-1], X * 2, normal(96), KEEP],
        1,
        {"num_heads": 2, "scale": 0.1},
    ),
    (
        "MultiHeadAttention",
        [X, X, X, None, None, None, *[normal(2, 2, 3, 16)] * 2],
        3,
        {"num_heads": 2, "unidirectional": 1},
    ),
    grouped(5, 0, 0, do_rotary=1),
    grouped(1, 6, 6, do_rotary=1, rotary_interleaved=1),
    grouped(1, 12, 6, local_window_size=3),
    ("RotaryEmbedding", [X, np.int64([[3, 4, 5, 6, 7]] * 2), *ROTARY], 1, {}),
    ("RotaryEmbedding", [normal(2, 2, 5, 16), np.int64([4]), *ROTARY], 1, {"interleaved": 1}),
    (
        "EmbedLayerNormalization",
        [KEEP * 3, KEEP, normal(9, 32), normal(8, 32), normal(2, 32), V, -V, KEEP],
        3,
        {},
    ),
    ("SkipLayerNormalization", [X, X[::-1], V, -V, V * 2], 1, {"epsilon": 1e-5}),
    ("SkipSimplifiedLayerNormalization", [X, X[::-1], V], 1, {"epsilon": 1e-5}),
    *[(name, [X, V], 1, {}) for name in ("BiasGelu", "FastGelu")],
    *[(name, [X], 1, {}) for name in ("Gelu", "QuickGelu")],
    ("FusedMatMul", [X, X], 1, {"alpha": 0.5, "transB": 1}),
    ("FusedMatMul", [normal(4, 2, 3), normal(2, 4, 6)], 1, {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [X[0], W, normal(96)], 1, {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    (
        "FusedConv",
        [normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3)],
        1,
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
    ),
    ("DynamicQuantizeMatMul", [X, whole("i1", 32, 40), normal(40) / 99, None, normal(40)], 1, {}),
]


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "attributes"), CONTRIBUTED, ids=[c[0] for c in CONTRIBUTED]
)
def test_onnx_runtimes_own_operators(one_engine, name, inputs, outputs, attributes):
    compare(one_engine, *of_node(f"com.microsoft.{name}", inputs, outputs, **attributes))


@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, False), (4, 16, True), (4, 128, True), (8, 32, True)]
)
def test_weights_of_few_bits(one_engine, bits, block, zeros):
    count = -(-200 // block)
    scales = RANDOM.uniform(1e-7, 1e-6, 24 * count).astype(np.float32)
    points = [whole("u1", 24 * -(-count * bits // 8))] * zeros
    inputs = [normal(3, 200) * 1e5, whole("u1", 24, count, block * bits // 8), scales, *points]
    model, feed = of_node(
        "com.microsoft.MatMulNBits", inputs, K=200, N=24, bits=bits, block_size=block
    )
    compare(one_engine, model, feed, share=1e-5)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_integer_products_are_exact_and_their_weights_stay_bytes(binding, dtype):
    a, b = whole("u1", 3, 1500) | 0xF0, whole(dtype, 1500, 64) | 0x70
    model, feed = of_node("MatMulInteger", [a, b, number(1, "u1"), whole(dtype, 64) // 16])
    with lp.Engine(binding=binding) as engine:
        session = InferenceSession(model, engine=engine)
        assert engine.memory().live_bytes < 1.2 * b.nbytes
        zero = model.graph.initializer[-1].raw_data
        expected = (a.astype(int) - 1) @ (b.astype(int) - np.frombuffer(zero, dtype))
        assert np.array_equal(session.run(None, feed)[0], expected)


def test_a_wide_integer_convolution_is_exact(one_engine):
    inputs = [
        whole("u1", 1, 80, 18, 18),
        whole("u1", 40, 40, 3, 3),
        number(3, "u1"),
        number(9, "u1"),
    ]
    compare(one_engine, *of_node("ConvInteger", inputs, group=2, pads=[1] * 4), share=0)


def test_a_table_of_bytes_is_looked_up_and_dequantised(one_engine):
    model = parse(
        """(int64[N] ids) => (float[N, 40] y, float[50, 40] all) {
            rows = Gather(table, ids) y = DequantizeLinear(rows, scale, zero)
            all = DequantizeLinear(table, scale, zero) }""",
        table=whole("u1", 50, 40),
        scale=number(0.5),
        zero=number(7, "u1"),
    )
    compare(one_engine, model, {"ids": np.int64([0, -1, 49])}, {"ids": np.int64([3])})


@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_in_both_directions_with_lengths(one_engine, name, gates):
    weights = [normal(2, gates * 8, 32) / 6, normal(2, gates * 8, 8) / 3, normal(2, gates * 16)]
    inputs = [normal(5, 2, 32), *weights, np.int32([3, 5]), normal(2, 2, 8)]
    compare(one_engine, *of_node(name, inputs, 2, hidden_size=8, direction="bidirectional"))


def test_an_lstm_with_a_clip_and_an_empty_sequence(one_engine):
    weights = [normal(2, 32, 32), normal(2, 32, 8), normal(2, 64)]
    inputs = [normal(5, 2, 32), *weights, np.int32([0, 5]), normal(2, 2, 8)]
    settings = {"hidden_size": 8, "direction": "bidirectional", "clip": 0.7}
    compare(one_engine, *of_node("LSTM", inputs, 3, **settings))
    inputs[4] = np.int32([6, 5])
    model, feed = of_node("LSTM", inputs, 3, **settings)
    with pytest.raises(IndexError, match="6"):
        InferenceSession(model, engine=one_engine).run(None, feed)


def test_a_detectors_head(engine):
    model = parse(
        """(float[1, N, 4] boxes, float[1, N, 3] logits) => (float[K, 4] found, int64[K] labels) {
            shares = Sigmoid(logits) best = ReduceMax<keepdims = 0>(shares, last)
            top, order = TopK(best, most) chosen = Squeeze(order, zero)
            few = Gather<axis = 1>(boxes, chosen) theirs = Gather<axis = 1>(shares, chosen)
            scores = Transpose<perm = [0, 2, 1]>(theirs)
            kept = NonMaxSuppression<center_point_box = 1>(few, scores, all, overlap, least)
            labels = Gather<axis = 1>(kept, one) places = Gather<axis = 1>(kept, two)
            flat = Squeeze(few, zero) found = Gather(flat, places) }""",
        last=np.int64([-1]),
        most=np.int64([600]),
        zero=np.int64([0]),
        all=np.int64([2**63 - 1]),
        overlap=np.float32([0.3]),
        least=np.float32([0.4]),
        one=number(1, "i8"),
        two=number(2, "i8"),
    )
    boxes = np.float32(RANDOM.uniform([0, 0, 5, 5], [100, 100, 20, 20], (1, 900, 4)))
    compare(
        engine,
        model,
        *({"boxes": boxes, "logits": normal(1, 900, 3) - shift} for shift in (0, 99, 2)),
    )


def test_sizes_and_branches_that_depend_on_the_data(one_engine):
    model = parse(
        """(float[N, 2] x) => (int64[K] counted, float[N, 2] y) {
            places = NonZero(x) size = Size(places) total = ReduceSum<keepdims = 0>(x)
            whole = Cast<to = 7>(total) end = Add(whole, size) counted = Range(zero, end, one)
            large = Greater(whole, one)
            y = If(large) <then_branch = a () => (float[N, 2] t) { t = Neg(x) },
                           else_branch = b () => (float[N, 2] e) { e = Exp(x) }> }""",
        zero=number(0, "i8"),
        one=number(1, "i8"),
    )
    feeds = ({"x": np.float32(x)} for x in ([[1, 0], [2, 3]], [[0, 0], [0, 0]], [[1, 0], [0, 4]]))
    compare(one_engine, model, *feeds)


@pytest.mark.parametrize(
    ("name", "opset", "inputs", "attributes"),
    [
        ("LayerNormalization", 14, [X, V, -V], {}),
        ("SimplifiedLayerNormalization", 14, [X, V], {"epsilon": 1e-6}),
        ("Gemm", 8, [X[0], W, normal(96)], {}),
        ("BatchNormalization", 7, [X, *[np.abs(normal(5))] * 4], {}),
        ("Upsample", 7, [X[None]], {"scales": [1.0, 1.0, 2.0, 2.0]}),
    ],
)
def test_operators_at_early_opsets(one_engine, name, opset, inputs, attributes):
    compare(one_engine, *of_node(name, inputs, opset=opset, **attributes))


def test_random_numbers_are_new_in_each_run_unless_they_are_seeded(one_engine):
    model = parse("""(float[4000] x) => (float[4000] a, float[4000] b) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomUniform<shape = [4000], high = 5.0, seed = 1.0>() }""")
    session = InferenceSession(model, engine=one_engine)
    (a, b), (again, same) = (session.run(None, {"x": normal(4000)}) for _ in range(2))
    assert (np.array_equal(a, again), np.array_equal(b, same)) == (False, True)
    assert [a.mean(), a.std(), b.mean(), b.max()] == pytest.approx([3, 2, 2.5, 5], abs=0.15)


class Cached(torch.nn.Module):
    """A decoder's step with a static cache, a slice assignment, and a double in passing."""

    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(8, 24)

    def forward(self, x, cache, position):
        q, k, v = self.qkv(x).chunk(3, -1)
        cache = cache.index_copy(1, position, torch.stack([k, v]))
        scores = (q @ cache[0].T).masked_fill(torch.arange(6) > position, -torch.inf)
        y = scores.double().softmax(-1).float() @ cache[1]
        y[..., :2] = y[..., :2] / 2
        return y, cache


def test_a_decoder_with_a_static_cache(one_engine, tmp_path):
    feeds = [
        {"x": normal(1, 8) * n, "cache": normal(2, 6, 8), "position": np.int64([n])}
        for n in (1, 5, 0)
    ]
    compare(one_engine, exported(Cached(), feeds[0], tmp_path), *feeds)
