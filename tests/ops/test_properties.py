"""Drawn calls of every op, held to PyTorch: the same results, and the same refusals.

Each new shape of kernel costs a software driver a compilation, so many calls are put to the
contracts, and a few to the device. LAPILLI_TEST_DRAWS multiplies both counts.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli.conformance import runner
from lapilli.engine.contract import Expected, excess
from lapilli.engine.lowering.target import Target
from tests.ops import calls
from tests.ops.oracles import ORACLES, wide_tensor

DRAWS = int(os.environ.get("LAPILLI_TEST_DRAWS", "1"))
PYTORCH_ERROR = 1e-9  # in float64 it scales x and the mean apart, and so misses exact zeros
FUNCTIONS = {
    **ORACLES,
    **calls.OPERATORS,
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "exp", "log", "sqrt")},
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def drawing(examples):
    return settings(
        max_examples=examples * DRAWS,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


def pytorch(case):
    """PyTorch's results in float64, or None if it refuses. Floats may thus be mixed, as here."""
    arguments, keywords = case.fill(lambda _, array: wide_tensor(array))
    try:
        results = FUNCTIONS[case.op](*arguments, **keywords)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        note(f"PyTorch refuses: {error}")
        return None
    results = [results] if isinstance(results, torch.Tensor) else results
    return [None if result is None else result.detach().numpy() for result in results]


def request_or_none(engine, case):
    note(str(case))
    try:
        return runner.request_of(engine, case)
    except lp.LapilliError as error:
        note(f"Lapilli refuses: {error}")
        return None


def assert_agree(outputs, theirs, expected):
    for ours, their, bound in zip(outputs, theirs, expected, strict=True):
        assert (ours is None) == (their is None)
        if ours is not None:
            assert ours.shape == their.shape
            assert excess(ours, Expected(their, bound.error + PYTORCH_ERROR)).max(initial=0) <= 1


def assert_reference_agrees(request, theirs):
    expected = runner.expectation(request).under({})
    values = [e and np.asarray(e.value).astype(np.float32) for e in expected]
    assert_agree(values, theirs, expected)


@pytest.mark.parametrize("family", calls.CALLS)
@drawing(15)
@given(data=st.data())
def test_a_contract_accepts_what_pytorch_does_and_means_the_same(engines, family, data):
    case = data.draw(calls.CALLS[family])
    request, theirs = request_or_none(engines("direct"), case), pytorch(case)
    assert (request is None) == (theirs is None)
    if request is not None:
        assert_reference_agrees(request, theirs)


# PyTorch's own backward kernels trust their callers, so test_validation.py has those refusals.
@pytest.mark.parametrize("family", [name for name in calls.CALLS if "norm_backward" not in name])
@drawing(15)
@given(data=st.data())
def test_what_pytorch_refuses_is_refused(engines, family, data):
    case = data.draw(calls.CALLS[family].flatmap(calls.spoilt))
    request = request_or_none(engines("direct"), case)
    if request is not None:
        theirs = pytorch(case)
        assert theirs is not None
        # With no keys at all, PyTorch's attention returns early and forgets to broadcast.
        if family != "attention" or all(matrix.size for matrix in request.inputs[1:3]):
            assert_reference_agrees(request, theirs)


@pytest.mark.turns(2)
@pytest.mark.parametrize("family", calls.CALLS)
@drawing(4)
@given(data=st.data())
def test_any_lowering_gives_pytorchs_result(one_engine, family, data):
    case = data.draw(calls.CALLS[family])
    request, theirs = request_or_none(one_engine, case), pytorch(case)
    assume(request is not None and theirs is not None)
    device = one_engine.device
    poses = [device, replace(device, type="discrete"), device.without(device.features)]
    recipes = list(runner.recipes(request, Target.of(poses[data.draw(st.integers(0, 2))])))
    recipe = recipes[data.draw(st.integers(0, 59)) % len(recipes)]
    note(recipe.lowering)
    outcome = runner.attempt(request, recipe, runner.expectation(request))
    assert outcome.fault is None
    assert_agree(outcome.outputs, theirs, outcome.expected)
