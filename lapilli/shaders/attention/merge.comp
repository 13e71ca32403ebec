// Joins the results that runs of keys gave. partial is [rows, splits, partial_length].
// An invocation computes one quad of a row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, width, splits, partial_offset, y_offset;
    uint sinks_offset, sinks_count, sinks_rows;  // so many rows in turn share each sink
} push;

#include "include/elements.glsl"
#include "attention/weights.glsl"
INPUT(0, partial)
INPUT(1, sinks)
OUTPUT(2, y)

void main() {
    if (INVOCATION >= push.quads) return;
    uint across = ceil_div(push.width, 4u), row = INVOCATION / across;
    uint d = (INVOCATION - row * across) * 4u, n = push.width - d;
    float top = LOWEST, weight = 0.0;
    vec4 sums = vec4(0);
    for (uint run = row * push.splits; run < (row + 1u) * push.splits; run++) {
        uint start = run * partial_length(push.width);
        vec4 statistics = partial_load4(start + statistics_start(push.width), 1u, 4u);
        float old = top, its_top = statistics.x;
        top = max(top, its_top);
        float rescale = weight_of(old, top), its_weight = statistics.y * weight_of(its_top, top);
        sums = sums * rescale + its_weight * partial_load4(start + d, 1u, 4u);
        weight = weight * rescale + its_weight;
    }
    if (sinks_present) add_sink(sums, top, weight, sinks_load(row / push.sinks_rows % push.sinks_count));
    y_store4(row * push.width + d, 1u, n, averaged(sums, weight));
}
