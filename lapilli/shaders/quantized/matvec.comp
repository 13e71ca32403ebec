// A GEMM of few rows with a quantised weight.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/dots.glsl"
#include "quantized/matvec.glsl"
