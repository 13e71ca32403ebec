// Rounds each group of 32 elements of x to 8 bits, for integer_dots.comp. A group of y is 12 words:
// the bytes, then as floats the scale, the sum of the rounded elements, and that of each half.
// This is the job of ggml's Q8_1. An invocation takes one group. With NORMED, a workgroup takes a
// row instead, and rounds its RMS norm.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, count, groups, x_offset, x_row, x_step, y_offset, weight_offset; float eps; } push;
layout(constant_id = 9) const bool NORMED = false;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)
INPUT(2, weight)

shared float squares[GROUP_SIZE];

// Returns the reciprocal of a row's root mean square. The whole workgroup must call this.
float inverse_rms(uint row) {
    vec4 sums = vec4(0);
    for (uint i = LANE; i < 8u * push.groups; i += GROUP_SIZE) {
        vec4 v = x_load4(row * push.x_row + 4u * i * push.x_step, push.x_step, 4u);
        sums = fma(v, v, sums);
    }
    squares[LANE] = total(sums);
    barrier();
    float sum = 0.0;
    for (uint lane = 0; lane < GROUP_SIZE; lane++) sum += squares[lane];
    return inversesqrt(sum / float(32u * push.groups) + push.eps);
}

void round_group(uint row, uint group, float factor) {
    uint start = row * push.x_row + group * 32u * push.x_step, place = 12u * (row * push.groups + group);
    vec4 values[8];
    uvec4 largest4 = uvec4(0);
    UNROLL for (uint i = 0; i < 8u; i++) {
        values[i] = x_load4(start + 4u * i * push.x_step, push.x_step, 4u);
        if (NORMED) values[i] *= factor;
        if (weight_present) values[i] *= weight_load4(32u * group + 4u * i, 1u, 4u);
        largest4 = max(largest4, magnitude_bits(values[i]));
    }
    // A NaN or an infinity makes the scale one too, and so spoils the row's results as it should.
    uint largest = max(max(largest4.x, largest4.y), max(largest4.z, largest4.w));
    float scale = uintBitsToFloat(largest) * (1.0 / 127.0), inverse = largest < 0x08000000u || largest >= 0x7F800000u ? 0.0 : 1.0 / scale;
    uvec4 words[2];
    vec2 sums = vec2(0);
    UNROLL for (uint i = 0; i < 8u; i++) {
        vec4 quants = floor(values[i] * inverse + 0.5);
        uvec4 bytes = (uvec4(ivec4(quants)) & 0xFFu) << uvec4(0, 8, 16, 24);
        words[i / 4u][i % 4u] = bytes.x | bytes.y | bytes.z | bytes.w;
        sums[i / 4u] += total(quants);
    }
    y_put4(place, 1u, 4u, words[0]);
    y_put4(place + 4u, 1u, 4u, words[1]);
    y_put4(place + 8u, 1u, 4u, floatBitsToUint(vec4(1, sums.x + sums.y, sums) * scale));
}

void main() {
    if (NORMED) {
        float factor = inverse_rms(GROUP);
        for (uint group = LANE; group < push.groups; group += GROUP_SIZE) round_group(GROUP, group, factor);
    } else if (INVOCATION < push.count) {
        round_group(INVOCATION / push.groups, INVOCATION % push.groups, 1.0);
    }
}
