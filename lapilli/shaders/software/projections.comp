// quantized/projections.comp, through addresses.
#version 450
#define SUBGROUP_SHUFFLE
#define ADDRESSES
#include "include/common.glsl"
#include "quantized/projection_operands.glsl"
#define NEIGHBOURS(row) (row.format != DENSE ? 4u : (row.weight == 0u ? w0_narrow : row.weight == 1u ? w1_narrow : w2_narrow) ? 2u : 1u)
#include "software/dots.glsl"
#include "quantized/projections.glsl"
