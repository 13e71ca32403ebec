"""An op that a user defines is an op like any other."""

import inspect
import re

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli.engine import contract


@pytest.fixture(autouse=True)
def _forget_the_ops():
    known = set(contract.REGISTRY)
    yield
    for name in set(contract.REGISTRY) - known:
        del contract.REGISTRY[name]


def define(name="leaky", **changes):
    definition = {
        "inputs": ["x"],
        "parameters": {"slope": 0.25},
        "body": "float v = x_load(i);\ny_store(i, v > 0.0 ? v : slope * v);",
        "reference": lambda x, slope: np.where(x > 0, x, slope * x),
    }
    return lp.define_op(name, **definition | changes)


def drawn(*shape):
    return np.random.default_rng(0).integers(-99, 99, shape) / 8


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_it_takes_any_type_and_view(engine, dtype):
    leaky, x = define(), engine.matrix(drawn(5, 7), dtype)
    for view in (x, x.T, x[1:], x[:0]):
        y = leaky(view, slope=0.5)
        theirs = torch.nn.functional.leaky_relu(torch.from_numpy(view.numpy().astype("f4")), 0.5)
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(y.numpy().astype("f4"), theirs)


def test_it_can_be_planned_captured_traced_and_replayed(engine, tmp_path):
    leaky, x = define(), engine.matrix(drawn(5, 7))
    expected = np.maximum(drawn(5, 7), drawn(5, 7) / 4)
    plan, out = engine.plan(leaky, lp.Spec((5, 7))), engine.empty((5, 7))
    plan.run(x, out=out)
    np.testing.assert_array_equal(out.numpy(), expected)
    fast = lp.capture(lambda x: leaky(x + 0))
    np.testing.assert_array_equal(fast(x).numpy(), expected)
    with engine.record() as trace:
        fast(x)
    trace.save(tmp_path / "custom.lptrace")
    loaded = lp.Trace.load(tmp_path / "custom.lptrace")
    assert loaded.ops[1].contract.name == "leaky"
    assert loaded.ops[1].dispatches[0].push_constants["slope"] == 0.25
    assert loaded.check().ok
    assert loaded.replay(engine).check().ok
    assert str(inspect.signature(leaky)) == "(x, *, slope=0.25)"


@pytest.mark.parametrize(
    ("tolerance", "passes"),
    [(1e-5, False), (0.02, True), (lambda x, slope: 0, False), (lambda x, slope: abs(x), True)],
)
def test_a_check_finds_a_body_that_is_one_percent_off(one_engine, tolerance, passes):
    wrong = define(reference=lambda x, slope: np.maximum(x, 1.01 * slope * x), tolerance=tolerance)
    with one_engine.record() as trace:
        wrong(one_engine.matrix(drawn(5, 7)))
    assert trace.check().ok == passes


def test_several_outputs_integers_quads_and_shapes(engine):
    op = lp.define_op(
        "several",
        inputs=["x", "counts"],
        outputs=["doubled", "shifted", "odd"],
        parameters={"by": int, "negate": False},
        shape=lambda x, counts, by, negate: (x, counts, lp.Spec(counts.shape, "bool")),
        reference=lambda x, counts, by, negate: (-2 * x, counts + by + x.shape[0], counts % 2),
        body="""
            doubled_store4(i, (negate ? -2.0 : 2.0) * x_load4(i));
            shifted_store_int(i, counts_load_int(i) + by + int(x_shape(0)));
            odd_store_int(i, counts_load_int(i) & 1);
        """,
    )
    counts = np.array([2**30 + 1, 4, 7])
    with engine.record() as trace:
        results = op(engine.matrix(drawn(3, 5)), engine.matrix(counts), by=-9, negate=True)
    for ours, theirs in zip(results, (-2 * drawn(3, 5), counts - 6, counts % 2), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)
    assert trace.check().ok


def test_loads_and_stores_stay_inside_their_matrices(engine):
    shifted = define(body="y_store(i, x_load(i + 2u) + x_load(int(i) - 9)); y_store(i + 4u, 9);")
    memory = engine.matrix(np.arange(16.0))
    engine.plan(shifted, lp.Spec(4)).run(engine.matrix(np.arange(16.0))[8:12], out=memory[:4])
    assert memory.numpy().tolist() == [10, 11, 0, 0, *range(4, 16)]


@pytest.mark.parametrize("part", ["body", "header"])
@pytest.mark.parametrize("wrap", [lambda op: op, lp.capture], ids=["eager", "captured"])
def test_a_compile_error_shows_the_users_line(one_engine, part, wrap):
    broken, x = define(**{part: "// fine\nfloat v = misspelt(1.0);"}), one_engine.matrix([-4.0])
    with pytest.raises(lp.CompileError, match=rf"{part}:2: 'misspelt'.*\n +float v = misspelt"):
        wrap(broken)(x)
    assert float(define()(x)) == -1  # defining it again replaces it


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"name": "linear"}, lp.ArgumentError, "one of Lapilli's own"),
        ({"name": "my op"}, lp.ArgumentError, "not a name"),
        ({"inputs": "x"}, lp.DTypeError, "list of one or more names"),
        ({"inputs": ["y"]}, lp.ArgumentError, "is taken"),
        ({"inputs": ["lambda"]}, lp.ArgumentError, "lambda"),
        ({"inputs": list("abcdefgh")}, lp.LimitError, "the limit is 8"),
        ({"parameters": {"i": 1}}, lp.ArgumentError, "is taken"),
        ({"parameters": {"mode": "fast"}}, lp.DTypeError, "parameter mode"),
        ({"parameters": {f"p{n}": 0 for n in range(27)}}, lp.LimitError, "the limit is 32"),
        ({"body": None}, lp.DTypeError, "GLSL text"),
        ({"body": "x_shape(i);"}, lp.ArgumentError, "literal axis"),
        ({"reference": 1}, lp.DTypeError, "a function"),
        ({"gradient": 1}, lp.DTypeError, "gradient must be a function"),
        ({"gradient": lambda grad, x: grad}, lp.DTypeError, r"take \(grad, result, x, slope\)"),
        ({"tolerance": -1}, lp.ArgumentError, "tolerance"),
    ],
)
def test_a_bad_definition_is_refused(changes, error, words):
    with pytest.raises(error, match=words):
        define(**changes)


def refuse(x, slope):
    raise ValueError("needs rank 3")


@pytest.mark.parametrize(
    ("changes", "call", "error", "words"),
    [
        ({}, lambda op, x: op(), lp.DTypeError, "missing"),
        ({}, lambda op, x: op(None), lp.DTypeError, "Matrix"),
        ({}, lambda op, x: op(np.ones(3)), lp.DTypeError, "upload arrays"),
        ({}, lambda op, x: op(x, slop=1), lp.DTypeError, "slop"),
        ({}, lambda op, x: op(x, slope="1"), lp.DTypeError, "must be a number"),
        ({"parameters": {"n": 0}}, lambda op, x: op(x, n=2**31), lp.LimitError, "int32"),
        ({"inputs": ["x", "z"]}, lambda op, x: op(x, x[1:]), lp.ShapeError, "z has shape"),
        ({"shape": refuse}, None, lp.ShapeError, r"needs rank 3 \(x float32\[3\]\)"),
        ({"shape": lambda x, slope: x.shape}, None, lp.DTypeError, "must give lapilli.Spec"),
        ({"shape": lambda x, slope: (x, x)}, None, lp.ArgumentError, "2 results"),
        ({"body": "y_store(i, x_shape(1));"}, None, lp.ShapeError, "axis 1"),
        ({"group_size": 64}, None, lp.ShapeError, "do not fill"),
        ({"invocations": lambda x, slope: 2**32}, None, lp.LimitError, "32 bits"),
    ],
)
def test_a_bad_call_names_the_op_and_records_nothing(one_engine, changes, call, error, words):
    op, x = define(**changes), one_engine.matrix([1.0, 2.0, 3.0])
    with one_engine.record() as trace, pytest.raises(error, match=f"leaky: .*{words}"):
        call(op, x) if call else op(x)
    assert not trace.ops


def test_a_long_loop_is_right_or_an_error(engine):
    total = define(
        "total",
        parameters={},
        body="float s = 0.0; for (uint j = 0u; j < x_size; j++) s += x_load(j); y_store(i, s);",
        shape=lambda x: lp.Spec((1,)),
        reference=lambda x: x.sum(keepdims=True),
    )
    try:
        outcome = str(total(engine.ones(70_000)).item())
    except lp.LimitError as error:  # lavapipe 22 has the cap, and 26 has not
        outcome = str(error)
    assert re.fullmatch(r"70000.0|total: .*65,535 rounds.*", outcome)
    assert total(engine.ones(60_000)).item() == 60_000


@pytest.mark.parametrize("wrap", [lambda function: function, lp.capture], ids=["eager", "captured"])
def test_its_rule_gives_its_gradient(one_engine, wrap):
    leaky = define(gradient=lambda grad, y, x, slope: lp.ops.where(y > 0, grad, slope * grad))
    gradient = wrap(lp.grad(lambda x: (leaky(x.T, slope=0.5) ** 2).sum()))
    x = drawn(5, 7)
    np.testing.assert_array_equal(gradient(one_engine.matrix(x)), np.where(x > 0, 2 * x, x / 2))


def test_a_rule_of_several_operands_gets_zeros_for_an_unused_output(one_engine):
    def gradient(grads, results, x, n):
        return grads[0] * n + grads[1], None

    scaled_and_shifted = lp.define_op(
        "scaled_and_shifted",
        inputs=["x", "n"],
        outputs=["scaled", "shifted"],
        body="scaled_store(i, x_load(i) * n_load(i)); shifted_store(i, x_load(i) + n_load(i));",
        reference=lambda x, n: (x * n, x + n),
        gradient=gradient,
    )
    x, n = one_engine.matrix([1.0, 2.0]), one_engine.matrix([3, 4])
    assert lp.grad(lambda x: scaled_and_shifted(x, n)[0].sum())(x).tolist() == [3, 4]
    assert lp.grad(lambda x: scaled_and_shifted(x, n)[1].sum())(x).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("gradient", "error", "words"),
    [
        (None, lp.GradientError, "leaky has no gradient rule; give one to define_op as `gradient`"),
        (lambda grad, y, x, slope: None, lp.DTypeError, "leaky: gradient returned None"),
        (lambda grad, y, x, slope: (grad, grad), lp.ArgumentError, "2 results for the inputs x"),
        (lambda grad, y, x, slope: 1.0, lp.DTypeError, "floating Matrix, not float"),
        (lambda grad, y, x, slope: grad[:, None], lp.ShapeError, r"\[3, 1\], but x has \[3\]"),
    ],
)
def test_a_missing_or_faulty_rule_is_an_error_that_names_the_op(one_engine, gradient, error, words):
    leaky = define(gradient=gradient)
    with pytest.raises(error, match=words):
        lp.grad(lambda x: leaky(x).sum())(one_engine.matrix([1.0, 2.0, 3.0]))


def test_a_captured_gradient_follows_what_its_rule_reads(one_engine):
    setting = {"uses_x": False}
    op = define(gradient=lambda grad, y, x, slope: grad * x if setting["uses_x"] else -grad)
    gradient, x = lp.capture(lp.grad(lambda x: op(x, slope=0.5).sum())), one_engine.full(2, 3.0)
    assert gradient(x).tolist() == [-1, -1]
    setting["uses_x"] = True
    assert gradient(x).tolist() == [3, 3]
