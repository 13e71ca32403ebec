// The product of a few rows with a quantised weight, as ggml's mul_mat_vec. dots.glsl says how the
// invocations share the work, and matvec.glsl has the body, which a software driver's kernel reuses.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/dots.glsl"
#include "quantized/matvec.glsl"
