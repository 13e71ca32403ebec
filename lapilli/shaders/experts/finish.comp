// Makes an expert op's result from the raw sums of its grouped GEMMs, [weights, splits, pairs, n].
// With GATED it is each pair's gated linear unit of two weights' products. With `scores` it is the
// weighted sum of each token's pairs, in the order of their slots. An invocation stores four columns.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, rows, pairs, n, splits, top_k, num_experts;
    uint sums_offset, indices_offset, indices_row, indices_step, bias_offset, up_bias_offset;
    uint scores_offset, residual_offset, y_offset, fault_offset, fault_code;
    float limit, alpha;
} push;
layout(constant_id = 12) const bool GATED = false;

#include "include/elements.glsl"
INPUT(0, sums)
INPUT(1, indices)
INPUT(2, bias)
INPUT(3, up_bias)
INPUT(4, scores)
INPUT(5, residual)
OUTPUT(6, y)
INOUT(7, fault)
#include "experts/epilogue.glsl"

// Four columns of a pair's product with the first weight or the second, with the splits of k added up.
vec4 product(uint weight, uint pair, uint column) {
    vec4 sum = vec4(0);
    for (uint split = weight * push.splits; split < (weight + 1u) * push.splits; split++) {
        sum += sums_load4((split * push.pairs + pair) * push.n + column, 1u, push.n - column);
    }
    return sum;
}

void main() {
    uint across = ceil_div(push.n, 4u), row = INVOCATION / across;
    uint column = INVOCATION % across * 4u, count = push.n - column;
    if (row >= push.rows) return;
    uint slots = scores_present ? push.top_k : 1u;
    vec4 result = vec4(0);
    for (uint pair = row * slots; pair < (row + 1u) * slots; pair++) {
        uint feature = checked_expert_of(pair) * push.n + column;
        vec4 value = product(0u, pair, column);
        if (bias_present) value += bias_load4(feature, 1u, count);
        if (GATED) {
            vec4 up = product(1u, pair, column);
            if (up_bias_present) up += up_bias_load4(feature, 1u, count);
            value = glu(value, up, push.limit, push.alpha);
        }
        result += scores_present ? as_factor(scores_load(pair)) * value : value;
    }
    if (residual_present) result += residual_load4(row * push.n + column, 1u, count);
    y_store4(row * push.n + column, 1u, count, result);
}
