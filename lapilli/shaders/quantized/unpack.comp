// Dequantises rows of a weight into y: all of them, or those that `indices` names.
// The binding holds the rows from first_entry on; other dispatches bring the rest.
// An invocation unpacks ITERATIONS runs of one row.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, rows, width, entries, first_entry, bound_entries;
    uint table_offset, table_row, indices_offset, indices_step, y_offset, fault_offset, fault_code;
} push;
layout(constant_id = 9) const uint ITERATIONS = 1;

#include "include/elements.glsl"
INPUT(0, table)
INPUT(1, indices)
OUTPUT(2, y)
INOUT(3, fault)
#include "index/faults.glsl"
#include "quantized/blocks.glsl"
WEIGHT_WORDS(table)

void main() {
    load_code_books();
    uint run = 4u * RUN_WORDS, invocations_per_row = ceil_div(push.width, run * ITERATIONS);
    uint y_row = INVOCATION / invocations_per_row, start = INVOCATION % invocations_per_row * run * ITERATIONS;
    if (y_row >= push.rows) return;
    uint entry = indices_present ? indices_bits(y_row * push.indices_step) : y_row;
    // The first dispatch reports an index that is out of range, and fills its row with zeros.
    bool is_bound = entry - push.first_entry < push.bound_entries, is_bad = entry >= push.entries && push.first_entry == 0u;
    if (indices_present && is_bad) report_index(int(entry), push.entries);
    if (!is_bound && !is_bad) return;
    Row row = Row(0u, FORMAT, (is_bound ? entry - push.first_entry : 0u) * push.table_row, push.width / 32u);
    for (uint k = start; k < min(start + run * ITERATIONS, push.width); k += run) {
        mat4 weights = dequantize_run(row, k);
        UNROLL for (uint i = 0; i < RUN_WORDS; i++) {
            y_store4(y_row * push.width + k + 4u * i, 1u, 4u, mix(vec4(0), weights[i], bvec4(is_bound)));
        }
    }
}
