"""Random programs give the same results run eagerly, captured, traced and replayed from a file."""

import operator
import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli import ops

SIDE = 6  # every matrix is square, so that any may follow any other
EXAMPLES = int(os.environ.get("LAPILLI_TEST_PROGRAMS", 20))


def image(x):
    return x.reshape(1, SIDE, 2, SIDE // 2)


def written(target, value, then):
    target.assign(value)
    return then


def patched(w, a, b):
    scratch = a.engine.zeros(a.shape)
    scratch[1:4].assign(b[:3])
    return scratch


# On small integers these round nothing, so any difference is a fault.
EXACT = {
    "add": lambda w, a, b: a + b,
    "subtract": lambda w, a, b: a - b,
    "scale": lambda w, a, b: a * -1,
    "shift": lambda w, a, b: 1 + a,
    "bias": lambda w, a, b: w.vector + a,
    "column": lambda w, a, b: a + b[:, :1],
    "relu": lambda w, a, b: ops.relu(a),
    "where": lambda w, a, b: ops.where(a > b, a, 1),
    "through_int": lambda w, a, b: a.astype("int32").astype("float32"),
    "linear": lambda w, a, b: ops.linear(a, w.weight),
    "linear_bias": lambda w, a, b: ops.linear(a, w.weight, w.vector),
    "linear_add": lambda w, a, b: b + ops.linear(a, w.weight),
    "matmul": lambda w, a, b: a @ ops.where(b > 0, 1.0, 0.0),
    "conv": lambda w, a, b: ops.conv2d(image(a), w.filters, padding=1).reshape(SIDE, SIDE),
    "conv_by": lambda w, a, b: ops.conv2d(
        image(a), ops.where(b > 0, 1.0, 0.0).reshape(6, 2, 3, 1), padding=(1, 0), groups=3
    ).reshape(SIDE, SIDE),
    "max": lambda w, a, b: a - ops.max(b, axis=1, keepdims=True),
    "concat": lambda w, a, b: ops.concat([a[:2], b[2:]]),
    "dropout": lambda w, a, b: ops.dropout(a, 0.5, seed=3),
    "transpose": lambda w, a, b: a.T,
    "flip": lambda w, a, b: a[::-1],
    "reshape": lambda w, a, b: a.reshape(-1).reshape(SIDE, SIDE),
    "state": lambda w, a, b: w.state,
    "assign": lambda w, a, b: written(a, b, b),
    "add_in_place": lambda w, a, b: operator.iadd(a, b),
    "assign_part": lambda w, a, b: written(a[1:, ::2], b[:-1, 1::2], a),
    "assign_state": lambda w, a, b: written(w.state, a, a),
    "assign_filters": lambda w, a, b: written(w.filters[:, :, 1, 1], a > 0, a),
    "scratch": patched,
}
SMOOTH = {
    **{name: EXACT[name] for name in ("add", "bias", "relu", "linear", "linear_add", "conv")},
    **{name: EXACT[name] for name in ("transpose", "assign")},
    "multiply": lambda w, a, b: a * ops.tanh(b),
    "divide": lambda w, a, b: a / (ops.exp(ops.sigmoid(b)) + 0.5),
    "root": lambda w, a, b: ops.sqrt(ops.tanh(a) ** 2 + 0.25),
    "gelu": lambda w, a, b: ops.gelu(a),
    "silu": lambda w, a, b: ops.silu(a),
    "softmax": lambda w, a, b: ops.softmax(a),
    "layer_norm": lambda w, a, b: ops.layer_norm(a + b, w.vector, eps=0.1),
    "rms_norm": lambda w, a, b: ops.rms_norm(a, eps=0.1),
    "batch_norm": lambda w, a, b: ops.batch_norm(a, w.vector, w.variance, w.variance, w.vector),
    "conv_norm": lambda w, a, b: ops.batch_norm(
        ops.conv2d(image(a), w.filters, w.vector, padding=1), w.vector, w.variance
    ).reshape(SIDE, SIDE),
}
VIEWS = {
    "plain": lambda x, y: (x[:SIDE], y[:SIDE]),
    "strided": lambda x, y: (x[::2], y[SIDE:].T),
    "halves": lambda x, y: (x[:SIDE], x[SIDE:]),
    "overlapping": lambda x, y: (x[:SIDE], x[3 : 3 + SIDE]),
}


def programs(table):
    # Operands count back from the newest value, since neighbours are what fuses.
    step = st.tuples(st.sampled_from(list(table)), st.sampled_from([1, 1, 1, 2]), st.integers(1, 6))
    return st.tuples(
        st.lists(step, min_size=4, max_size=12),
        st.lists(st.integers(2, 8), max_size=2),
        st.sampled_from(["plain", "plain", *VIEWS]),
    )


def weights(engine):
    random = np.random.default_rng(0)

    def sparse(*shape):
        return engine.matrix(
            random.integers(-1, 2, shape) * (random.random(shape) < 0.3), "float32"
        )

    return SimpleNamespace(
        weight=sparse(SIDE, SIDE),
        filters=sparse(SIDE, SIDE, 3, 3),
        state=sparse(SIDE, SIDE),
        vector=engine.matrix(np.arange(SIDE) - 2.0),
        variance=engine.matrix(np.arange(SIDE) + 1.0),
    )


def runs(engine, table, program, wrap):
    """Three calls on new data, with a weight changed in between: all that the caller can see."""
    steps, results, view = program
    w = weights(engine)

    def function(x, y):
        values = [y, x]
        for name, first, second in steps:
            values.append(table[name](w, values[-first], values[-min(second, len(values))]))
        return [values[-min(back, len(values))] for back in (1, *results)]

    function, random, seen = wrap(function), np.random.default_rng(1), []
    for _ in range(3):
        x, y = (engine.matrix(random.integers(-2, 3, (2 * SIDE, SIDE)), "float32") for _ in "xy")
        seen += [m.numpy() for m in (*function(*VIEWS[view](x, y)), x, y, w.state)]
        w.filters.assign(-w.filters)
    return np.concatenate([array.ravel() for array in seen])


def compare(engine, table, program, folder):
    eager = runs(engine, table, program, lambda function: function)
    captured = runs(engine, table, program, lp.capture)
    with engine.record() as trace:
        traced = runs(engine, table, program, lp.capture)
    np.testing.assert_array_equal(traced, captured)

    trace.save(folder / "program.lptrace", values="inputs")
    replayed = lp.Trace.load(folder / "program.lptrace").replay(engine)
    report = trace.check()
    assert report.ok, str(report)
    report = trace.diff(replayed)
    assert report.ok, str(report)
    return eager, captured


quick = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.thorough(binding="kompute")
@pytest.mark.turns(2)
@quick
@given(program=programs(EXACT))
def test_programs_on_integers_agree_exactly(engine, tmp_path, program):
    eager, captured = compare(engine, EXACT, program, tmp_path)
    np.testing.assert_array_equal(captured, eager)


@quick
@given(program=programs(SMOOTH))
def test_smooth_programs_agree_to_rounding(one_engine, tmp_path, program):
    eager, captured = compare(one_engine, SMOOTH, program, tmp_path)
    np.testing.assert_allclose(captured, eager, rtol=1e-4, atol=1e-5 * np.abs(eager).max())
