// Copies x [planes, n, k] to the strips of software/gemm_strips.comp, [planes, strip, padded_k, WIDTH], with zeros
// past both ends. A plane is one of two batch axes and two of a window's taps.
// An invocation moves blocks of 4 x 4, and goes on along the axis on which x's elements lie closest.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, n, k, padded_k, size1, size2, size3;
    uint x_offset, x_step0, x_step1, x_step2, x_step3, x_row, x_step;
    uint y_offset, y_step0, y_step1, y_step2, y_step3, y_strip;
} push;
layout(constant_id = 9) const uint WIDTH = 16;
layout(constant_id = 10) const bool ALONG_K = true;  // x is otherwise bound transposed
layout(constant_id = 11) const uint ACROSS = 1;      // an invocation's blocks along n
layout(constant_id = 12) const uint DOWN = 1;        // and along k

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

#define PLANE(NAME) (at.x * push.NAME##_step0 + at.y * push.NAME##_step1 + at.z * push.NAME##_step2 + at.w * push.NAME##_step3)

void move_block(uint from, uint to, uint j, uint k) {
    uint columns = left(push.n, j), steps = left(push.k, k);
    from += j * push.x_row + k * push.x_step;
    mat4 block;
    UNROLL for (uint i = 0; i < 4u; i++) {
        if (ALONG_K) block[i] = x_load4(from + i * push.x_row, push.x_step, i < columns ? steps : 0u);
        else block[i] = x_load4(from + i * push.x_step, push.x_row, i < steps ? columns : 0u);
    }
    if (ALONG_K) block = transpose(block);
    to += j / WIDTH * push.y_strip + k * WIDTH + j % WIDTH;
    UNROLL for (uint i = 0; i < 4u; i++) y_store4(to + i * WIDTH, 1u, k + i < push.padded_k ? 4u : 0u, block[i]);
}

void main() {
    uint padded_n = ceil_div(push.n, WIDTH) * WIDTH;
    uint across = ceil_div(padded_n, 4u * GROUP_SIZE * ACROSS), down = ceil_div(push.padded_k, 4u * DOWN);
    uint plane = GROUP / across / down, lines = plane / push.size3, batch = lines / push.size2;
    uvec4 at = uvec4(batch / push.size1, batch % push.size1, lines % push.size2, plane % push.size3);
    uint first_j = 4u * (GROUP % across * ACROSS * GROUP_SIZE + LANE), first_k = GROUP / across % down * 4u * DOWN;

    uint iteration = 0;
    [[dont_unroll]] do {
        uint j = first_j + iteration % ACROSS * 4u * GROUP_SIZE, k = first_k + iteration / ACROSS * 4u;
        if (j < padded_n && k < push.padded_k) move_block(PLANE(x), PLANE(y), j, k);
    } while (++iteration < ACROSS * DOWN);
}
