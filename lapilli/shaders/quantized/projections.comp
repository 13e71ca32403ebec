// Up to three matrix-vector products of the same x in one dispatch: a decoder's q, k and v, or its gate
// and up. Each weight is in its own block format, or is not quantised. dots.glsl says how invocations
// share a product, and projections.glsl has the body, which a software driver's kernel reuses.
#version 450
#include "include/common.glsl"
#include "quantized/projection_operands.glsl"
#include "quantized/dots.glsl"
#include "quantized/projections.glsl"
