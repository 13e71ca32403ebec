// Running sums along the last axis of x [outer, inner, width], in float32 or in integers.
// An invocation walks one chunk of one row. It starts from `carry`, the sum of the chunks before
// it, and writes each running sum to y, or else only the chunk's own sum to `totals`.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, count, inner, chunks, chunk, width;
    uint x_offset, x_step0, x_step1, x_step2;
    uint y_offset, y_step0, y_step1, y_step2;
    uint carry_offset, totals_offset;  // both are [outer, inner, chunks]
} push;
layout(constant_id = 9) const bool EXCLUSIVE = false;

#include "include/elements.glsl"
INPUT(0, x)
INPUT(1, carry)
OUTPUT(2, y)
OUTPUT(3, totals)

// Sums travel as bits, so that one loop serves both types.
uint plus_x(uint sum, uint at) {
    return x_type == INT32 ? sum + x_bits(at) : floatBitsToUint(uintBitsToFloat(sum) + x_load(at));
}

void main() {
    uint index = INVOCATION;
    if (index >= push.count) return;
    uint column = index % push.inner, rest = index / push.inner;
    uint part = rest % push.chunks, block = rest / push.chunks;
    uint slot = (block * push.inner + column) * push.chunks + part;
    uint from = block * push.x_step0 + column * push.x_step1;
    uint to = block * push.y_step0 + column * push.y_step1;

    uint sum = carry_present ? carry_bits(slot) : 0u;
    uint start = part * push.chunk, end = start + min(push.chunk, push.width - start);
    for (uint i = start; i < end; i++) {
        uint next = plus_x(sum, from + i * push.x_step2);
        uint shown = EXCLUSIVE ? sum : next;
        if (y_present && y_type == INT32) y_put(to + i * push.y_step2, shown);
        else if (y_present) y_store(to + i * push.y_step2, uintBitsToFloat(shown));
        sum = next;
    }
    if (totals_present) totals_put(slot, sum);
}
