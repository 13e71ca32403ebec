// quantized/matvec.comp, through addresses.
#version 450
#define SUBGROUP_SHUFFLE
#define ADDRESSES
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "software/dots.glsl"
#include "quantized/matvec.glsl"
