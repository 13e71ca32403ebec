// Joins the partial results of attention over splits of the keys, and adds any sinks.
// `partial` is [rows, splits, partial_length]. An invocation computes four columns of one row.
// It reads only the splits that are in use, since the others may never have been written.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, vec4s, value_dim, splits, partial_offset, y_offset;
    uint sinks_offset, sinks_count, sinks_rows;  // so many neighbouring rows share each sink
} push;
layout(constant_id = 9) const uint SPLITS_AT_ONCE = 1;  // whose loads wait for memory together

#include "include/elements.glsl"
#include "attention/softmax.glsl"
INPUT(0, partial)
INPUT(1, sinks)
OUTPUT(2, y)

vec4 statistics_of(uint start) { return partial_load4(start + statistics_start(push.value_dim), 1u, 4u); }

void main() {
    if (INVOCATION >= push.vec4s) return;
    uint row_vec4s = ceil_div(push.value_dim, 4u), row = INVOCATION / row_vec4s;
    uint d = (INVOCATION - row * row_vec4s) * 4u, n = push.value_dim - d;
    uint pitch = partial_length(push.value_dim), row_start = row * push.splits * pitch;
    uint used_splits = min(uint(statistics_of(row_start).z), push.splits);
    float running_max = LOWEST, running_sum = 0.0;
    vec4 accumulator = vec4(0);
    for (uint split = 0; split < used_splits; split += SPLITS_AT_ONCE) {
        vec4 outputs[SPLITS_AT_ONCE];
        vec2 statistics[SPLITS_AT_ONCE];
        float old_max = running_max;
        UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) {
            uint start = row_start + min(split + i, used_splits - 1u) * pitch;
            outputs[i] = partial_load4(start + d, 1u, 4u);
            statistics[i] = statistics_of(start).xy;
        }
        UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) running_max = max(running_max, statistics[i].x);
        float rescale = exp_below(old_max, running_max);
        accumulator *= rescale;
        running_sum *= rescale;
        UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) {
            bool is_used = split + i < used_splits;
            float split_sum = statistics[i].y * exp_below(statistics[i].x, running_max);
            accumulator += mix(vec4(0), split_sum * outputs[i], bvec4(is_used));
            running_sum += is_used ? split_sum : 0.0;
        }
    }
    if (sinks_present) add_sink(accumulator, running_max, running_sum, sinks_load(row / push.sinks_rows % push.sinks_count));
    y_store4(row * push.value_dim + d, 1u, n, normalized(accumulator, running_sum));
}
