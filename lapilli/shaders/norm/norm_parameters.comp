// Partial sums of a row norm's parameter gradients: grad * (x - mean) * rstd for the weight, and
// grad for the bias. A line of the grid (teams.glsl) is a partition of push.depth samples.
// A column is a channel, and a team sums a segment of its elements over the partition.
// With ALONG each element is a channel, and an invocation sums one quad over the partition.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column, depth, channels;
    uint x_offset, x_step0, x_step1, x_step2, x_step;
    uint grad_offset, grad_step0, grad_step1, grad_step2, grad_step;
    uint mean_offset, rstd_offset, rstd_step0, rstd_step2;
    uint dweight_offset, dbias_offset, sums_step0, sums_step1, sums_step;
    ADDRESS_FIELDS
} push;
layout(constant_id = 13) const bool ALONG = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, grad)
INPUT(1, x)
INPUT(2, mean)
INPUT(3, rstd)
OUTPUT(4, dweight)
OUTPUT(5, dbias)
#ifdef ADDRESSES
#include "software/addresses.glsl"
#endif

#define OF_SAMPLE(SLOT, NAME) TERMS(SLOT, NAME, min(i, push.depth - 1u) * push.NAME##_step2, at, end - at)

void main() {
    take(TEAM_INDEX);
    uint group = ALONG ? 0u : (push.first_column + cell.y) / push.channels;
    vec4 for_weight = vec4(0), for_bias = vec4(0);
    for (uint i = 0u; i < push.depth; i++) {
        uint row = cell.x * push.rstd_step0 + i * push.rstd_step2 + group;
        float centre = 0.0, scale = 0.0;
        if (mean_present) centre = mean_load(row);
        if (rstd_present) scale = rstd_load(row);
        EACH_TERM(at, begin, end) {
            vec4 g = OF_SAMPLE(0, grad);
            for_bias += g;
            if (dweight_present) {
                PRECISE vec4 centred = pin(OF_SAMPLE(1, x) - centre);
                for_weight += only(end - at, g * (centred * scale));
            }
        }
    }
    if (ALONG) {
        uint at = begin + 4u * MEMBER;
        if (dweight_present) dweight_store4(AT(sums, at), 1u, left(end, at), for_weight);
        if (dbias_present) dbias_store4(AT(sums, at), 1u, left(end, at), for_bias);
        return;
    }
    float weight_sum = dweight_present ? team_sum(total(for_weight)) : 0.0;
    float bias_sum = dbias_present ? team_sum(total(for_bias)) : 0.0;
    if (dweight_present && leader) dweight_store(AT(sums, part), weight_sum);
    if (dbias_present && leader) dbias_store(AT(sums, part), bias_sum);
}
