// Up to three products of the same few rows, each with a weight in its own format.
#version 450
#include "include/common.glsl"
#include "quantized/projection_operands.glsl"
#include "quantized/dots.glsl"
#include "quantized/projections.glsl"
