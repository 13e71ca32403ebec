// The softmax in a software driver's backward pass of attention, between the products of a block of queries.
//
// `scores` has Q K^T and `dscores` has dO V^T, as [batch, heads, rows, pitch], for the queries from
// first_query on and the keys from first_key on. An invocation takes a segment of a row, so that its loops
// stay short. The first dispatch masks the scores, and finds each segment's maximum and sum. The second
// joins those, and overwrites the operands with P and with scale * dS. `dmask` gets dS itself.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, count, heads, rows, pitch, segments, queries, first_query, first_key;
    float scale;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step;
    uint statistics_offset, statistics_batch;
    uint scores_offset, dscores_offset, dmask_offset, partial_offset;
} push;
layout(constant_id = 11) const bool MEASURING = false;
layout(constant_id = 12) const uint SEGMENT = 4096;

#include "include/elements.glsl"
INPUT(0, mask)
INOUT(1, statistics)
INOUT(2, scores)
INOUT(3, dscores)
INOUT(4, partial)
OUTPUT(5, dmask)
#include "attention/backward.glsl"

void main() {
    if (INVOCATION >= push.count) return;
    uint segment = INVOCATION % push.segments, flat_row = INVOCATION / push.segments;
    uint row = flat_row % push.rows, head = flat_row / push.rows % push.heads, batch = flat_row / push.rows / push.heads;
    uint begin = segment * SEGMENT, end = min(begin + SEGMENT, push.pitch), start = flat_row * push.pitch;
    uint statistics_start = batch * push.statistics_batch + head * PLANES * push.queries + row;
    float maximum = LEAST_SCORE, sum = 0.0;

    if (MEASURING) {
        row_count = push.queries;
        column_count = statistics_bits(statistics_start + KEY_COUNT * push.queries);
        uint mask_start = batch * push.mask_batch + head * push.mask_head + row * push.mask_row;
        for (uint j = begin; j < end; j += 4u) {
            vec4 products = scores_load4(start + j, 1u, 4u);
            vec4 s = masked_scores(products, push.first_query + row, push.first_key + j, mask_start + j * push.mask_step, sum);
            scores_store4(start + j, 1u, 4u, s);
            float new_maximum = max(maximum, max_of(s));
            sum = sum * fast_exp_below(maximum, new_maximum) + total(fast_exp_below(s, new_maximum, 0.0));
            maximum = new_maximum;
        }
        partial_store4(4u * INVOCATION, 1u, 4u, vec4(maximum, sum, 0, 0));
        return;
    }

    for (uint i = 0; i < push.segments; i++) {
        vec4 part = partial_load4(4u * (flat_row * push.segments + i), 1u, 4u);
        float new_maximum = max(maximum, part.x);
        sum = sum * fast_exp_below(maximum, new_maximum) + part.y * fast_exp_below(part.x, new_maximum);
        maximum = new_maximum;
    }
    float delta = statistics_load(statistics_start + DELTA * push.queries);
    vec2 normalizer = normalizers(maximum, sum, statistics_load(statistics_start + SINK * push.queries));
    if (segment == 0u) statistics_store(statistics_start + SINK_GRADIENT * push.queries, -normalizer.y * delta);
    for (uint j = begin; j < end; j += 4u) {
        vec4 p = probabilities(scores_load4(start + j, 1u, 4u), vec4(maximum), vec4(normalizer.x));
        scores_store4(start + j, 1u, 4u, p);
        if (!dscores_present) continue;
        vec4 ds = p * (dscores_load4(start + j, 1u, 4u) - delta);
        dscores_store4(start + j, 1u, 4u, ds * push.scale);
        if (dmask_present) dmask_store4(start + j, 1u, 4u, ds);
    }
}
