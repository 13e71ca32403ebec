"""Which lowerings of the case table the tests run on which emulated card, and how one is judged."""

import functools

import torch

from lapilli.conformance import runner
from lapilli.engine.contract import Expected, excess
from lapilli.engine.lowering.target import Target
from lapilli.ops.quantized.formats import FORMATS
from tests.engine.profiles import PROFILES
from tests.ops.oracles import ORACLES, wide_tensor

# In CI one card of each vendor runs every lowering. The first also serves `scripts/test`.
MAIN_CARDS = ("amd-rdna3", "nvidia-ampere", "intel-arc-b")
OTHER_CARDS = tuple(name for name in PROFILES if name not in MAIN_CARDS)


@functools.cache
def target_of(card):
    return Target.of(PROFILES[card])


def recipes_for(card, case):
    """Yield a card's lowerings of a case, the default first. This needs no engine or compiler."""
    return runner.recipes(runner.request_of(None, case), target_of(card), case.choices)


@functools.cache
def planned(card, case):
    """Return the lowerings of a case that CI runs on a card."""
    recipes = recipes_for(card, case)
    return list(recipes) if card in MAIN_CARDS else [next(recipes)]


def named_constants(dispatch):
    declared = dispatch.variant.kernel.interface.constants
    return {name: dispatch.constants[number] for name, (number, _) in declared.items()}


def formats_met(dispatches):
    """Return each pair of a shader's file and a block format that it is dispatched for."""
    names = {format.code: name for name, format in FORMATS.items()}
    return {
        (dispatch.variant.kernel.file, names[code])
        for dispatch in dispatches
        for constant, code in named_constants(dispatch).items()
        if constant.startswith("FORMAT") and code in names
    }


def pytorch_results(case):
    arguments, keywords = case.fill(lambda _, array: wide_tensor(array))
    results = ORACLES[case.op](*arguments, **keywords)
    results = [results] if isinstance(results, torch.Tensor) else results
    return [None if result is None else result.detach().numpy() for result in results]


def check_lowerings(case, request, recipes):
    """Assert that each recipe keeps its contract and its guards, and agrees with PyTorch."""
    expected, theirs = runner.expectation(request), pytorch_results(case)
    for recipe in recipes:
        where = f"{recipe.lowering or 'the lowering'} on {request.engine.device.name}"
        try:
            outcome = runner.attempt(request, recipe, expected)
        except Exception as error:
            error.add_note(f"This was {where}.")
            raise
        assert outcome.fault is None, f"{where}: {outcome.fault}"
        for ours, their, bound in zip(outcome.outputs, theirs, outcome.expected, strict=True):
            assert (ours is None) == (their is None)
            if ours is not None:
                assert ours.shape == their.shape
                worst = excess(ours, Expected(their, bound.error)).max(initial=0)
                assert worst <= 1, f"{where} is {worst:.3g} bounds from PyTorch"
