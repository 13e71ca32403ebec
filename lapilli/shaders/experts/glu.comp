// expert_glu for a few tokens, in one dispatch. A workgroup takes one pair of a token and an expert,
// and each of its teams four rows of that expert's gate and up weights. It reads no other expert.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, n, k, top_k, num_experts, x_offset, x_row, x_slot;
    uint weight_offset, weight_expert, weight_row, up_offset, up_expert, up_row;
    uint indices_offset, indices_row, indices_step, bias_offset, up_bias_offset;
    uint y_offset, fault_offset, fault_code;
    float limit, alpha;
} push;
layout(constant_id = 14) const uint FORMAT1 = 0;  // of up; FORMAT is the gate's

#include "include/elements.glsl"
#include "include/vec8.glsl"
INPUT(0, x)
INPUT(1, weight)
INPUT(2, up)
INPUT(3, indices)
INPUT(4, bias)
INPUT(5, up_bias)
OUTPUT(6, y)
INOUT(7, fault)
#include "experts/epilogue.glsl"
#define USES(code) (FORMAT == code || FORMAT1 == code)
#include "quantized/dots.glsl"

uint weight_word(uint which, uint i) { return which == 0u ? READ_WORD(1, weight, i) : READ_WORD(2, up, i); }

uvec4 weight_run(uint which, uint i, uint word) {
    return which == 0u ? READ_RUN(1, weight, i, word) : READ_RUN(2, up, i, word);
}

mat2x4 load_dense8(Row row, uint i, uint within) {
    return row.weight == 0u ? READ_VEC8(1, weight, row, i, within) : READ_VEC8(2, up, row, i, within);
}

uint x_start;
vec4 load_x4(Row row, uint i, uint k, uint within) { return READ_VEC4(0, x, row, x_start + k, within); }
uvec4 load_prerounded(uint i, uint index) { return uvec4(0); }  // x never is

void main() {
    load_code_books();
    const uint TILE_N = 4u * GROUP_SIZE / TEAM;
    uint across = ceil_div(push.n, TILE_N), pair = GROUP / across, column = GROUP % across * TILE_N + 4u * TEAM_INDEX;
    uint expert = checked_expert_of(pair), groups = push.k / 32u;
    x_start = pair / push.top_k * push.x_row + pair % push.top_k * push.x_slot;
#ifdef INTEGER_DOTS
    round_x(push.k);
#endif

    vec4 gates[SUMS], ups[SUMS];
    dot_products(gates, Row(0u, FORMAT, 0u, groups), WeightRows(expert * push.weight_expert, push.weight_row, column, push.n), 0u, groups);
    dot_products(ups, Row(1u, FORMAT1, 0u, groups), WeightRows(expert * push.up_expert, push.up_row, column, push.n), 0u, groups);
    uint s;
    vec4 gate = reduce_for_store(gates, 0u, s), up = reduce_for_store(ups, 0u, s);
    if (s == 0u && column < push.n) {
        uint feature = expert * push.n + column, count = push.n - column;
        if (bias_present) gate += bias_load4(feature, 1u, count);
        if (up_bias_present) up += up_bias_load4(feature, 1u, count);
        y_store4(pair * push.n + column, 1u, count, glu(gate, up, push.limit, push.alpha));
    }
}
