"""What is fused and what is not. The fused kernels' lowerings are in the case table."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.engine.runtime.compiler import Compiler


@pytest.fixture(scope="module")
def arrays():
    random = np.random.default_rng(0)
    shapes = {"x": (8, 8), "y": (8, 8), "w": (8, 8), "b": (8,), "image": (1, 8, 2, 4)}
    drawn = {name: random.normal(size=shape) for name, shape in shapes.items()}
    return drawn | {"filters": random.normal(size=(8, 8, 3, 3)), "var": random.uniform(1, 2, 8)}


def outline(trace):
    """Each op's name, or the names of its parts."""
    return " ".join("+".join(part.contract.name for part in op.parts or [op]) for op in trace.ops)


def conv(m):
    return ops.conv2d(m.image, m.filters, padding=1)


def normed(m, x, eps=1e-5):
    return ops.batch_norm(x, m.b, m.var, m.var, m.b, eps=eps)


def used_twice(m):
    y = ops.linear(m.x, m.w)
    return ops.relu(y), y


def with_dead_ops(m):
    y = ops.linear(m.x, m.w)
    ops.softmax(y).assign(0)
    return ops.relu(y)


def across_an_assign(m):
    y = m.x * 2
    m.x.assign(m.y)
    return y + 1


def long_formula(m):
    x = m.x + m.y
    return 0.5 * x * (1 + ops.tanh(0.8 * (x + 0.044715 * x**3)))


def doubling(m):
    x = m.x
    for _ in range(8):
        x = x + x
    return x


PROGRAMS = [
    (lambda m: ops.gelu(ops.linear(m.x, m.w, m.b) + m.y), "linear+add+gelu"),
    (lambda m: ops.relu(m.b + m.x @ m.w + m.y), "matmul+add+add+relu"),
    (lambda m: ops.relu(ops.linear(m.x, m.w).reshape(2, 4, 8) + m.b), "linear+add+relu"),
    (lambda m: ops.relu(normed(m, conv(m)) + m.image), "conv2d+batch_norm+add+relu"),
    (lambda m: normed(m, conv(m) + m.b[:, None, None]), "conv2d+add+batch_norm"),
    (lambda m: conv(m) + conv(m), "conv2d conv2d+add"),
    (lambda m: ops.layer_norm(m.x + m.y, m.b), "add+layer_norm"),
    (lambda m: ops.instance_norm_with_stats(m.image + m.b[:4]), "add+instance_norm_with_stats"),
    (lambda m: ops.rms_norm((m.x + m.b).reshape(2, 4, 8)), "add+rms_norm"),
    (long_formula, "add+multiply+power+multiply+add+multiply+tanh+add+multiply"),
    (lambda m: (m.x.T > 0).astype("float32") * m.b, "greater+copy+multiply"),
    (with_dead_ops, "linear+relu"),
    # Fusing any further would change the result, or the cost.
    (used_twice, "linear relu"),
    (across_an_assign, "multiply assign add"),
    (lambda m: ops.linear(m.x, m.w, activation="relu") + m.y, "linear add"),
    (lambda m: ops.relu(ops.linear(m.x, m.w)) + m.y, "linear+relu add"),
    (lambda m: ops.linear(m.x, m.w).T + m.y, "linear add"),
    (lambda m: ops.linear(m.x, m.w) + m.b[:, None], "linear add"),
    (lambda m: ops.linear(m.x, m.w).reshape(1, 8, 8) + m.image.reshape(8, 1, 8), "linear add"),
    (lambda m: conv(m) + m.b[:4], "conv2d add"),
    (lambda m: normed(m, conv(m) + m.image), "conv2d+add batch_norm"),
    (lambda m: normed(m, conv(m), eps=0), "conv2d batch_norm"),
    (lambda m: normed(m, ops.linear(m.x.reshape(1, 8, 8), m.w)), "linear batch_norm"),
    (lambda m: ops.layer_norm(m.x + 1), "add layer_norm"),
    (lambda m: m.x * ops.exp(m.b), "exp multiply"),
    (lambda m: m.x + m.y + m.w + m.b + m.var, "add add+add+add"),
    (doubling, "add+add+add add+add+add+add+add"),
]


@pytest.mark.parametrize(("function", "expected"), PROGRAMS, ids=[text for _, text in PROGRAMS])
def test_a_program_fuses_as_far_as_it_may(one_engine, arrays, function, expected):
    def run(function):
        matrices = SimpleNamespace(**{name: one_engine.matrix(a) for name, a in arrays.items()})
        results = function(matrices)
        return [m.numpy() for m in (results if isinstance(results, tuple) else [results])]

    def captured(matrices):
        return lp.capture(lambda: function(matrices))()

    for ours, eager in zip(run(captured), run(function), strict=True):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        np.testing.assert_allclose(ours, eager, rtol=1e-5, atol=1e-5)
    with one_engine.record() as trace:
        run(captured)
    assert outline(trace) == expected
    assert trace.check().ok


def test_a_fused_op_lists_its_parts_lines_in_a_saved_trace(one_engine, tmp_path):
    @lp.capture
    def function(x):
        y = x * -0.0
        return y - float("inf")

    with one_engine.record() as trace:
        function(one_engine.matrix([1.0, -2.0]))
    trace.save(tmp_path / "fused.lptrace")
    loaded = lp.Trace.load(tmp_path / "fused.lptrace")
    first = inspect.getsourcelines(function)[1] + 2
    (op,) = loaded.ops
    assert [part.source for part in op.parts] == [f"{__file__}:{first + i}" for i in (0, 1)]
    assert loaded.check().ok
    assert loaded.replay(one_engine).check().ok


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32"])
def test_a_chain_gives_the_bits_of_its_separate_ops(one_engine, dtype):
    def function(x):
        return ops.where(x > 0.1, (x * 1001 + 3) * x - x, x / 7)

    x = one_engine.matrix(np.random.default_rng(0).normal(size=256) * 9, dtype)
    np.testing.assert_array_equal(lp.capture(function)(x).numpy(), function(x).numpy())


def test_new_numbers_in_a_chain_need_no_new_shader(one_engine):
    fast, x = lp.capture(lambda x, a, b: x * a + b), one_engine.matrix([1.0])
    with one_engine.record() as trace:
        results = [float(fast(x, a, b)) for a, b in ((2.0, 3.0), (4.0, -1.0))]
    assert results == [5, 3]
    first, second = (op.lowering.dispatches[0].spirv for op in trace.ops)
    assert first == second


def test_a_fusion_that_needs_the_missing_compiler_is_left_out(one_engine, monkeypatch):
    monkeypatch.setattr(Compiler, "can_build", lambda self, variant: "op_exp" not in str(variant))
    with one_engine.record() as trace:
        lp.capture(lambda x: (ops.exp(x) + 1, x * 2 + 1))(one_engine.matrix([1.0]))
    assert outline(trace) == "exp add multiply+add"
