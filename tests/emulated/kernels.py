"""Small kernels that run on the emulated binding alone, with no engine above it."""

from functools import partial

import numpy as np

from lapilli.engine.bindings.emulated import cards
from lapilli.engine.bindings.emulated.binding import EmulatedBinding
from lapilli.engine.bindings.protocol import BoundDispatch, DispatchOrigin, PipelineSource, Region
from lapilli.engine.lowering.kernel import Kernel, Variant
from tests import glslang

X = np.random.default_rng(0).standard_normal(256).astype("f4")
N = np.arange(256)
BODY_LINE = "test.comp:1"

_OPENING = """#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_clustered : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_shuffle_relative : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_atomic_float : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
"""
_COOPERATIVE = """#extension GL_KHR_cooperative_matrix : require
#define A coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define B coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseB>
#define C coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>
#define ROWS gl_CooperativeMatrixLayoutRowMajor
#define COLUMNS gl_CooperativeMatrixLayoutColumnMajor
"""
_DECLARATIONS = """layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
shared float s[2048];
shared uint cells[64];
shared uint16_t halves[64];
float root(uint n) { for (uint r = 0; ; r++) if (r * r >= n) return float(r); return -1.0; }
void main() { uint i = gl_GlobalInvocationID.x, l = gl_LocalInvocationID.x;
#line 1
"""


def binding_of(card="nvidia-ampere"):
    return EmulatedBinding(cards.named(f"emulated:{card}"))


def launch(body, x=X, *, binding=None, workgroups=4):
    """Run `body` in workgroups of 64, and return the 256 floats of `y`."""
    cooperative = "coopMat" in body
    if cooperative and "cooperative_matrix" in glslang.missing_features():
        glslang.skip_if_any(["cooperative matrices"])
    source = f"{_OPENING}{_COOPERATIVE if cooperative else ''}{_DECLARATIONS}{body}\n}}"
    variant, compiler = Variant(Kernel("test", source=source)), glslang.compiler()
    binding = binding or binding_of()
    regions = []
    for array in (x, np.zeros(256, "f4")):
        regions.append(Region(binding.allocate(array.nbytes), 0, array.nbytes))
        binding.upload(regions[-1].buffer, array.view("u1"))
    origin = DispatchOrigin(
        op="test",
        kernel="test",
        bindings=("x", "y"),
        extents=tuple(region.size for region in regions),
        fills_repack=False,
        files={"test.comp": body},
        debug_module=partial(compiler.with_debug_info, variant),
    )
    pipeline = binding.pipeline(PipelineSource(compiler.spirv(variant), 2, 0, ()))
    grid = (workgroups, 1, 1)
    dispatch = BoundDispatch(pipeline, tuple(regions), (False, True), b"", grid, origin=origin)
    binding.submit([binding.prepare([[dispatch]])])
    return binding.download(regions[1].buffer, 0, 1024).view("f4")
