// expert_linear for a few tokens, in one dispatch. A team computes four columns of a row of y,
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

uint y_row, slots;  // y's row is a sum over so many of the token's experts

uint x_row_start(uint slot) {
    uint pair = y_row * slots + slot;
    return pair / push.top_k * push.x_row + pair % push.top_k * push.x_slot;
}

// A step of the loop takes a group of 32 weights, or with floats a part of one.
#ifdef INTEGER_DOTS
const uint LANES_PER_GROUP = 1;
uvec4 load_prerounded(uint i, uint index) { return uvec4(0); }  // x never is

vec4 load_x4(Row row, uint i, uint k, uint within) {
    return READ_VEC4(0, x, row, x_row_start(k / push.k) + k % push.k, within);
}

void accumulate_step(inout vec4 sums[SUMS], Row row, WeightRows rows, uint slot, uint group) {
    accumulate_pair(sums, row, rows, group, slot * row.groups + group);
}
#else
#define MEMBER LANE
uint x_start;
vec4 load_x4(Row row, uint i, uint k, uint within) { return READ_VEC4(0, x, row, x_start + k, within); }

void accumulate_step(inout vec4 sums[SUMS], Row row, WeightRows rows, uint slot, uint group) {
    uint within = LANE % LANES_PER_GROUP * 4u * RUN_WORDS;
    x_start = x_row_start(slot);
    accumulate_run(sums, row, rows, group, within);
    accumulate_run(sums, row, rows, group, within + 16u);
}
#endif

void main() {
    load_code_books();
    const uint TILE_N = 4u * GROUP_SIZE / TEAM;
    uint across = ceil_div(push.n, TILE_N), groups = push.k / 32u;
    uint column = GROUP % across * TILE_N + 4u * TEAM_INDEX, count = left(push.n, column);
    y_row = GROUP / across;
    slots = scores_present ? push.top_k : 1u;
#ifdef INTEGER_DOTS
    round_x(slots * push.k);
#endif

    vec4 sums[SUMS];
    sums[0] = vec4(0);
    [[dont_unroll]] for (uint item = MEMBER / LANES_PER_GROUP; item < slots * groups; item += TEAM / LANES_PER_GROUP) {
        uint slot = item / groups, group = item - slot * groups, pair = y_row * slots + slot;
        uint expert = checked_expert_of(pair);
        WeightRows rows = WeightRows(expert * push.weight_expert, push.weight_row, column, push.n);
        vec4 part[SUMS];
        part[0] = vec4(0);
        bool adds_bias = bias_present && group == 0u && MEMBER % LANES_PER_GROUP == 0u;
        if (adds_bias) part[0] = bias_load4(expert * push.n + column, 1u, count);
        accumulate_step(part, Row(0u, FORMAT, 0u, groups), rows, slot, group);
        sums[0] += scores_present ? as_factor(scores_load(pair)) * part[0] : part[0];
    }
    uint s;
    vec4 sum = reduce_for_store(sums, 0u, s);
    if (s == 0u) {
        if (residual_present) sum += residual_load4(y_row * push.n + column, 1u, count);
        y_store4(y_row * push.n + column, 1u, count, sum);
    }
}
