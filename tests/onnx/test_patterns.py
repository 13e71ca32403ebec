"""What an exporter spelled out runs on the fused kernels, and a near miss keeps its own meaning."""

import numpy as np
import pytest

from tests.onnx.models import compare, contracts, normal, parse

NUMBERS = {"two": 2, "one": 1, "half": 0.5, "eps": 1e-5, "root2": 2**0.5, "cubic": 0.044715}
NUMBERS |= {"three": 3, "slope": (2 / np.pi) ** 0.5}
SCALED = """
    square = Pow(d, two)  variance = ReduceMean<axes = [-1]>(square)
    shifted = Add(variance, eps)  root = Sqrt(shifted)  unit = Div(d, root)  scaled = Mul(unit, w)
"""
PATTERNS = {
    "layer_norm": f"mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) {SCALED} y = Add(scaled, w)",
    "rms_norm": f"d = Identity(x) {SCALED} y = Identity(scaled)",
    "gelu": "u = Div(x, root2)  e = Erf(u)  g = Add(e, one)  p = Mul(x, g)  y = Mul(p, half)",
    "gelu_tanh": """
        cube = Pow(x, three)  c = Mul(cube, cubic)  s = Add(x, c)  u = Mul(s, slope)  t = Tanh(u)
        g = Add(t, one)  h = Mul(x, half)  y = Mul(h, g)""",
    "attention": """
        k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  u = Div(s, three)
        m = Add(u, mask)  p = Softmax<axis = -1>(m)  y = MatMul(p, x)""",
}


def trace_of(engine, nodes):
    weights = {name: np.array(value, np.float32) for name, value in NUMBERS.items()}
    graph = f"(float[N, 2, 5, 8] x) => (float[N, 2, 5, 8] y) {{ {nodes} }}"
    model = parse(graph, 14, w=normal(8), mask=normal(5, 5), **weights)
    return compare(engine, model, {"x": normal(3, 2, 5, 8)})


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_becomes_one_op(one_engine, name):
    assert contracts(trace_of(one_engine, PATTERNS[name])) == [name]


def test_attention_is_recognised_behind_a_guard_that_the_host_has_folded(one_engine):
    guard = """top = ReduceMax<axes = [-1]>(mask)  zero = Sub(one, one)  lowest = Log(zero)
        empty = Equal(top, lowest)  cleared = Where(empty, zero, p)  y = MatMul(cleared, x)"""
    nodes = PATTERNS["attention"].replace("y = MatMul(p, x)", guard)
    assert contracts(trace_of(one_engine, nodes)) == ["attention"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("layer_norm", "mean = ReduceMean<axes = [-1]>", "mean = ReduceMean<axes = [2]>"),
        ("rms_norm", "Div(d, root)", "Div(root, d)"),
        ("gelu", "Div(x, root2)", "Div(x, two)"),
        ("gelu_tanh", "Pow(x, three)", "Pow(x, two)"),
        ("attention", "axis = -1", "axis = 2"),
    ],
)
def test_a_near_miss_is_left_as_it_is(one_engine, name, old, new):
    assert name not in contracts(trace_of(one_engine, PATTERNS[name].replace(old, new)))
