"""The device holds int64 as int32 and double as float32. A result is right, or it is an error."""

import numpy as np
import pytest

import lapilli as lp
import lapilli.onnx as ort
from tests.onnx.models import compare, parse, run

MOST = np.array(2**63 - 1)
FILLED = "small = Less(x, zero) filled = Where(small, most, x)"


def of_integers(nodes, most=MOST, result="int64"):
    graph = f"(int64[3] x) => ({result}[3] y) {{ {nodes} }}"
    return parse(graph, zero=np.array(0), one=np.array(1), most=most)


def test_int64s_ends_mean_no_limit(one_engine):
    model = parse(
        f"""(int64[3] x) => (int64[3] y, int64[3] z, int64[3] filled, int64[3] spread) {{
            y = Clip(x, zero, most) {FILLED} least = Min(filled, y) z = Add(least, least)
            shape = Shape(x) all = ConstantOfShape<value = int64[1] {{{MOST}}}>(shape)
            spread = Where(small, all, x) }}""",
        zero=np.array(0),
        most=MOST,
    )
    compare(one_engine, model, {"x": np.int64([-4, 0, 11])}, share=0)


def test_a_true_end_of_int32_stays_itself_beside_one_of_int64(one_engine):
    model = parse(
        """(int64[3] x, int64[3] z) => (int64[3] y, int64[3] other) {
            y = Max(x, x) other = Min(z, most) }""",
        most=MOST,
    )
    assert run(one_engine, model, x=[2**31 - 1, 0, 1], z=[1, 2, 3])[0] == 2**31 - 1


@pytest.mark.parametrize(
    ("model", "x", "words"),
    [
        (of_integers(f"{FILLED} y = Sub(filled, one)"), [-4, 0, 11], "Sub.*end of int32"),
        (of_integers(f"{FILLED} y = Cast<to = 1>(filled)", result="float"), [-4, 0, 1], "Cast"),
        (of_integers("y = Min(x, most)"), [2**31 - 1, 0, 1], "Min.*end of int32"),
        (of_integers("y = Max(x, most)", most=np.array(MOST - 1)), [1, 2, 3], str(MOST - 1)),
        (of_integers("d = Cast<to = 11>(x) y = Cast<to = 7>(d)"), [2**24 + 1, 0, 1], "double"),
        (of_integers("y = Mod(one, x)"), [1, 0, 1], "by zero"),
    ],
)
def test_an_integer_that_would_be_wrong_is_an_error(one_engine, model, x, words):
    with pytest.raises(lp.LimitError, match=words):
        run(one_engine, model, x=x)


def test_an_end_of_int64_does_not_stay_on_the_device(one_engine):
    session = ort.InferenceSession(of_integers(f"{FILLED} y = Identity(filled)"), engine=one_engine)
    assert session.run_with_ort_values(None, {"x": [1, 2, 3]})[0].numpy().tolist() == [1, 2, 3]
    with pytest.raises(lp.LimitError, match="on the host"):
        session.run_with_ort_values(None, {"x": [-1, 2, 3]})


@pytest.mark.parametrize(
    "graph",
    [
        "(double[2] x) => (float[2] y) { y = Cast<to = 1>(x) }",
        "(float[2] x) => (double[2] y) { y = Cast<to = 11>(x) }",
        "(float[2] x) => (double y) { y = Identity(third) }",
        "(double x) => (float[N] y) { r = Range(third, x, third) y = Cast<to = 1>(r) }",
    ],
)
def test_float64_may_not_enter_or_leave(one_engine, graph):
    with pytest.raises(lp.UnsupportedError, match=r"cast it to float32\): '[xy]'"):
        ort.InferenceSession(parse(graph, third=np.float64(1 / 3)), engine=one_engine)


def test_float64_is_not_put_on_the_device(one_engine):
    with pytest.raises(lp.DTypeError, match="cast the array to float32"):
        ort.OrtValue.ortvalue_from_numpy(np.ones(2), "cuda", engine=one_engine)


def test_an_input_must_fit_its_declared_type(one_engine):
    model = parse("(uint8[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")
    with pytest.raises(lp.LimitError, match="256, which is no uint8"):
        run(one_engine, model, x=one_engine.matrix([1, 256]))
    with pytest.raises(lp.LimitError, match="which is no float16"):
        run(one_engine, parse("(float16[1] x) => (float16[1] y) { y = Neg(x) }"), x=[1e5])
