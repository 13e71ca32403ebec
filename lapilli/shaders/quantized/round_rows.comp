// Rounds a few rows of x, or their RMS norms, to 8 bits, as round_x.glsl lays them out. It serves products
// whose workgroups would spend more than a dispatch on doing so themselves. An invocation takes one run.
#version 450
#define INTEGER_DOTS
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, k, x_offset, x_row, y_offset, weight_offset; float eps; } push;
layout(constant_id = 9) const bool NORMED = false;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)
INPUT(2, weight)
#include "quantized/round_x.glsl"

shared float squares[SUBGROUPS];
float inverse_rms;

vec4 load_unrounded(uint i, uint k, uint within) {
    vec4 values = x_load4(i * push.x_row + k + within, 1u, 4u);
    if (NORMED) values *= inverse_rms;
    return weight_present ? values * weight_load4(k + within, 1u, 4u) : values;
}

void store_rounded(uint i, uint index, uvec4 words) { y_put4(4u * (i * 3u * PLANE + index), 1u, 4u, words); }

void main() {
    uint runs = push.k / 16u, groups_per_row = ceil_div(runs, GROUP_SIZE), i = GROUP / groups_per_row;
    if (NORMED) {
        vec4 sums = vec4(0);
        for (uint k = 4u * LANE; k < push.k; k += 4u * GROUP_SIZE) {
            vec4 values = x_load4(i * push.x_row + k, 1u, 4u);
            sums = fma(values, values, sums);
        }
        float sum = subgroupAdd(total(sums));
        if (subgroupElect()) squares[gl_SubgroupID] = sum;
        barrier();
        sum = 0.0;
        for (uint s = 0; s < SUBGROUPS; s++) sum += squares[s];
        inverse_rms = inversesqrt(sum / float(push.k) + push.eps);
    }
    round_runs(i, GROUP % groups_per_row * GROUP_SIZE + gl_SubgroupID * LANES, runs);
}
