"""What is made of each driver's claims, and what a lowering must give a kernel."""

from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.conformance import runner
from lapilli.engine.contract import Contract, Op
from lapilli.engine.dtypes import FLOAT32
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.target import Target, check_supported, withheld
from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.dropout import KERNEL
from tests.engine.profiles import CARD, variant_of

HALF = Input((512, 512), "float16")
WITH_MATRIX_UNITS = {"amd-rdna3", "amd-rdna4", "nvidia-turing", "nvidia-ampere", "intel-arc-b"}
WITH_MATRIX_UNITS |= {"amd-windows", "intel-windows"}


def default(case, device):
    return next(runner.recipes(runner.request_of(None, case), Target.of(device)))


@pytest.mark.parametrize("name", CARD)
def test_float16_products_use_matrix_units_where_those_are_real_and_fast(name):
    (dispatch,) = default(Case("linear", HALF, HALF), CARD[name]).dispatches
    assert (dispatch.variant.kernel.name == "gemm/cooperative") == (name in WITH_MATRIX_UNITS)
    assert bool(dispatch.subgroup_size) == (name in WITH_MATRIX_UNITS)


def test_amds_own_driver_is_not_believed_before_rdna3():
    older = variant_of("amd-rdna2", 1, cooperative_shapes=((16, 16, 16),))
    claiming = replace(older, features=older.features | {"cooperative_matrix"})
    assert "before RDNA 3" in withheld(claiming)["cooperative_matrix"]
    assert "cooperative_matrix" not in Target.of(claiming).features


def offered(case, device, choices=None):
    recipes = runner.recipes(runner.request_of(None, case), Target.of(device), choices)
    return {option for recipe in recipes for option in recipe.choices.values()}


@pytest.mark.parametrize(
    ("name", "driver_id", "on_matrix_units"),
    [("nvidia-turing", 4, False), ("nvidia-turing", 24, True), ("nvidia-ampere", 4, True)],
)
def test_nvidias_own_driver_gets_no_cooperative_attention_on_turing(
    name, driver_id, on_matrix_units
):
    device = replace(CARD[name], hardware=replace(CARD[name].hardware, driver_id=driver_id))
    options = offered(Case("attention", *[Input((12, 512, 64), "float16")] * 3), device)
    assert any(option.startswith("cooperative") for option in options) == on_matrix_units
    assert default(Case("linear", HALF, HALF), device).choices["gemm"].startswith("cooperative")


def test_amds_own_driver_never_gets_the_largest_cooperative_tile():
    large, asked = (
        Case("linear", *[Input((4096, 1024), "float16")] * 2),
        {"gemm": "cooperative-128x128"},
    )
    assert default(large, CARD["amd-rdna3"]).choices["gemm"] == "cooperative-128x128"
    assert default(large, CARD["amd-windows"]).choices["gemm"] == "cooperative-128x64"
    assert "cooperative-128x128" not in offered(large, CARD["amd-windows"], asked)


def test_a_tile_that_is_asked_for_is_offered_to_a_small_product():
    small, card = Case("linear", *[Input((40, 64), "float16")] * 2), CARD["amd-rdna3"]
    assert "cooperative-128x128" not in offered(small, card)
    assert "cooperative-128x128" in offered(small, card, {"gemm": "cooperative-128x128"})


def test_apple_gets_kernels_for_128_registers_and_no_timestamps():
    large = Case("linear", *[Input((4096, 1024))] * 2)
    assert "tiled-128x128" in offered(large, CARD["nvidia-ampere"])
    assert "tiled-128x128" not in offered(large, CARD["apple"])
    assert "timestamps" in CARD["apple"].features - Target.of(CARD["apple"]).features


def test_the_nvidia_cards_have_as_many_compute_units_as_real_ones():
    units = [Target.of(CARD[name]).compute_units for name in ("nvidia-turing", "nvidia-ampere")]
    assert units == [68, 82]


@pytest.mark.parametrize("name", CARD)
def test_a_kernel_counts_on_a_subgroup_only_where_it_requires_full_ones(name):
    request = runner.request_of(None, Case("layer_norm", Input((64, 128))))
    for device in (CARD[name], CARD[name].without(["subgroup_size_control"])):
        recipes = {r.choices["row-team"]: r for r in runner.recipes(request, Target.of(device))}
        assert ("subgroup" in recipes) == ("subgroup_size_control" in device.features)
        for kind, recipe in recipes.items():
            assert bool(recipe.dispatches[0].subgroup_size) == (kind == "subgroup")


def test_lavapipes_cap_on_loops_does_not_bind_a_gpu():
    wide = Case("conv2d", Input((1, 4096, 32, 32)), Input((64, 4096, 3, 3)), padding=1)
    assert default(wide, CARD["amd-rdna2"]).arithmetic == {"winograd": 4}
    assert default(wide, variant_of("amd-rdna2", 13)).arithmetic == {}


def test_moltenvk_is_refused_before_1_3():
    check_supported(CARD["apple"])
    with pytest.raises(
        lp.UnsupportedError, match=r"MoltenVK 1.2.11 .*specialization.*brew upgrade"
    ):
        check_supported(replace(CARD["apple"], driver="MoltenVK 1.2.11"))


@pytest.mark.parametrize(
    ("left_out", "push", "constants", "message"),
    [
        ("scale", {}, {}, "not given the push constant scale"),
        ("x_step", {}, {}, "not given the push constant x_step"),
        ("", {"sise": 1}, {}, "given sise, but does not declare it"),
        ("", {}, {"TILE": 1}, "given TILE, but does not declare it"),
    ],
)
def test_a_dispatch_must_match_its_kernels_source(left_out, push, constants, message):
    names = {"size", "first_quad", "seed_low", "seed_high", "threshold", "x_step", "scale"}

    def lowering(b, x, y):
        b.dispatch(
            KERNEL, 1, {"x": x, "y": y}, dict.fromkeys(names - {left_out}, 1) | push, constants
        )

    op = Op(Contract("faulty", lambda x: x, None), lowering)
    with pytest.raises(lp.CompileError, match=f"dropout is {message}"):
        lower(op, Target.of(CARD["amd-gcn"]), [Layout.dense((4,), FLOAT32)], {})
