// Joins the partial results of attention over splits of the keys, and adds any sinks.
// `partial` is [rows, splits, partial_length]. An invocation computes four columns of one row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, vec4s, value_dim, splits, partial_offset, y_offset;
    uint sinks_offset, sinks_count, sinks_rows;  // so many neighbouring rows share each sink
} push;

#include "include/elements.glsl"
#include "attention/softmax.glsl"
INPUT(0, partial)
INPUT(1, sinks)
OUTPUT(2, y)

void main() {
    if (INVOCATION >= push.vec4s) return;
    uint row_vec4s = ceil_div(push.value_dim, 4u), row = INVOCATION / row_vec4s;
    uint d = (INVOCATION - row * row_vec4s) * 4u, n = push.value_dim - d;
    float running_max = LOWEST, running_sum = 0.0;
    vec4 accumulator = vec4(0);
    for (uint split = row * push.splits; split < (row + 1u) * push.splits; split++) {
        uint start = split * partial_length(push.value_dim);
        vec4 statistics = partial_load4(start + statistics_start(push.value_dim), 1u, 4u);
        float old_max = running_max, split_max = statistics.x;
        running_max = max(running_max, split_max);
        float rescale = exp_below(old_max, running_max), split_sum = statistics.y * exp_below(split_max, running_max);
        accumulator = accumulator * rescale + split_sum * partial_load4(start + d, 1u, 4u);
        running_sum = running_sum * rescale + split_sum;
    }
    if (sinks_present) add_sink(accumulator, running_max, running_sum, sinks_load(row / push.sinks_rows % push.sinks_count));
    y_store4(row * push.value_dim + d, 1u, n, normalized(accumulator, running_sum));
}
