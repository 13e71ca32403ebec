"""What MoltenVK makes of our modules, by way of SPIRV-Cross."""

import re
import shutil
import subprocess

import pytest

from lapilli.conformance import variants
from lapilli.engine.lowering.kernel import Variant
from lapilli.engine.runtime.compiler import Compiler
from lapilli.ops.custom import shader

pytestmark = pytest.mark.skipif(not shutil.which("spirv-cross"), reason="needs spirv-cross")
DECLARED = re.compile(r"^(?:const |shared )?(?:void|uint|float|[biu]?vec\d) (\w+)", re.MULTILINE)


def metal(variant):
    pinned = variant._replace(defines=(*variant.defines, ("PINNED", "1")))
    command = ["spirv-cross", "--msl", "--msl-version", "20300", "-"]
    done = subprocess.run(command, input=Compiler().spirv(pinned), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b""), variant
    return done.stdout.decode()


def own_names(variant, source):
    """The functions and globals of the GLSL whose names are in the Metal too."""
    declared = set(DECLARED.findall(variant.kernel.text)) - {"main"}
    assert declared or variant.kernel.name == "transfer"
    return sorted(declared & set(re.findall(r"\w+", source)))


def by_kernel():
    found = {}
    for variant in variants.common_variants():
        found.setdefault(variant.kernel.name, []).append(variant)
    return [pytest.param(listed, id=name) for name, listed in found.items()]


@pytest.mark.turns(1)
@pytest.mark.parametrize("listed", by_kernel())
def test_every_shader_translates_with_no_name_of_ours_and_no_unoptimised_call(listed):
    for variant in listed:
        source = metal(variant)
        assert own_names(variant, source) == [], variant
        assert "optnone" not in source, variant


def test_a_custom_ops_names_do_not_reach_metal():
    header = "float decay(float v) { return v * 0.5; }\nfloat saturate(float v) { return -v; }"
    body = "y_store(i, saturate(decay(x_load(i))));"
    variant = Variant(shader.kernel("custom", ["x"], ["y"], {}, [], header, body))
    assert own_names(variant, metal(variant)) == []
