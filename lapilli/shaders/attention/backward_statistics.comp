// Starts the statistics of attention's backward pass, with an invocation for each query: the dot product
// of its output with that output's gradient, its head's sink, and its sequence's number of keys.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, flat_heads, heads, queries, keys, value_dim, heads_per_length;
    uint grad_offset, grad_batch, grad_head, grad_row, grad_step;
    uint y_offset, y_batch, y_head, y_row, y_step;
    uint sinks_offset, lengths_offset, statistics_offset;
} push;

#include "include/elements.glsl"
#include "attention/statistics.glsl"
INPUT(0, grad)
INPUT(1, y)
INPUT(2, sinks)
INPUT(3, lengths)
OUTPUT(4, statistics)

void main() {
    uint query = INVOCATION % push.queries, flat_head = INVOCATION / push.queries;
    if (flat_head >= push.flat_heads) return;
    uint batch = flat_head / push.heads, head = flat_head % push.heads;
    uint grad_start = batch * push.grad_batch + head * push.grad_head + query * push.grad_row;
    uint y_start = batch * push.y_batch + head * push.y_head + query * push.y_row;
    vec4 sums = vec4(0);
    for (uint d = 0; d < push.value_dim; d += 4u) {
        uint n = push.value_dim - d;
        sums += grad_load4(grad_start + d * push.grad_step, push.grad_step, n) * y_load4(y_start + d * push.y_step, push.y_step, n);
    }
    uint key_count = push.keys, start = flat_head * PLANES * push.queries + query;
    if (lengths_present) key_count = uint(clamp(lengths_int(flat_head / push.heads_per_length), 0, int(push.keys)));
    statistics_store(start + DELTA * push.queries, total(sums));
    statistics_store(start + SINK * push.queries, sinks_present ? sinks_load(head) : MINUS_INFINITY);
    statistics_put(start + KEY_COUNT * push.queries, key_count);
}
