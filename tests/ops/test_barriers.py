"""The emulated cards can fail: they report a kernel from whose source a barrier is deleted.

The kernels and their barriers are found in the sources, and the runs in the case table. So a new
barrier fails here until some case needs it.
"""

import functools
import re
from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.bench import baselines
from lapilli.conformance import runner, variants
from lapilli.conformance.table import all_cases
from lapilli.engine.call import apply
from lapilli.engine.lowering.kernel import SHADERS, Kernel, Variant
from lapilli.ops.case import Case, Input
from tests import glslang
from tests.ops.lowerings import MAIN_CARDS, named_constants, planned

# Only a device without subgroup operations gets some of the barriers.
CARDS = (MAIN_CARDS[0], "least")
BARRIER = re.compile(r"\b(barrier|controlBarrier|subgroup_barrier)\([^)]*\)(?! \{)")
LINE_DIRECTIVE = re.compile(r'#line (\d+) "(.+)"')
OP_CONTROL_BARRIER = (4 << 16) | 224  # the instruction's length and opcode
# These include teams.glsl, and call none of its reductions.
WITHOUT_BARRIERS = (
    "index/gather.comp",
    "index/matching_sums.comp",
    "index/move.comp",
    "index/run_starts.comp",
    "index/run_sums.comp",
    "norm/batch_norm.comp",
    "pool/backward.comp",
)


def matrix_products(x):
    return apply(baselines._MATRIX_PRODUCTS, (x,), {"groups": 1, "terms": 16})


BENCHMARK = Case("matrix_products", Input((6,), values=range(6)), call=matrix_products)


@functools.cache
def barriers_of(kernel):
    """Return where each barrier is in the kernel's expanded text, by its file and line."""
    places, file, number = {}, kernel.file, 1
    for index, line in enumerate(kernel.text.splitlines()):
        if directive := LINE_DIRECTIVE.match(line):
            number, file = int(directive[1]), directive[2]
            continue
        if BARRIER.search(line.partition("//")[0]):
            places[f"{file}:{number}"] = index
        number += 1
    return places


# No card runs a software driver's kernels. They have only the barriers of shared includes.
KERNELS = {
    kernel.file: kernel
    for path in sorted(SHADERS.rglob("*.comp"))
    for kernel in [Kernel(path.stem, path.relative_to(SHADERS).as_posix())]
    if barriers_of(kernel)
    and kernel.file not in WITHOUT_BARRIERS
    and path.parent.name != "software"
}
PLACES = sorted({place for kernel in KERNELS.values() for place in barriers_of(kernel)})


@functools.cache
def without_barrier(kernel, place):
    lines, index = kernel.text.splitlines(), barriers_of(kernel)[place]
    lines[index] = BARRIER.sub("", lines[index], count=1)
    edited = Kernel(kernel.name, kernel.file)
    edited.files, edited.text = kernel.files, "\n".join(lines) + "\n"
    return edited


@functools.cache
def runs_on(card):
    """Return a case, its recipe and the dispatch for each of a card's pipelines, by shader file.

    Those with the largest teams come first, since a team of one subgroup needs no barrier.
    """
    by_file = {}
    for case in [*all_cases(), *([BENCHMARK] if card in MAIN_CARDS else [])]:
        for recipe in planned(card, case):
            for dispatch in recipe.dispatches:
                pipelines = by_file.setdefault(dispatch.variant.kernel.file, {})
                pipelines.setdefault(
                    (dispatch.variant, dispatch.constants), (case, recipe, dispatch)
                )
    return {
        file: sorted(pipelines.values(), key=lambda run: -named_constants(run[2]).get("TEAM", 0))
        for file, pipelines in by_file.items()
    }


def hazards_of(engine, case, recipe):
    request = runner.request_of(engine, case)
    try:
        runner.attempt(request, recipe, runner.expectation(request))
    except lp.CheckError as error:
        return error.hazards
    return []


def is_reported(engine, run, place):
    """Return whether a run that is sound with a barrier is reported without it."""
    case, recipe, dispatch = run
    variant = dispatch.variant
    if not glslang.can_compile(variant):
        return False
    edited = variant._replace(kernel=without_barrier(variant.kernel, place))
    if glslang.compiler().spirv(edited) == glslang.compiler().spirv(variant):
        return False  # this variant does not use that line
    dispatches = [replace(d, variant=edited) if d is dispatch else d for d in recipe.dispatches]
    hazards = hazards_of(engine, case, replace(recipe, dispatches=tuple(dispatches)))
    if not hazards:
        return False
    assert {hazard.kernel for hazard in hazards} == {variant.kernel.name}
    assert all(hazard.lines for hazard in hazards)
    assert not hazards_of(engine, case, recipe)
    return True


def any_is_reported(emulated, files, places):
    """Try the runs of these shader files until one is reported without one of these barriers."""
    buildable = [file for file in files if glslang.can_compile(Variant(KERNELS[file]))]
    glslang.skip_if_any([] if buildable else files)
    return any(
        is_reported(emulated(card), run, place)
        for card in CARDS
        for file in buildable
        for run in runs_on(card).get(file, [])
        for place in places
        if place in barriers_of(KERNELS[file])
    )


@pytest.mark.parametrize("file", KERNELS)
def test_a_kernel_that_lacks_a_barrier_is_reported(emulated, file):
    assert any_is_reported(emulated, [file], barriers_of(KERNELS[file]))


@pytest.mark.thorough
@pytest.mark.parametrize("place", PLACES)
def test_each_barrier_is_missed_when_it_is_deleted(emulated, place):
    files = [file for file, kernel in KERNELS.items() if place in barriers_of(kernel)]
    assert any_is_reported(emulated, files, [place])


def test_the_kernels_that_are_left_out_compile_to_no_barrier():
    def has_barrier(variant):
        return OP_CONTROL_BARRIER in memoryview(glslang.compiler().spirv(variant)).cast("I")

    files = {*WITHOUT_BARRIERS, "sort/blocks.comp"}  # the last shows that one would be seen
    built = [variant for variant in variants.built_in_variants() if variant.kernel.file in files]
    assert {variant.kernel.file for variant in built} == files
    assert {variant.kernel.file for variant in built if has_barrier(variant)} == {
        "sort/blocks.comp"
    }
