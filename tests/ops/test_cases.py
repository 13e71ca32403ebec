"""Each lowering of each case keeps its contract, agrees with PyTorch and stays inside its guards.

The cases take turns. docs/testing.md has the variables that choose their shares.
"""

import os

import pytest
import torch

from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.contract import Expected, excess
from tests.engine.profiles import CARDS, LEAST, posing
from tests.ops.oracles import ORACLES, wide_tensor
from tests.turns import in_turn


def share(variable, every):
    if variable not in os.environ:
        return in_turn(all_cases(), every)
    first, step = map(int, os.environ[variable].split("/"))
    return all_cases()[first % step :: step]


WITH_OTHERS = set(share("LAPILLI_TEST_OTHERS", 1))


def pytorch_results(case):
    arguments, keywords = case.fill(lambda _, array: wide_tensor(array))
    results = ORACLES[case.op](*arguments, **keywords)
    results = [results] if isinstance(results, torch.Tensor) else results
    return [None if result is None else result.detach().numpy() for result in results]


def check_lowerings(case, request, recipes):
    expected, theirs = runner.expectation(request), pytorch_results(case)
    for recipe in recipes:
        outcome = runner.attempt(request, recipe, expected)
        assert outcome.fault is None, f"{recipe.lowering}: {outcome.fault}"
        for ours, their, bound in zip(outcome.outputs, theirs, outcome.expected, strict=True):
            assert (ours is None) == (their is None)
            if ours is not None:
                assert ours.shape == their.shape
                worst = excess(ours, Expected(their, bound.error)).max(initial=0)
                assert worst <= 1, f"{recipe.lowering} is {worst:.3g} bounds from PyTorch"


@pytest.mark.parametrize("case", share("LAPILLI_TEST_SHARE", 15), ids=str)
def test_every_lowering(engine, case):
    request = runner.request_of(engine, case)
    recipes = runner.recipes(request, engine._runtime.target, case.choices)
    check_lowerings(case, request, recipes if case in WITH_OTHERS else [next(recipes)])


@pytest.mark.parametrize("case", share("LAPILLI_TEST_POSING", 29), ids=str)
def test_the_default_under_the_least_vulkan(one_engine, case):
    request = runner.request_of(one_engine, case)
    check_lowerings(
        case,
        request,
        [next(runner.recipes(request, posing(one_engine.device, LEAST), case.choices))],
    )


@pytest.mark.parametrize("case", share("LAPILLI_TEST_POSING", 29), ids=str)
def test_the_defaults_of_real_cards(one_engine, case):
    request = runner.request_of(one_engine, case)
    defaults = [
        next(runner.recipes(request, posing(one_engine.device, card), case.choices))
        for card in CARDS
    ]
    distinct = {tuple((s.variant, s.constants) for s in r.dispatches): r for r in defaults}
    check_lowerings(case, request, distinct.values())
