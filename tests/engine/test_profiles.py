"""Every case, lowered for cards that we do not have. Nothing here runs on the device."""

import functools
import itertools
import shutil
import subprocess
from dataclasses import replace

import pytest

from lapilli.conformance import runner, variants
from lapilli.conformance.table import all_cases
from lapilli.engine.call import diverted
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.matrix import Matrix
from lapilli.engine.runtime.compiler import Compiler
from lapilli.engine.runtime.memory import Storage
from lapilli.ops.case import Case, Input
from lapilli.ops.linear import tiles
from tests.engine.profiles import CARDS, LEAST, Module, posing

REAL_SIZES = [
    case
    for dtype in ("float32", "float16")
    for new in [lambda *shape, dtype=dtype: Input(shape, dtype)]
    for case in (
        Case("linear", new(1, 4096), new(4096, 4096)),
        Case("linear", new(4, 384), new(1536, 384)),
        Case("linear", new(512, 768), new(768, 768)),
        Case("linear", new(4096, 1024), new(4096, 1024)),
        Case("linear_backward", new(8192, 64), new(64, 64), new(8192, 64)),
        Case("conv2d", new(1, 3, 224, 224), new(64, 3, 7, 7), stride=2, padding=3),
        Case("conv2d", new(8, 64, 56, 56), new(64, 64, 3, 3), padding=1),
        Case("conv2d", new(1, 512, 7, 7), new(512, 512, 3, 3), padding=1),
        Case("conv2d", new(1, 96, 56, 56), new(96, 1, 3, 3), padding=1, groups=96),
        Case("attention", *[new(8, 12, 256, 32)] * 3),
        Case("attention", *[new(1, 16, 2048, 128)] * 3, causal=True),
        Case("attention", new(1, 8, 1, 64), *[new(1, 8, 4096, 64)] * 2),
        Case("layer_norm", new(2048, 768), new(768), new(768)),
        Case("group_norm", new(2, 320, 32, 32), 32),
        Case("softmax", new(8, 50257)),
        Case("sum", new(4096, 4096), axis=0),
    )
]


class _Asked(Exception):  # noqa: N818
    pass


def request_without_values(engine, case):
    def hollow(value):
        if isinstance(value, list):
            return [hollow(item) for item in value]
        return Matrix(engine, Storage(1), value.layout) if isinstance(value, Input) else value

    def stop(request):
        raise _Asked(request)

    with diverted(stop), pytest.raises(_Asked) as asked:
        case.call(*hollow(list(case.arguments)), **{k: hollow(v) for k, v in case.keywords.items()})
    return asked.value.args[0]


@pytest.fixture(scope="module")
def lowerings(engines):
    """Gives each case with its recipes for a device, the default first."""
    engine = engines("direct")
    requests = {case: request_without_values(engine, case) for case in all_cases() + REAL_SIZES}
    return functools.cache(
        lambda device: {case: list(runner.recipes(r, device)) for case, r in requests.items()}
    )


@functools.cache
def compiler():
    return Compiler()


def can_compile(variant):
    return not (variants.is_cooperative(variant) and "cooperative_matrix" in compiler().lacking())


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


@pytest.mark.parametrize("device", [LEAST, *CARDS], ids=lambda device: device.name)
def test_every_lowering_keeps_to_the_devices_limits_and_features(lowerings, device):
    limits = device.limits
    for case, recipes in lowerings(device).items():
        for lowering, step in ((r.lowering, step) for r in recipes for step in r.steps):
            where = f"{case} [{lowering}] in {step.variant.kernel.name}"
            assert step.constants[8] <= limits.invocations, where
            assert len(step.push) <= limits.push_bytes, where
            assert len(step.slots) <= limits.storage_buffers, where
            assert max(step.workgroups) <= min(limits.workgroups), where
            if step.subgroup_size:
                assert limits.subgroup_sizes[0] <= step.subgroup_size <= limits.subgroup_sizes[1]
            if can_compile(step.variant):
                module = module_of(step.variant)
                assert module.features <= device.features, where
                assert module.shared_bytes(step.constants) <= limits.shared_bytes, where


def kernels_of(recipe):
    return {step.variant.kernel.name for step in recipe.steps} - {"elementwise"}


@pytest.mark.parametrize("card", [LEAST, *CARDS], ids=lambda card: card.name)
def test_a_cards_default_lowerings_are_ones_that_the_cases_run(lowerings, engines, card):
    host = engines("direct").device
    if "cooperative_matrix" not in host.features:
        card = card.without(["cooperative_matrix"])
    run = set()
    for device, count in [(host, None), *((posing(host, other), 1) for other in [LEAST, *CARDS])]:
        tabled = (r for case, r in lowerings(device).items() if case not in REAL_SIZES)
        for recipe in (recipe for recipes in tabled for recipe in recipes[:count]):
            run |= set(itertools.product(recipe.choices.values(), kernels_of(recipe)))
    never_run = {
        option: str(case)
        for case, (default, *_) in lowerings(card).items()
        for option in default.choices.values()
        if not option.isdigit()  # a count of splits is only a number
        and not any((option, kernel) in run for kernel in kernels_of(default))
    }
    assert not never_run


def test_with_no_compiler_every_lowering_is_among_a_wheels_modules(
    lowerings, engines, monkeypatch, tmp_path
):
    host = engines("direct").device
    monkeypatch.setenv("LAPILLI_GLSLANG", str(tmp_path / "absent"))
    carried = {(variant.kernel.file, variant.defines) for variant in variants.common_variants()}
    needed = {
        (step.variant.kernel.file, step.variant.defines)
        for device in (host, CARDS[0], CARDS[-1])
        for recipes in lowerings(device.without(Compiler().lacking())).values()
        for recipe in recipes
        if not recipe.op.contract.name.startswith("fused")  # capture then leaves these unfused
        for step in recipe.steps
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
    if not can_compile(listed[0]):
        pytest.skip("this glslang predates cooperative matrices")
    beside = shutil.which("spirv-val", path=compiler().path.rpartition("/")[0])
    for variant in listed:
        target = "vulkan1.2" if variants.is_cooperative(variant) else "vulkan1.1"
        command = [beside or "spirv-val", "--target-env", target, "-"]
        verdict = subprocess.run(command, input=compiler().spirv(variant), capture_output=True)
        assert (verdict.returncode, verdict.stderr) == (0, b""), variant


@pytest.mark.parametrize(
    ("driver", "few_registers", "default"),
    [
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", True, "panel"),
        ("llvmpipe Mesa 26.2.3 (LLVM 23.1.1)", False, "register-64x4"),
        ("llvmpipe Mesa 22.3.6 (LLVM 15.0.6)", True, "register-16x4"),
    ],
)
def test_the_panel_gemm_is_the_default_only_where_it_is_faster(
    monkeypatch, driver, few_registers, default
):
    monkeypatch.setattr(tiles, "few_vector_registers", lambda: few_registers)
    limits = replace(CARDS[0].limits, subgroup_size=8, subgroup_sizes=(8, 8))
    device = replace(CARDS[0], vendor="Mesa", type="cpu", driver=driver, limits=limits)
    problem = tiles.Problem(1, 512, 768, 768, True, True, float16=False, by_row=False)
    assert tiles.tilings(device, problem)[0].name == default
