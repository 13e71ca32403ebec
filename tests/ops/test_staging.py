"""How the cards' GEMMs use shared memory and size their tiles, counted on emulated cards."""

import pytest

from lapilli.conformance import runner
from lapilli.conformance.model_calls import expert_calls, quantized, quantized_backward
from lapilli.engine.bindings.emulated.binding import emulator_of
from lapilli.ops.case import Case, Input
from tests import glslang
from tests.ops.lowerings import named_constants, recipes_for

KEYS = ("gemm", "quantized", "transposed")  # of the choices of a tile
AS_STORED = Case("linear", Input((128, 64), "float16"), Input((128, 64), "float16"))
TRANSPOSED = Case("matmul", Input((128, 64), "float16", "transposed"), Input((64, 128), "float16"))
Q4_0 = quantized("q4_0", 128, 64, 128)
BACKWARD = quantized_backward("q4_0", 128, 64, 128)
STAGED = [
    *(
        ("nvidia-ampere", case, f"cooperative-{tile}")
        for case in (AS_STORED, TRANSPOSED, Q4_0, BACKWARD)
        for tile in ("128x64", "32x32")
    ),
    ("nvidia-ampere", Q4_0, "cooperative-128x128-wide"),
    ("nvidia-ampere", BACKWARD, "cooperative-128x128"),
    ("intel-arc-b", Q4_0, "cooperative-128x128"),
    *(("amd-rdna2", Q4_0, f"integer-{tile}") for tile in ("128x64", "64x64", "32x64", "16x64")),
    ("intel-arc-a", Q4_0, "integer-16x32"),
]


@pytest.mark.parametrize(("card", "case", "tile"), STAGED, ids=str)
def test_a_product_has_no_bank_conflicts(emulated, card, case, tile):
    if {"cooperative_matrix", "integer_dot"} & glslang.missing_features().keys():
        glslang.skip_if_any([tile])
    engine = emulated(card)
    runtime, request = engine.core.runtime, runner.request_of(engine, case)
    recipe = next(runner.recipes(request, runtime.target, dict.fromkeys(KEYS, tile)))
    assert tile in recipe.choices.values()
    with emulator_of(runtime.binding).sampling_traffic() as samples:
        runner.attempt(request, recipe, runner.expectation(request))  # of two workgroups only
    costs = [cost for sample in samples for cost in sample.traffic.shared.values()]
    assert len(costs) >= 2
    assert [cost.passes for cost in costs] == [cost.phases for cost in costs]


@pytest.mark.parametrize(
    ("card", "tokens_each"),
    [*(("amd-rdna2", n) for n in (16, 32, 64, 128)), ("intel-arc-a", 16), ("intel-arc-a", 64)],
)
def test_an_integer_tile_is_as_tall_as_an_experts_tokens(card, tokens_each):
    for case in expert_calls("q4_k", 16 * tokens_each, 128, 2048, 768):
        products = [d for d in next(recipes_for(card, case)).dispatches if d.flops]
        assert {named_constants(d)["TILE_M"] for d in products} == {tokens_each}
