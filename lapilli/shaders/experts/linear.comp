// expert_linear for a few tokens, in one dispatch. A workgroup computes four columns of a row of y,
// and reads only the experts that this row needs. With `scores` those are all of a token's: their
// rows are short, so the invocations share them as if they were one long row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, n, k, top_k, num_experts, x_offset, x_row, x_slot;
    uint weight_offset, weight_expert, weight_row, indices_offset, indices_row, indices_step;
    uint bias_offset, scores_offset, residual_offset, y_offset, fault_offset, fault_code;
} push;

#include "include/elements.glsl"
#include "include/vec8.glsl"
INPUT(0, x)
INPUT(1, weight)
INPUT(2, indices)
INPUT(3, bias)
INPUT(4, scores)
INPUT(5, residual)
OUTPUT(6, y)
INOUT(7, fault)
#include "experts/epilogue.glsl"
#include "quantized/dots.glsl"
WEIGHT_WORDS(weight)
mat2x4 load_dense8(Row row, uint i, uint within) { return READ_VEC8(1, weight, row, i, within); }

uint x_start;
vec4 load_x4(Row row, uint i, uint k, uint within) { return READ_VEC4(0, x, row, x_start + k, within); }

void main() {
    load_code_books();
    uint across = ceil_div(push.n, 4u), y_row = GROUP / across;
    uint column = GROUP % across * 4u, count = push.n - column;
    uint slots = scores_present ? push.top_k : 1u, groups = push.k / 32u;
    uint within = LANE % LANES_PER_GROUP * 4u * RUN_WORDS;
    Row row = Row(0u, FORMAT, 0u, groups);

    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint item = LANE / LANES_PER_GROUP; item < slots * groups; item += TEAM / LANES_PER_GROUP) {
        uint slot = item / groups, group = item - slot * groups, pair = y_row * slots + slot;
        uint expert = checked_expert_of(pair);
        x_start = pair / push.top_k * push.x_row + pair % push.top_k * push.x_slot;
        WeightRows rows = WeightRows(expert * push.weight_expert, push.weight_row, column, push.n);
        vec4 part[SUMS];
        part[0] = vec4(0);
        if (bias_present && group == 0u && within == 0u) part[0] = bias_load4(expert * push.n + column, 1u, count);
        accumulate_run(part, row, rows, group, within);
        accumulate_run(part, row, rows, group, within + 16u);
        sum += scores_present ? as_factor(scores_load(pair)) * part[0] : part[0];
    }
    sum = team_sum(sum);
    if (LANE == 0u) {
        if (residual_present) sum += residual_load4(y_row * push.n + column, 1u, count);
        y_store4(y_row * push.n + column, 1u, count, sum);
    }
}
