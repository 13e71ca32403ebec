"""`InferenceSession`: its interface, its meanings by opset, and what it says of a wrong call."""

import gc

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import lapilli as lp
from lapilli.onnx import InferenceSession
from tests.onnx.models import compare, contracts, normal, parse, run

DENSE = """(float[N, 4] x, int64[N] ids) => (float[N, 3] y, int64[N] best) {
    [project] p = MatMul(x, w)
    [lookup] rows = Gather(w, ids)
    [join] y = Add(p, rows)
    [pick] best = ArgMax<axis = 1, keepdims = 0>(y)
}"""


def dense_feed(rows):
    return {"x": normal(rows, 4), "ids": np.arange(rows, dtype=np.int64) % 8 - 4}


@pytest.fixture
def session(one_engine):
    return InferenceSession(parse(DENSE, w=normal(4, 3)).SerializeToString(), engine=one_engine)


def test_it_describes_itself_as_onnx_runtime_does(session):
    theirs = onnxruntime.InferenceSession(parse(DENSE, w=normal(4, 3)).SerializeToString())
    for ask in ("get_inputs", "get_outputs"):
        ours, wanted = (
            [(a.name, a.type, a.shape) for a in getattr(s, ask)()] for s in (session, theirs)
        )
        assert ours == wanted
    assert [a.dtype for a in session.run(["best", "y"], dense_feed(2))] == [np.int64, np.float32]


def test_dynamic_axes_are_planned_for_each_shape(engine):
    trace = compare(engine, parse(DENSE, w=normal(4, 3)), *map(dense_feed, (1, 9, 0, 1)))
    scopes = {part.scope for op in trace.ops for part in op.parts or [op]}
    assert {"project", "lookup", "join", "pick"} <= scopes
    assert trace.check().ok


def test_shape_arithmetic_stays_on_the_host(one_engine):
    model = parse("""(float[N, M] x) => (float[K] y) <int64[1] one = {1}> {
        shape = Shape(x)
        size = ReduceProd(shape)
        same = Mul(size, one)
        flat = Reshape(x, same)
        y = Exp(flat)
    }""")
    assert contracts(compare(one_engine, model, {"x": normal(2, 3)}, {"x": normal(5, 1)})) == [
        "exp"
    ]


def test_a_folded_zero_keeps_its_sign_when_the_shape_changes(one_engine):
    model = parse("""(float[N] x) => (float[1] y) <float zero = {0}, float three = {3}> {
        shape = Shape(x)  size = Cast<to = 1>(shape)  side = Sub(size, three)
        signed = Mul(side, zero)  y = Reciprocal(signed)
    }""")
    session = InferenceSession(model, engine=one_engine)
    assert [session.run(None, {"x": normal(n)})[0].item() for n in (2, 4)] == [-np.inf, np.inf]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": None}, lp.ArgumentError, r"'x' is missing.*tensor\(float\) \[N, 4\]"),
        ({"z": normal(1)}, lp.ArgumentError, "no input 'z'"),
        ({"x": normal(2, 5)}, lp.ShapeError, r"\[2, 5\], but the model wants \[N, 4\]"),
        ({"x": normal(2, 4).astype(float)}, lp.DTypeError, "float64, but the model wants float32"),
        ({"ids": [0.5, 1]}, lp.DTypeError, "wants int64"),
        ({"ids": np.array([0, 2**40])}, lp.LapilliError, "1099511627776"),
        ({"ids": np.array([0, 4])}, IndexError, "4"),
        ({"ids": np.array([0, 1, 2])}, lp.ShapeError, "join"),
    ],
)
def test_a_wrong_input_says_what_the_model_wants(session, change, error, words):
    before = session.run(None, dense_feed(2))
    feed = {name: x for name, x in (dense_feed(2) | change).items() if x is not None}
    with pytest.raises(error, match=words):
        session.run(None, feed)
    assert np.array_equal(session.run(None, dense_feed(2))[0], before[0])


def test_wrong_output_names_are_refused(session):
    with pytest.raises(lp.ArgumentError, match="no output 'z'; it gives 'y'"):
        session.run(["z"], dense_feed(1))
    with pytest.raises(lp.DTypeError, match="list of names"):
        session.run("y", dense_feed(1))


def test_int64_arithmetic_that_leaves_int32_is_an_error(one_engine):
    model = parse("(int64[N] x) => (int64[N] y) { [square] y = Mul(x, x) }")
    assert run(one_engine, model, x=[3, -46340]).tolist() == [9, 46340**2]
    with pytest.raises(lp.LimitError, match=r"square.*does not fit int32"):
        run(one_engine, model, x=[3, 2**20])


@pytest.mark.parametrize(
    ("attributes", "weight", "expected"),
    [
        ('auto_pad = "SAME_UPPER", strides = [1, 2]', 3, [6, 7]),
        ('auto_pad = "SAME_LOWER", strides = [1, 2]', 3, [3, 9]),
        ("pads = [0, 2, 0, 0]", 2, [0, 1, 3, 5, 7]),
    ],
)
def test_uneven_padding(engine, attributes, weight, expected):
    graph = f"(float[1, 1, 1, 4] x) => (float[1, 1, 1, W] y) {{ y = Conv<{attributes}>(x, w) }}"
    model = parse(graph, w=np.ones((1, 1, 1, weight), np.float32))
    assert run(engine, model, x=[[[[1, 2, 3, 4]]]]).ravel().tolist() == expected


def test_an_average_in_ceil_mode_divides_as_in_pytorch(one_engine):
    model = parse("""(float[1, 1, 4] x) => (float[1, 1, W] y) { y = AveragePool<kernel_shape = [3],
        strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x) }""")
    assert run(one_engine, model, x=[[[3, 6, 9, 12]]]).ravel() == pytest.approx([3, 9, 6])


@pytest.mark.parametrize(
    ("opset", "scale", "expected"),
    [(18, [2, 3], [-2, 2, -3, 3]), (21, [1, 2, 3, 4], [-1, 2, -3, 4])],
)
def test_group_normalization_changed_its_meaning(engine, opset, scale, expected):
    graph = """(float[1, 4, 1, 1] x) => (float[1, 4, 1, 1] y)
        { y = GroupNormalization<num_groups = 2>(x, scale, bias) }"""
    scale = np.array(scale, np.float32)
    model = parse(graph, opset, scale=scale, bias=0 * scale)
    x = np.array([0, 2, 0, 2], np.float32).reshape(1, 4, 1, 1)
    assert run(engine, model, x=x).ravel() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis = 1>(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (11, "y = Hardmax<axis = 1>(x)"),
        (9, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (9, "y = Slice<starts = [1, -2], ends = [9, 9], axes = [1, 2]>(x)"),
        (9, 'y = Pad<pads = [0, 1, 2, 0, 0, 1], mode = "reflect">(x)'),
        (10, "y = Pad<pads = [0, 1, 0, 0, 0, 1], value = 2.5>(x)"),
        (11, "u = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0, 4]>(u)"),
        (11, "y, rest = Split<axis = 2, split = [1, 3]>(x)"),
        (12, "y = ReduceSum<axes = [0, 2]>(x)"),
        (17, "y = ReduceMean<axes = [-1]>(x)"),
        (9, "s = Constant<value = float[3] {1, 1, 2}>() y = Upsample(x, s)"),
        (10, 's = Constant<value = float[3] {1, 1, 1.5}>() y = Resize<mode = "nearest">(x, s)'),
    ],
)
def test_an_older_opset_keeps_its_meaning(one_engine, opset, nodes):
    model = parse(f"(float[2, 3, 4] x) => (float[A, B, C] y) {{ {nodes} }}", opset)
    assert compare(one_engine, model, {"x": normal(2, 3, 4)}).check().ok


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_16_bit_weights_stay_16_bit(binding, name, dtype):
    weight, x = normal(256, 256).astype(dtype), normal(2, 256).astype(dtype)
    model = parse(f"({name}[N, 256] x) => ({name}[N, 256] y) {{ y = MatMul(x, w) }}", w=weight)
    with lp.Engine(binding=binding) as engine:
        session = InferenceSession(model, engine=engine)
        assert engine.memory().live_bytes == weight.nbytes
        (y,) = session.run(None, {"x": x})
        del session
        gc.collect()
        assert engine.memory().live_bytes == 0
    assert y.dtype == dtype
    exact = x.astype(float) @ weight.astype(float)
    np.testing.assert_allclose(y.astype(float), exact, rtol=2**-8, atol=1e-4)


def test_local_functions_and_constant_branches_are_expanded(one_engine):
    function = """<domain: "local", opset_import: ["": 21]>
        Leaky<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    graph = """(float[N] x) => (float[N] y) <bool yes = {1}> {
        z = local.Leaky<slope = 0.25>(x)
        y = If(yes) <then_branch = a () => (float[N] t) { t = Neg(z) },
                     else_branch = b () => (float[N] e) { e = Exp(z) }>
    }"""
    trace = compare(one_engine, parse(graph, functions=function), {"x": normal(7)})
    assert "exp" not in contracts(trace)


def test_everything_unsupported_is_named_at_once(one_engine):
    model = parse("""(float[4] x, double[4] wide) => (float[4] y, double[4] z) {
        [first] a = Det(x)
        [second] c = Det(a)
        [unnamed] b = Det(c)
        [third] y = local.Mystery(b)
        z = Neg(wide)
    }""")
    with pytest.raises(lp.UnsupportedError) as refusal:
        InferenceSession(model, engine=one_engine)
    for cause in (
        "Det: 'first', 'second', ... (3 in all)",
        "local.Mystery: 'third'",
        "tensor(double)",
    ):
        assert cause in str(refusal.value)
