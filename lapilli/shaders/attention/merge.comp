// Joins the results that runs of keys gave. partial is [rows, splits, width], and stats has each
// run's highest score and weight. An invocation computes one quad of a row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, width, splits, partial_offset, stats_offset, y_offset;
} push;

#include "include/elements.glsl"
#include "attention/weights.glsl"
INPUT(0, partial)
INPUT(1, stats)
OUTPUT(2, y)

void main() {
    if (INVOCATION >= push.quads) return;
    uint across = ceil_div(push.width, 4u), row = INVOCATION / across;
    uint d = (INVOCATION - row * across) * 4u, n = push.width - d;
    float top = LOWEST, weight = 0.0;
    vec4 sums = vec4(0);
    for (uint run = row * push.splits; run < (row + 1u) * push.splits; run++) {
        float old = top, its_top = stats_load(2u * run);
        top = max(top, its_top);
        float rescale = weight_of(old, top), its_weight = stats_load(2u * run + 1u) * weight_of(its_top, top);
        sums = sums * rescale + its_weight * partial_load4(run * push.width + d, 1u, n);
        weight = weight * rescale + its_weight;
    }
    y_store4(row * push.width + d, 1u, n, averaged(sums, weight));
}
