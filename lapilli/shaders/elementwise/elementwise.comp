// y = EXPRESSION of up to four operands that broadcast to y's shape: every elementwise op, copy,
// cast and fill, and the chains that capture fuses.
// An invocation computes ITERATIONS quads along the last of four axes.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, size1, size2, size3;
    uint a_offset, a_step0, a_step1, a_step2, a_step3;
    uint b_offset, b_step0, b_step1, b_step2, b_step3;
    uint c_offset, c_step0, c_step1, c_step2, c_step3;
    uint d_offset, d_step0, d_step1, d_step2, d_step3;
    uint y_offset, y_step0, y_step1, y_step2, y_step3;
    uint scalar0, scalar1;  // the bits of operands that are Python numbers
} push;
layout(constant_id = 9) const uint RANK = 1;  // how many of the last axes are in use
layout(constant_id = 10) const uint ITERATIONS = 1;
layout(constant_id = 11) const bool MASKED = false;  // y is written only where b is true

#include "include/elements.glsl"
#include "include/functions.glsl"
#include "include/mathematics.glsl"
INPUT(0, a)
INPUT(1, b)
INPUT(2, c)
INPUT(3, d)
OUTPUT(4, y)

#define PLACE(NAME) (at.x * push.NAME##_step0 + at.y * push.NAME##_step1 + at.z * push.NAME##_step2 + at.w * push.NAME##_step3)
// What EXPRESSION is written in. Its value is the result's bits.
#define BITS(NAME) NAME##_bits4(PLACE(NAME), push.NAME##_step3, n)
#define FLOATS(NAME) NAME##_load4(PLACE(NAME), push.NAME##_step3, n)
#define INTS(NAME) NAME##_int4(PLACE(NAME), push.NAME##_step3, n)
#define FLOAT_OF(bits) vec4(uintBitsToFloat(bits))
#define INT_OF(bits) ivec4(bits)
#define RESULT(value) as_bits(value, y_type)

void compute(uint index) {
    uvec4 at = uvec4(0, 0, 0, index);
    if (RANK > 1u) {
        uint across = ceil_div(push.size3, 4u);
        at.z = index / across;
        at.w -= at.z * across;
    }
    if (RANK > 2u) {
        at.y = at.z / push.size2;
        at.z -= at.y * push.size2;
    }
    if (RANK > 3u) {
        at.x = at.y / push.size1;
        at.y -= at.x * push.size1;
    }
    at.w *= 4u;
    uint n = push.size3 - at.w;
    bvec4 wanted = MASKED ? bvec4(BITS(b)) : bvec4(true);
    if (!any(wanted)) return;
    uvec4 bits = EXPRESSION;
    if (all(wanted)) y_put4(PLACE(y), push.y_step3, n, bits);
    else UNROLL for (uint j = 0; j < 4u; j++) if (wanted[j]) y_put(PLACE(y) + j * push.y_step3, bits[j]);
}

void main() {
    uint index = GROUP * GROUP_SIZE * ITERATIONS + LANE;
    if (index >= push.quads) return;
    uint end = min(push.quads, index + GROUP_SIZE * ITERATIONS);
    [[dont_unroll]] do {
        compute(index);
        index += GROUP_SIZE;
    } while (ITERATIONS > 1u && index < end);
}
