"""Spelled-out formulas become one op from every source, and keep their results."""

import math
import types

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops
from tests.onnx.models import compare, contracts, exported

RANDOM = np.random.default_rng(0)
X, WEIGHT, BIAS = (RANDOM.normal(size=s).astype(np.float32) for s in [(2, 3, 8, 8), 8, 8])
KEEP = np.tril(np.ones((8, 8), bool), -1)  # so the first query sees no key
MASK = np.where(KEEP, 0, -np.inf).astype(np.float32)
ARRAYS = {"w": WEIGHT, "b": BIAS, "keep": KEEP, "mask": MASK}
FUSED = {"layer_norm", "rms_norm", "gelu", "gelu_tanh", "silu", "log_softmax", "attention"}


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def layer_norm(f, x, axis=-1):
    return (x - mean(x, axis)) / f.sqrt(mean((x - mean(x, axis)) ** 2, axis) + 1e-5)


def scores(x):
    return x @ x.swapaxes(-1, -2) / 3


def with_weights(f, x):
    weights = f.softmax(scores(x), -1)
    return weights @ x + weights


def with_parts(f, x):
    scale = f.rsqrt(mean(x * x) + 1e-6)
    unit = x * scale
    return unit * f.w + unit + scale


# The same text runs on Lapilli and on PyTorch. Each formula comes with the ops that it becomes.
FORMULAS = {
    "layer_norm": (lambda f, x: layer_norm(f, x) * f.w + f.b, ["layer_norm"]),
    "rms_norm": (lambda f, x: f.w * (x * f.rsqrt(mean(x**2) + 1e-6)), ["rms_norm"]),
    "gelu": (lambda f, x: x * 0.5 * (1 + f.erf(x / math.sqrt(2))), ["gelu"]),
    "gelu_tanh": (
        lambda f, x: 0.5 * x * (1 + f.tanh(0.797885 * (x + 0.044715 * x**3))),
        ["gelu_tanh"],
    ),
    "silu": (lambda f, x: f.sigmoid(x) * x, ["silu"]),
    "silu as a quotient": (lambda f, x: x / (1 + f.exp(-x)), ["silu"]),
    "attention": (lambda f, x: f.softmax(scores(x) + f.mask, -1) @ x, ["attention"]),
    "scaled queries": (
        lambda f, x: f.softmax((x * 0.3) @ x.swapaxes(-1, -2), -1) @ x,
        ["attention"],
    ),
}
# These have the fused ops that are listed, among others.
PARTLY = {
    "channels": (lambda f, x: layer_norm(f, x, 1) * f.w, ["layer_norm"]),
    "a weight for each row": (lambda f, x: layer_norm(f, x) * f.w[:, None], ["layer_norm"]),
    "parts that are read": (with_parts, ["rms_norm"]),
    "where": (
        lambda f, x: f.softmax(f.where(f.keep, scores(x), -math.inf), -1) @ x,
        ["attention"],
    ),
    "weights that are read": (with_weights, []),
    "a bool that is added": (lambda f, x: f.softmax(scores(x) + f.keep, -1) @ x, []),
    "a small fill": (lambda f, x: f.softmax(f.where(f.keep, scores(x), -2.0), -1) @ x, []),
    "a mean that is not kept": (lambda f, x: x[0, 0] * f.rsqrt((x[0, 0] ** 2).mean(-1) + 1), []),
    "another's mean": (lambda f, x: x * f.rsqrt(mean(x.mT**2) + 1e-6), []),
    "a rough constant": (lambda f, x: x * 0.5 * (1 + f.erf(x / 1.41)), []),
    "a transposed gate": (lambda f, x: f.sigmoid(x).mT * x, []),
}


def namespace(library, convert):
    names = ("sqrt", "rsqrt", "erf", "tanh", "sigmoid", "softmax", "where", "exp", "log")
    functions = {name: getattr(library, name) for name in names}
    return types.SimpleNamespace(**functions, **{name: convert(a) for name, a in ARRAYS.items()})


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.f = formula, namespace(torch, torch.from_numpy)

    def forward(self, x):
        return self.formula(self.f, x)


def traced(engine, formula, run):
    with engine.record() as trace:
        result = np.asarray(run())
    expected = Formula(formula)(torch.from_numpy(X)).numpy()
    np.testing.assert_allclose(
        result, expected, rtol=1e-5, atol=1e-5
    )  # with NaN at the same places
    assert trace.check().ok
    return trace


def through_capture(engine, formula, folder):
    f = namespace(ops, engine.matrix)
    return traced(engine, formula, lambda: lp.capture(lambda x: formula(f, x))(engine.matrix(X)))


def through_torch(engine, formula, folder):
    torch.compiler.reset()
    compiled = torch.compile(Formula(formula), backend="lapilli", options={"engine": engine})
    with torch.no_grad():
        return traced(engine, formula, lambda: compiled(torch.from_numpy(X)))


def through_onnx(engine, formula, folder):
    return compare(engine, exported(Formula(formula), {"x": X}, folder), {"x": X})


SOURCES = {"capture": through_capture, "onnx": through_onnx, "torch": through_torch}


@pytest.mark.thorough(source="torch")
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_formula_becomes_one_op(one_engine, tmp_path, source, name):
    formula, expected = FORMULAS[name]
    assert contracts(SOURCES[source](one_engine, formula, tmp_path)) == expected


@pytest.mark.parametrize("name", PARTLY)
def test_only_what_means_the_same_is_replaced(one_engine, name):
    formula, expected = PARTLY[name]
    trace = through_capture(one_engine, formula, None)
    assert [op for op in contracts(trace) if op in FUSED] == expected


@pytest.mark.parametrize("source", ["onnx", "torch"])
def test_a_value_that_something_else_reads_is_kept(one_engine, tmp_path, source):
    trace = SOURCES[source](
        one_engine, lambda f, x: with_parts(f, x) + with_weights(f, x), tmp_path
    )
    assert [op for op in contracts(trace) if op in FUSED] == ["rms_norm"]


@pytest.mark.parametrize(
    "hide",
    [
        lambda s, keep: s.masked_fill(~keep, -math.inf),
        lambda s, keep: s.masked_fill(~keep, torch.finfo().min),
        lambda s, keep: torch.where(keep, s, -1e30),
    ],
)
def test_pytorchs_fills_are_recognised(one_engine, hide):
    trace = through_torch(one_engine, lambda f, x: hide(scores(x), f.keep).softmax(-1) @ x, None)
    assert [op for op in contracts(trace) if op in FUSED] == ["attention"]


@pytest.mark.parametrize(
    ("dtype", "softmax_type", "fill", "queries", "is_fused"),
    [
        ("float32", "float32", -1e30, 2, True),
        ("float32", "float32", -1e30, 20, True),
        ("float32", "float32", -math.inf, 2, True),
        ("float16", "float32", -1e30, 2, True),
        ("bfloat16", "bfloat16", float(np.finfo(np.float32).min), 2, True),
        ("float32", "float16", -1e30, 2, False),
    ],
)
def test_a_fill_hides_a_nan_key_and_overflows_as_it_does_uncaptured(
    one_engine, dtype, softmax_type, fill, queries, is_fused
):
    def attend(q, k, v, keep):
        return ops.softmax(ops.where(keep, q @ k.T, fill).astype(softmax_type)).astype(dtype) @ v

    q, k, v = np.random.default_rng(0).normal(size=(3, 20, 16)) / 2
    k[-1], k[-2, 0] = np.nan, np.inf
    keep = np.tri(queries, 20, -1, bool) & (np.arange(20) < 18)  # the first query sees no key
    arguments = [
        *(one_engine.matrix(a, dtype) for a in (q[:queries], k, v)),
        one_engine.matrix(keep),
    ]
    with one_engine.record() as trace:
        result = lp.capture(attend)(*arguments).numpy().astype(float)
    assert ("attention" in contracts(trace)) == is_fused
    assert trace.check().ok
    assert np.isfinite(result[1:]).all()
    expected = attend(*arguments).numpy().astype(float)
    np.testing.assert_allclose(result, expected, atol=1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_hidden_value_that_is_not_finite_spoils_its_column_or_has_no_effect(emulated, poison):
    """The separate ops spoil the column. The one op does not where it skips the value's block."""

    def attend(q, k, v, mask):
        return ops.softmax(q @ k.T + mask) @ v

    engine = emulated("amd-rdna3")
    q, k, v = np.random.default_rng(0).normal(size=(3, 96, 4))
    mask = np.where(np.arange(96) < 40, 0, -np.inf)
    clean = attend(*map(engine.matrix, (q[:9], k, v, mask))).numpy()
    # One is visible, one is hidden beside visible ones, and one lies in a hidden block.
    v[0, 0] = v[45, 1] = v[90, 2] = poison
    arguments = [engine.matrix(array) for array in (q[:9], k, v, mask)]
    assert np.isfinite(attend(*arguments).numpy()).any(0).tolist() == [False, False, False, True]
    with engine.record() as trace:
        result = lp.capture(attend)(*arguments).numpy()
    assert contracts(trace) == ["attention"]
    assert trace.check().ok
    assert not np.isfinite(result[:, :2]).any()
    np.testing.assert_allclose(result[:, 2:], clean[:, 2:], rtol=1e-5, atol=1e-5)

    arguments[1][45] = np.nan  # a hidden key
    assert np.isnan(attend(*arguments).numpy()).all()
    np.testing.assert_array_equal(lp.capture(attend)(*arguments).numpy(), result)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("places", ["q", "k", "v", "m", "qv", "kv"])
def test_attention_whose_nan_weights_are_cleared_agrees_with_its_steps(one_engine, places, poison):
    def attend(q, k, v, mask):
        weights = ops.softmax(q @ k.mT + mask)
        return ops.where(ops.isnan(weights), 0, weights) @ v

    arrays = dict(zip("qkvm", np.random.default_rng(0).normal(size=(4, 2, 4, 4)), strict=True))
    arrays["m"][1, 2] = -np.inf  # this query sees no key
    for place in places:
        arrays[place][0, 1, 1] = poison
    arguments = [one_engine.matrix(array) for array in arrays.values()]
    with one_engine.record() as trace:
        result = lp.capture(attend)(*arguments).numpy()
    assert contracts(trace)[0] == "attention"
    assert np.isfinite(result).all() == ("v" not in places)
    np.testing.assert_allclose(result, attend(*arguments).numpy(), rtol=1e-5, atol=1e-5)


def widened_twice(x, mask):
    x = x.astype("float16")
    return x.astype("float32") * ops.rsqrt(mean(x.astype("float32") ** 2) + 1e-6)


def widened_around_a_write(x, mask):
    x = x.astype("float16")
    first = x.astype("float32")
    x[0] = 3
    return first * ops.rsqrt(mean(x.astype("float32") ** 2) + 1e-6)


def cleared_attention(x, mask):
    weights = ops.softmax(scores(x) + mask)
    return ops.where(ops.isnan(weights), 0, weights) @ x


def log_softmax(x, mask):
    below = x - x.max(1, keepdims=True)
    return below - ops.log(ops.exp(below).sum(1)[:, None])


def written_in_between(x, mask):
    x = x + 0
    scale = ops.rsqrt(mean(x * x) + 1e-6)
    x[0] = 3
    return x * scale


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (cleared_attention, ["attention"]),
        (log_softmax, ["log_softmax"]),
        (lambda x, _: (x - mean(x)) / ops.sqrt(ops.var(x, -1, True) + 1e-5), ["layer_norm"]),
        (lambda x, _: (x - mean(x)) / ops.sqrt(ops.var(x, -1, True, ddof=1) + 1e-5), []),
        (written_in_between, []),
        (widened_twice, ["rms_norm"]),
        (widened_around_a_write, []),
    ],
)
def test_captured_code_gives_what_it_gives_uncaptured(one_engine, function, expected):
    arguments = one_engine.matrix(X), one_engine.matrix(MASK)
    with one_engine.record() as trace:
        result = lp.capture(function)(*arguments).numpy()
    np.testing.assert_allclose(result, function(*arguments).numpy(), rtol=1e-5, atol=1e-5)
    assert [op for op in contracts(trace) if op in FUSED] == expected


def test_only_a_query_that_sees_no_key_gives_nan_when_the_keys_are_split(one_engine):
    def attend(q, k, mask):
        return ops.softmax(q @ k.mT + mask) @ k

    mask = np.full((2, 1, 300), -np.inf)
    mask[1, :, :3] = 0
    random = np.random.default_rng(0)
    arguments = [one_engine.matrix(random.normal(size=(2, length, 16))) for length in (1, 300)]
    arguments.append(one_engine.matrix(mask))
    with one_engine.record() as trace:
        result = lp.capture(attend)(*arguments).numpy()
    assert [(op.contract.name, len(op.dispatches) > 1) for op in trace.ops] == [("attention", True)]
    assert np.isnan(result).any((1, 2)).tolist() == [True, False]
    np.testing.assert_allclose(result, attend(*arguments).numpy(), rtol=1e-5, atol=1e-5)
