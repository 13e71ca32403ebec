// Rounds the rows of a gradient to float16, for cooperative matrices. Each row is first multiplied by
// the power of two that brings its greatest magnitude to between 2^14 and 2^15, so that small gradients
// do not vanish. `scales` gets the factor that undoes this. A workgroup takes one row, and fills it up
// to padded_width with zeros.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, width, padded_width, x_offset, x_row, x_step, y_offset, scales_offset;
} push;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)
OUTPUT(2, scales)

shared uint greatest;  // the bits of a magnitude

vec4 load(uint at) { return x_load4(GROUP * push.x_row + at * push.x_step, push.x_step, left(push.width, at)); }
float with_biased_exponent(uint exponent) { return uintBitsToFloat(exponent << 23); }

void main() {
    if (LANE == 0u) greatest = 0u;
    barrier();
    uvec4 sizes = uvec4(0);
    for (uint at = 4u * LANE; at < push.width; at += 4u * GROUP_SIZE) sizes = max(sizes, magnitude_bits(load(at)));
    atomicMax(greatest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    barrier();
    // The limits keep both factors normal numbers, also for a row of zeros or one that is not finite.
    uint undoing = clamp(greatest >> 23, 15u, 254u) - 14u;
    if (LANE == 0u) scales_store(GROUP, with_biased_exponent(undoing));
    for (uint at = 4u * LANE; at < push.padded_width; at += 4u * GROUP_SIZE) {
        y_store4(GROUP * push.padded_width + at, 1u, 4u, load(at) * with_biased_exponent(254u - undoing));
    }
}
