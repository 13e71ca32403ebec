// The reduction of a split-K GEMM: it adds up the splits in a fixed order, and applies the epilogue.
// `partial` is [splits, batch, m, n]. An invocation computes four columns of one row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, vec4s, m, n, splits, split_size, inner_batches;
    uint y_offset, y_outer, y_inner, y_row, y_step;
    uint partial_offset, bias_offset, scale_offset, residual_offset;
} push;
layout(constant_id = 11) const bool BY_GROUP = false;  // as in operands.glsl

#include "include/elements.glsl"
INPUT(0, partial)
INPUT(1, bias)
INPUT(2, scale)
INPUT(3, residual)
OUTPUT(4, y)
#include "linear/epilogue.glsl"

void main() {
    if (INVOCATION >= push.vec4s) return;
    uint vec4s_per_row = ceil_div(push.n, 4u), flat_row = INVOCATION / vec4s_per_row;
    uint column = (INVOCATION - flat_row * vec4s_per_row) * 4u, n = push.n - column;
    vec4 sums = vec4(0);
    for (uint split = 0; split < push.splits; split++) {
        sums += partial_load4(split * push.split_size + flat_row * push.n + column, 1u, n);
    }
    uint row = flat_row % push.m, batch = flat_row / push.m, inner = batch % push.inner_batches;
    uint offset = batch / push.inner_batches * push.y_outer + inner * push.y_inner
               + row * push.y_row + column * push.y_step;
    store_with_epilogue(sums, offset, push.y_step, n, inner * push.m + row, BY_GROUP ? inner * push.n + column : column);
}
