// Rounds each group of 32 elements of x to 8 bits, for integer_dots.comp. A group of y is 12 words:
// the bytes, then as floats the scale, and the sum of each half's rounded elements.
// This is the job of ggml's Q8_1. An invocation takes one group.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, count, groups, x_offset, x_row, x_step, y_offset; } push;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

void main() {
    if (INVOCATION >= push.count) return;
    uint start = INVOCATION / push.groups * push.x_row + INVOCATION % push.groups * 32u * push.x_step;
    vec4 values[8];
    uvec4 largest4 = uvec4(0);
    UNROLL for (uint i = 0; i < 8u; i++) {
        values[i] = x_load4(start + 4u * i * push.x_step, push.x_step, 4u);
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
    y_put4(12u * INVOCATION, 1u, 4u, words[0]);
    y_put4(12u * INVOCATION + 4u, 1u, 4u, words[1]);
    y_put4(12u * INVOCATION + 8u, 1u, 4u, floatBitsToUint(vec4(1, sums, 0) * scale));
}
