"""What the case table reaches on the emulated cards. These tests only plan, and run nothing."""

import functools
import itertools

import numpy as np
import pytest

from lapilli.conformance import variants
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.conformance.table import all_cases
from lapilli.engine.lowering.kernel import SHADERS
from lapilli.ops.quantized.cases import SUBNORMAL_Q6_K
from lapilli.ops.quantized.formats import FORMATS
from tests.engine.profiles import PROFILES
from tests.ops.lowerings import MAIN_CARDS, formats_met, named_constants, planned, recipes_for

# The specialization constants that say how a kernel's work is laid out over a workgroup.
TILE = (
    *(
        "GROUP_SIZE",
        "TILE_M",
        "TILE_N",
        "SUBGROUP_M",
        "SUBGROUP_N",
        "MATRIX_M",
        "MATRIX_N",
        "FEW_REGISTERS",
    ),
    *("TILE_QUERIES", "KEY_QUADS", "KEY_VEC4S", "VALUE_VEC4S", "TILE_ROWS", "STRIP_VEC4S"),
)
NOT_FOR_OPS = ("bench/", "software/", "transfer.comp")


def recipes_run(*cards):
    return [recipe for card in cards for case in all_cases() for recipe in planned(card, case)]


def dispatches_of(recipes):
    return [dispatch for recipe in recipes for dispatch in recipe.dispatches]


def tiles_of(recipe):
    """Return each kernel with its tile, if it has one, and whether it unpacks a weight."""
    return {
        (
            dispatch.variant.kernel.name,
            "QUANTIZED" in dict(dispatch.variant.defines),
            *((name, constants[name]) for name in TILE if name in constants),
        )
        for dispatch in recipe.dispatches
        if (constants := named_constants(dispatch)).keys() & set(TILE[1:])
    }


def options_of(recipe):
    """Return a recipe's choices. A count of splits is only a number, and is left out."""
    return {option for option in recipe.choices.values() if not option.isdigit()}


@functools.cache
def reached_in_ci(describe):
    return set().union(*map(describe, recipes_run(*PROFILES)))


@pytest.mark.thorough
@pytest.mark.parametrize("describe", [tiles_of, options_of])
@pytest.mark.parametrize("card", PROFILES)
def test_the_table_runs_what_a_card_gets_at_real_sizes(card, describe):
    never_run = {
        missing: str(case)
        for case in MODEL_CALLS
        for default in [next(recipes_for(card, case))]
        for missing in describe(default) - reached_in_ci(describe)
    }
    assert not never_run


@pytest.mark.parametrize("card", MAIN_CARDS)
def test_every_quantised_kernel_meets_every_block_format(card):
    kernels = {
        variant.kernel.file
        for variant in variants.built_in_variants()
        if "quantized/blocks.glsl" in variant.text
        and not variant.kernel.file.startswith(NOT_FOR_OPS)
    }
    assert len(kernels) >= 6
    assert formats_met(dispatches_of(recipes_run(card))) == set(itertools.product(kernels, FORMATS))


def test_the_table_runs_every_kernel_of_the_cards():
    files = {file.relative_to(SHADERS).as_posix() for file in SHADERS.rglob("*.comp")}
    run = {dispatch.variant.kernel.file for dispatch in dispatches_of(recipes_run(MAIN_CARDS[0]))}
    never_run = {file for file in files - run if not file.startswith(NOT_FOR_OPS)}
    # Only a capture asks for a result with its channels last: see tests/graph/test_layouts.py.
    assert never_run == {"conv/depthwise_channels.comp"}


def test_the_small_q6_k_weight_has_only_subnormal_scales():
    blocks = FORMATS["q6_k"].blocks(np.array(SUBNORMAL_Q6_K.values, np.int32), 512)
    scales = np.abs(blocks[..., -2:].copy().view(np.float16))  # a block ends with its scale
    assert scales.min() > 0
    assert scales.max() < np.finfo(np.float16).smallest_normal
