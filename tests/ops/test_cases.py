"""Each lowering of each case keeps its contract, agrees with PyTorch and stays inside its guards."""

import pytest
import torch

from lapilli.cases import all_cases, runner
from lapilli.engine.contract import Expected, excess
from tests.ops.oracles import ORACLES, wide_tensor


def pytorch_results(case):
    arguments, keywords = case.fill(lambda _, array: wide_tensor(array))
    results = ORACLES[case.op](*arguments, **keywords)
    results = [results] if isinstance(results, torch.Tensor) else results
    return [None if result is None else result.detach().numpy() for result in results]


def check_lowerings(engine, case, device):
    request = runner.request_of(engine, case)
    expected, theirs = runner.expectation(request), pytorch_results(case)
    for recipe in runner.recipes(request, device):
        outcome = runner.attempt(request, recipe, expected)
        assert outcome.fault is None, f"{recipe.lowering}: {outcome.fault}"
        for ours, their, bound in zip(outcome.outputs, theirs, expected, strict=True):
            assert (ours is None) == (their is None)
            if ours is not None:
                assert ours.shape == their.shape
                worst = excess(ours, Expected(their, bound.error)).max(initial=0)
                assert worst <= 1, f"{recipe.lowering} is {worst:.3g} bounds from PyTorch"


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_every_lowering(engine, case):
    check_lowerings(engine, case, engine.device)
