"""Every case, lowered for cards that we do not have. Nothing here runs on the device."""

import functools
import shutil
import subprocess
from dataclasses import replace

import pytest

from lapilli.conformance import runner, variants
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.conformance.table import all_cases
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime.compiler import Compiler
from lapilli.ops.case import Case, Input
from tests.engine.profiles import CARD, PROFILES, Module
from tests.glslang import can_compile, compiler, skip_if_any
from tests.ops.lowerings import MAIN_CARDS
from tests.turns import in_turn


@functools.cache
def requests():
    return {case: runner.request_of(None, case) for case in all_cases() + MODEL_CALLS}


@functools.cache
def lowerings(target):
    """Each case with its recipes, the default first."""
    return {case: list(runner.recipes(r, target, case.choices)) for case, r in requests().items()}


@functools.cache
def module_of(variant):
    return Module(compiler().spirv(variant))


def test_shared_memory_is_read_from_a_module_under_its_constants():
    source = """#version 450
        #extension GL_KHR_shader_subgroup_arithmetic : require
        layout(constant_id = 1) const uint N = 1;
        shared vec4 a[N > 4u ? N * 2u + 1u : 1u][3];
        shared float b;
        void main() { a[0][0] = vec4(subgroupAdd(b)); }"""
    module = module_of(Variant(Kernel("sized", source=source)))
    assert (module.shared_bytes([0, 8]), module.shared_bytes([0, 2])) == (17 * 48 + 4, 52)
    assert module.features == {"subgroup_arithmetic"}


@pytest.mark.parametrize(
    "card",
    [
        name if name == MAIN_CARDS[0] else pytest.param(name, marks=pytest.mark.thorough)
        for name in PROFILES
    ],
)
def test_every_lowering_keeps_to_the_devices_limits_and_features(card):
    limits, target, not_compiled = PROFILES[card].limits, Target.of(PROFILES[card]), set()
    for case, recipes in lowerings(target).items():
        for lowering, dispatch in (
            (r.lowering, dispatch) for r in recipes for dispatch in r.dispatches
        ):
            where = f"{case} [{lowering}] in {dispatch.variant.kernel.name}"
            assert dispatch.constants[8] <= limits.invocations, where
            assert len(dispatch.push) <= limits.push_bytes, where
            assert len(dispatch.slots) <= limits.storage_buffers, where
            assert max(dispatch.workgroups) <= min(limits.workgroups), where
            assert dispatch.subgroup_size in (0, *target.full_subgroups), where
            assert dispatch.constants[8] % (dispatch.subgroup_size or 1) == 0, where
            assert not dispatch.variant.kernel.file.startswith("software/"), where
            if can_compile(dispatch.variant):
                module = module_of(dispatch.variant)
                assert module.features <= target.features, where
                assert module.shared_bytes(dispatch.constants) <= limits.shared_bytes, where
            else:
                not_compiled.add(dispatch.variant.kernel.name)
    skip_if_any(not_compiled)


def test_with_no_compiler_every_lowering_is_among_a_wheels_modules(engines, monkeypatch, tmp_path):
    host = engines("direct").device
    monkeypatch.setenv("LAPILLI_GLSLANG", str(tmp_path / "absent"))
    monkeypatch.setattr(engines("direct")._runtime.compiler, "path", None)
    carried = {(variant.kernel.file, variant.defines) for variant in variants.common_variants()}
    needed = {
        (dispatch.variant.kernel.file, dispatch.variant.defines)
        for device in (host, CARD["nvidia-ampere"], CARD["apple"])
        for target in [engines("direct")._runtime.target_for(device.without(Compiler().lacking()))]
        for recipes in lowerings(target).values()
        for recipe in recipes
        if not recipe.op.contract.name.startswith("fused")  # capture then leaves these unfused
        for dispatch in recipe.dispatches
    }
    assert len(needed) > 50
    assert sorted(needed - carried) == []


def variants_by_kernel():
    found = {}
    for variant in variants.built_in_variants():
        listed = found.setdefault(variant.kernel.name, [])
        # Loads and stores are the same in every expression, so one of those takes the features.
        expression = "EXPRESSION" in dict(variant.defines)
        plain = (expression and listed) or variant.kernel.name == "transfer"
        listed += variants.switched(variant, () if plain else variants.FEATURE_DEFINES)
    return found


@pytest.mark.parametrize("listed", [pytest.param(v, id=k) for k, v in variants_by_kernel().items()])
def test_spirv_val_accepts_every_variant(listed):
    beside = shutil.which("spirv-val", path=compiler().path.rpartition("/")[0])
    listed = in_turn(listed, 4)
    for variant in filter(can_compile, listed):
        target = "vulkan1.2" if variants.is_cooperative(variant) else "vulkan1.1"
        command = [beside or "spirv-val", "--target-env", target, "-"]
        verdict = subprocess.run(command, input=compiler().spirv(variant), capture_output=True)
        assert (verdict.returncode, verdict.stderr) == (0, b""), variant
    skip_if_any({variant.kernel.name for variant in listed if not can_compile(variant)})


@pytest.mark.parametrize(
    ("driver", "few_registers", "default"),
    [
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", True, "panel"),
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", False, "register-64x4"),
        ("llvmpipe Mesa 22.3.6 (LLVM 15.0.6)", True, "register-16x4"),
    ],
)
def test_the_panel_gemm_is_the_default_only_where_it_is_faster(driver, few_registers, default):
    card = CARD["nvidia-ampere"]
    limits = replace(card.limits, subgroup_size=8, subgroup_sizes=(8, 8))
    device = replace(card, type="cpu", driver=driver, limits=limits).without(["buffer_addresses"])
    target = Target.of(device)
    target = replace(target, processor=replace(target.processor, few_registers=few_registers))
    request = runner.request_of(None, Case("linear", Input((512, 768)), Input((768, 768))))
    assert next(runner.recipes(request, target)).choices["gemm"] == default
