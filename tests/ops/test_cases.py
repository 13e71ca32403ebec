"""The case table on the machine's own Vulkan driver.

A software driver compiles slowly, so the cases take turns. LAPILLI_TEST_EVERY sets the stride.
"""

import os
from dataclasses import replace

import pytest

from lapilli.conformance import runner, variants
from lapilli.conformance.table import all_cases
from lapilli.engine.lowering.target import Target
from tests.ops.lowerings import check_lowerings
from tests.turns import in_turn

CASES = in_turn(all_cases(), int(os.environ.get("LAPILLI_TEST_EVERY", "8")))


def unlike_a_gpus(recipes, case, device):
    """Return those of a software driver's recipes that the emulated cards do not stand for."""
    as_gpu = Target.of(replace(device, type="discrete"))
    offered = {
        choice
        for recipe in runner.recipes(runner.request_of(None, case), as_gpu, case.choices)
        for choice in recipe.choices.items()
    }
    return [
        recipe
        for recipe in recipes
        if not offered.issuperset(recipe.choices.items())
        or "software" in recipe.shader_folders
        or any(variants.is_addressed(dispatch.variant) for dispatch in recipe.dispatches)
    ]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_default_lowering_gives_pytorchs_result(engine, case):
    request = runner.request_of(engine, case)
    default = next(runner.recipes(request, engine._runtime.target, case.choices))
    check_lowerings(case, request, [default])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_other_lowerings_give_pytorchs_result(engine, case):
    request = runner.request_of(engine, case)
    _, *others = runner.recipes(request, engine._runtime.target, case.choices)
    if engine.device.is_software:
        others = unlike_a_gpus(others, case, engine.device)
    check_lowerings(case, request, others)
