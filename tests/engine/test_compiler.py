"""glslang, its cache and the modules that a wheel carries."""

import errno
import os
import shutil
import subprocess
import sys
import warnings

import pytest

import lapilli as lp
from lapilli.conformance import runner, variants
from lapilli.conformance.model_calls import MODEL_CALLS
from lapilli.engine.bindings import verdicts
from lapilli.engine.lowering import kernel
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.target import Target
from lapilli.engine.runtime import compiler
from lapilli.engine.runtime.compiler import Compiler, source_key
from lapilli.engine.runtime.features import usable_part
from lapilli.engine.runtime.hints import keeping_denormals, without_unrolling
from tests.engine.profiles import CARD

SOURCE = "#version 450\nlayout(local_size_x = SIZE) in;\nvoid main() {}\n"
SMALL = Variant(Kernel("small", source=SOURCE), (("SIZE", "1"),))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "PREBUILT", tmp_path / "prebuilt")
    return tmp_path / "cache" / "spirv"


@pytest.fixture
def compiled(monkeypatch):
    """The variants that glslang has been run on."""
    variants, real = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda self, v: variants.append(v) or real(self, v))
    return variants


def fake_glslang(folder, monkeypatch, script):
    path = folder / "glslang"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("LAPILLI_GLSLANG", str(path))


def test_a_module_is_compiled_once_across_engines(cache, compiled):
    assert Compiler().spirv(SMALL) == Compiler().spirv(SMALL)
    assert compiled == [SMALL]


def test_several_modules_are_compiled_at_once_and_a_bad_one_is_left_out(cache, compiled):
    other, bad = (SMALL._replace(defines=(("SIZE", size),)) for size in ("2", "nonsense"))
    expected = {SMALL: Compiler().spirv(SMALL), other: Compiler().compile(other)}
    compiled.clear()
    assert Compiler().several([SMALL, bad, other]) == expected
    assert set(compiled) == {other, bad}


def test_the_key_covers_defines_includes_and_the_compilers_version(cache, compiled, monkeypatch):
    assert source_key(SMALL) != source_key(SMALL._replace(defines=(("SIZE", "2"),)))
    keys = set()
    for text in ("// one", "// two"):
        monkeypatch.setattr(kernel, "_read", lambda file, text=text: text)
        keys.add(source_key(Variant(Kernel("a", source='#version 450\n#include "part.glsl"\n'))))
    assert len(keys) == 2
    newer = Compiler()
    newer.version = "99.0.0"
    Compiler().spirv(SMALL)
    newer.spirv(SMALL)
    assert len(compiled) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-4], lambda b: b[:-1] + b"\xff"])
def test_a_damaged_entry_is_compiled_again_and_mended(cache, compiled, damage):
    module = Compiler().spirv(SMALL)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert Compiler().spirv(SMALL) == Compiler().spirv(SMALL) == module
    assert len(compiled) == 2


def test_an_engine_works_with_no_place_for_a_cache(tmp_path, monkeypatch, binding):
    (tmp_path / "file").touch()  # no folder can be made below a file, even by root
    monkeypatch.setenv("LAPILLI_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with lp.Engine(binding=binding) as engine:
        assert engine.zeros(1).numpy() == 0


def test_a_full_disk_leaves_nothing_in_the_cache(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert Compiler().spirv(SMALL).startswith(b"\x03\x02\x23\x07")
    assert list(cache.iterdir()) == []


def test_processes_share_a_cold_cache(cache):
    script = "import lapilli as lp; print((lp.Engine(binding='direct').zeros(1) + 1).numpy())"
    command = [sys.executable, "-W", "ignore", "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["[1.]\n"] * 3
    assert not list(cache.parent.rglob("*.part"))


def test_an_error_shows_the_shaders_line_after_includes():
    source = '#version 450\n#include "include/common.glsl"\nvoid main() {\n    oops = 1;\n}\n'
    with pytest.raises(lp.CompileError, match=r"broken.comp:4: 'oops' .*\n    oops = 1;"):
        Compiler().compile(Variant(Kernel("broken", source=source)))


def test_without_glslang_only_prebuilt_modules_load(cache, monkeypatch):
    module = Compiler().compile(SMALL)
    monkeypatch.setenv("LAPILLI_GLSLANG", str(cache / "absent"))
    assert not Compiler().can_build(SMALL)
    with pytest.raises(lp.CompileError, match=r"small: .*not found at .*absent.*get glslang with"):
        Compiler().spirv(SMALL)
    compiler.PREBUILT.mkdir()
    (compiler.PREBUILT / f"{source_key(SMALL)}.spv").write_bytes(module)
    assert Compiler().can_build(SMALL)
    assert Compiler().spirv(SMALL) == module


def test_no_glslang_at_all_is_an_error_and_no_crash(cache, layer, binding, monkeypatch):
    monkeypatch.delenv("LAPILLI_GLSLANG", raising=False)
    monkeypatch.setenv("PATH", str(cache))
    monkeypatch.setattr(compiler, "FETCHED", cache)
    with pytest.raises(lp.CompileError, match="get glslang"), lp.Engine(binding=binding) as engine:
        engine.zeros(1)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo hello", "does not answer as glslang does"),
        ("echo Glslang Version: 11:12.0.0", "left no module"),
        ('echo Glslang Version: 11:12.0.0; [ $# = 1 ] || echo no > "$8"', "not SPIR-V"),
        ("echo Glslang Version: 11:12.0.0; [ $# = 1 ] || kill -9 $$", "did not compile"),
    ],
)
@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_a_broken_compiler_is_reported(cache, tmp_path, monkeypatch, script, message):
    fake_glslang(tmp_path, monkeypatch, script)
    with pytest.raises(lp.CompileError, match=message):
        Compiler().spirv(SMALL)
    assert not cache.exists()


@pytest.mark.parametrize(("version", "old"), [("11:12.0.0", True), ("11:16.6.0", False)])
@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_an_old_compiler_rules_out_cooperative_matrices(tmp_path, monkeypatch, version, old):
    fake_glslang(tmp_path, monkeypatch, f"echo Glslang Version: {version}")
    assert list(Compiler().lacking()) == ["cooperative_matrix", "cooperative_bfloat16"] * old


def test_taking_out_the_hint_to_unroll_gives_the_plain_loop(cache):
    def module(hint):
        source = f"""#version 450
        #extension GL_EXT_control_flow_attributes : require
        layout(binding = 0) buffer Sums {{ uint sums[]; }};
        void main() {{ {hint} for (uint i = 0; i < 4; i++) sums[i] += i; }}"""
        return Compiler().spirv(Variant(Kernel("loop", source=source)))

    assert module("[[unroll]]") != module("")
    assert without_unrolling(module("[[unroll]]")) == module("")


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_the_fetched_glslang_comes_after_the_named_one_and_before_the_systems(
    tmp_path, monkeypatch
):
    for folder in ("bin", "system", "named"):
        (tmp_path / folder).mkdir()
        fake_glslang(tmp_path / folder, monkeypatch, "")
    monkeypatch.setattr(compiler, "FETCHED", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    assert Compiler().path == str(tmp_path / "named" / "glslang")
    monkeypatch.delenv("LAPILLI_GLSLANG")
    assert Compiler().path == str(tmp_path / "bin" / "glslang")
    (tmp_path / "bin" / "glslang").unlink()
    assert Compiler().path == str(tmp_path / "system" / "glslang")


@pytest.fixture(params=["no glslang", "glslang 12.0.0 predates"])
def poor_compiler(request, cache, tmp_path, monkeypatch):
    """Leaves no glslang that can build cooperative kernels, and gives the words for that."""
    monkeypatch.setattr(verdicts, "_said", set())
    monkeypatch.setenv("LAPILLI_GLSLANG", str(tmp_path / "absent"))
    if "12.0.0" in request.param:
        fake_glslang(tmp_path, monkeypatch, "echo Glslang Version: 11:12.0.0")
    return request.param


def test_a_wheel_has_every_matrix_kernel_that_its_users_compiler_cannot_build(poor_compiler):
    compiler.PREBUILT.mkdir()
    (compiler.PREBUILT / compiler.BUILT_BY).write_text("16.6.0")
    carried = {(variant.kernel.file, variant.defines) for variant in variants.wheel_variants()}
    with warnings.catch_warnings(action="error"):
        target = Target.of(usable_part(CARD["amd-rdna4"], "direct", Compiler()))
    needed = {
        (dispatch.variant.kernel.file, dispatch.variant.defines)
        for case in MODEL_CALLS
        for recipe in runner.recipes(runner.request_of(None, case), target)
        for dispatch in recipe.dispatches
        if variants.is_cooperative(dispatch.variant)
        or "#define INTEGER_DOTS" in dispatch.variant.text
    }
    files = {"linear/cooperative.comp", "attention/cooperative.comp", "quantized/integer_dots.comp"}
    files |= {"quantized/matvec.comp", "quantized/projections.comp", "quantized/round_rows.comp"}
    files |= {"experts/glu.comp", "experts/linear.comp"}
    assert {file for file, _ in needed} == files
    assert any(("BFLOAT16_OPERANDS", "1") in defines for _, defines in needed)
    assert needed <= carried


def test_a_wheel_from_an_old_glslang_leaves_out_only_what_that_cannot_build():
    carried = variants.wheel_variants(without=["cooperative_bfloat16"])
    assert not any("BFLOAT16_OPERANDS" in dict(variant.defines) for variant in carried)
    assert any(map(variants.is_cooperative, carried))


def test_matrix_hardware_that_stays_off_is_said_once_with_the_remedy(poor_compiler, monkeypatch):
    card = CARD["amd-rdna3"]
    with pytest.warns(
        UserWarning, match=f"without cooperative_matrix.*{poor_compiler}.*scripts/setup"
    ):
        assert "cooperative_matrix" not in usable_part(card, "direct", Compiler()).features
    with warnings.catch_warnings(action="error"):
        usable_part(card, "direct", Compiler())
        usable_part(CARD["amd-gcn"], "direct", Compiler())  # it has no such hardware
        monkeypatch.setenv("LAPILLI_DISABLE", "cooperative_matrix,integer_dot")
        usable_part(CARD["nvidia-ampere"], "direct", Compiler())


def test_a_module_that_keeps_denormals_is_valid_and_says_so():
    module = keeping_denormals(Compiler().spirv(SMALL))
    subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=module, check=True)
    text = subprocess.check_output(["spirv-dis", "--raw-id", "-"], input=module).decode()
    assert "OpExecutionMode %4 DenormPreserve 16" in text


@pytest.mark.parametrize(("card", "keeps"), [("nvidia-ampere", True), ("amd-gcn", False)])
def test_a_driver_is_asked_to_keep_denormals_where_it_can(card, keeps):
    with lp.Engine(f"emulated:{card}") as engine:
        runtime = engine._runtime
        recipe = next(runner.recipes(runner.request_of(None, MODEL_CALLS[0]), runtime.target))
        assert (b"SPV_KHR_float_controls" in runtime.source(recipe.dispatches[0]).spirv) == keeps
        assert (engine.matrix([2.0**-24], lp.float16).astype(lp.float32) * 2).numpy() == 2.0**-23
