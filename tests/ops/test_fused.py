"""The fused contracts: tight enough to show a fault, and wary of parts that came from a file."""

import numpy as np
import pytest

import lapilli as lp
from lapilli.conformance.runner import expectation, request_of
from lapilli.engine.contract import REGISTRY, excess
from lapilli.ops.fused.cases import CASES

CHAIN = REGISTRY["fused_elementwise"].contract


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_fault_of_one_percent_breaks_the_bound(one_engine, case):
    request = request_of(one_engine, case)
    specs = [matrix.layout.spec for matrix in request.inputs]
    dtype = request.op.contract.outputs(specs, request.attributes)[0].dtype
    expected = expectation(request).under({k: int(v) for k, v in case.choices.items()})[0]
    telling = np.isfinite(expected.value) & (np.abs(expected.value) > 0.1)
    assert telling.any()
    assert (excess((expected.value * 1.01).astype(dtype), expected)[telling] > 1).all()


def chain(*steps):
    return {"parts": tuple((step[0], step[1:], ()) for step in steps)}


def test_an_inexact_step_may_round_either_way_but_no_further():
    x = np.linspace(0, 2, 2001).astype(np.float16)
    (expected,) = CHAIN.expect([x], chain(("exp", 0), ("subtract", 1, 0)))
    exact = np.exp(x.astype(np.float64))
    for drift in (1 - 2e-7, 1 + 2e-7):
        assert excess((exact * drift).astype(np.float16) - x, expected).max() <= 1
    assert np.mean(expected.error == 0) > 0.99


def test_only_the_elements_at_a_cliff_go_unjudged():
    x = np.array([1.0, 1.0], np.float32)
    edge = np.array([np.e, 2.0], np.float32)
    for cliff in ("sqrt", "log"):
        (expected,) = CHAIN.expect([x, edge], chain(("exp", 0), ("subtract", 2, 1), (cliff, 3)))
        assert (excess(np.array([np.nan, np.nan], np.float32), expected) > 1).tolist() == [0, 1]
    for test in ("less", "equal"):
        (expected,) = CHAIN.expect([x, edge], chain(("exp", 0), (test, 2, 1)))
        assert (excess(np.array([True, True]), expected) > 1).tolist() == [False, True]


LINEAR = ("linear", (0, 1, None), (("activation", None),))


@pytest.mark.parametrize(
    ("op", "parts"),
    [
        ("fused_elementwise", ()),
        ("fused_elementwise", 7),
        ("fused_elementwise", (("softmax", (0,), ()),)),
        ("fused_elementwise", (("add", (0, 2), ()),)),
        ("fused_elementwise", (("add", (0, "one"), ()),)),
        ("fused_elementwise", tuple(("add", (i, i), ()) for i in range(1, 40))),
        ("fused_linear", (("relu", (0,), ()),)),
        ("fused_linear", (LINEAR, ("relu", (0,), ()))),
        ("fused_linear", (LINEAR, ("relu", (2,), ()), ("add", (3, 0), ()))),
        ("fused_norm", (("add", (0, 1), ()),)),
    ],
)
def test_parts_that_no_kernel_computes_are_refused(op, parts):
    with pytest.raises(lp.ArgumentError, match=f"{op}: cannot stand for"):
        REGISTRY[op].contract.outputs([lp.Spec((4, 4))] * 2, {"parts": parts})
