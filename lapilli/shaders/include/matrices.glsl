// Declares the cooperative matrices of the device's matrix hardware. It must come before common.glsl.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#ifdef BFLOAT16_OPERANDS
#extension GL_EXT_bfloat16 : require
#define OPERAND bfloat16_t
#else
#define OPERAND float16_t
#endif

layout(constant_id = 25) const uint MATRIX_M = 2;
layout(constant_id = 26) const uint MATRIX_N = 2;
layout(constant_id = 27) const uint MATRIX_K = 16;
layout(constant_id = 30) const uint LANES = 1;  // of a subgroup, which is always full
// With few registers, as on Intel, a kernel loads nothing ahead and leaves its loops over matrices rolled.
layout(constant_id = 34) const bool FEW_REGISTERS = false;

#define MATRIX_A coopmat<OPERAND, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define MATRIX_B coopmat<OPERAND, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define ACCUMULATOR coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
// ANV and NVK split an accumulator that starts as a constant into scalars, and copy those each step.
#define ZERO_ACCUMULATOR coopMatMulAdd(MATRIX_A(0.0), MATRIX_B(0.0), ACCUMULATOR(0.0))
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Packs four floats as float16.
uvec2 halves(vec4 v) { return uvec2(packFloat2x16(f16vec2(v.xy)), packFloat2x16(f16vec2(v.zw))); }

// Vulkan does not say which lane holds which element of a matrix, so results reach the lanes through
// shared memory that only their subgroup uses. This orders its writes and reads.
void subgroup_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}
