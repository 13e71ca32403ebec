"""The whole case table on emulated cards, which also report races and stray accesses."""

import itertools

import pytest

from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from tests import glslang
from tests.engine.profiles import PROFILES
from tests.ops.lowerings import MAIN_CARDS, OTHER_CARDS, check_lowerings, planned, recipes_for

DEFAULT, OTHERS = (0, 1), (1, None)  # ranges of a case's lowerings
FIRST, *LATER = MAIN_CARDS


def check_on_card(engine, card, case, which):
    """Check a range of a case's lowerings, and return those that glslang is too old to build."""
    request = runner.request_of(engine, case)
    offered = runner.recipes(request, engine._runtime.target, case.choices)
    recipes = list(itertools.islice(offered, *which))
    if recipes:
        check_lowerings(case, request, recipes)
    wanted = {recipe.lowering for recipe in itertools.islice(recipes_for(card, case), *which)}
    not_run = wanted - {recipe.lowering for recipe in recipes}
    assert glslang.missing_features() or not not_run
    return {lowering.partition(",")[0] for lowering in not_run}


def work_of(card, case):
    """Return each planned recipe's dispatches, in a form that is equal where two cards agree."""
    reported = PROFILES[card].limits.subgroup_size
    return {
        tuple(
            (d.variant, d.constants, d.push, d.workgroups, d.subgroup_size or reported)
            for d in recipe.dispatches
        )
        for recipe in planned(card, case)
    }


@pytest.mark.parametrize("case", all_cases(), ids=str)
@pytest.mark.parametrize(
    "card", [FIRST, *(pytest.param(card, marks=pytest.mark.thorough) for card in LATER)]
)
def test_the_default_lowering_gives_pytorchs_result(emulated, card, case):
    glslang.skip_if_any(check_on_card(emulated(card), card, case, DEFAULT))


@pytest.mark.thorough
@pytest.mark.parametrize("case", all_cases(), ids=str)
@pytest.mark.parametrize("card", MAIN_CARDS)
def test_the_other_lowerings_give_pytorchs_result(emulated, card, case):
    glslang.skip_if_any(check_on_card(emulated(card), card, case, OTHERS))


@pytest.mark.thorough
@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_the_defaults_of_the_remaining_cards_give_pytorchs_result(emulated, case):
    covered, not_run = set().union(*(work_of(card, case) for card in MAIN_CARDS)), set()
    for card in OTHER_CARDS:
        if not work_of(card, case) <= covered:
            not_run |= check_on_card(emulated(card), card, case, DEFAULT)
            covered |= work_of(card, case)
    glslang.skip_if_any(not_run)
