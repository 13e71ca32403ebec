// y = rows of a quantised weight: all of them, or those that `indices` names.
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
    uint run = 4u * RUN_WORDS, across = ceil_div(push.width, run * ITERATIONS);
    uint line = INVOCATION / across, start = INVOCATION % across * run * ITERATIONS;
    if (line >= push.rows) return;
    uint entry = indices_present ? indices_bits(line * push.indices_step) : line;
    bool found = entry - push.first_entry < push.bound_entries, bad = entry >= push.entries && push.first_entry == 0u;
    if (indices_present && bad) report_index(int(entry), push.entries);
    if (!found && !bad) return;
    Row row = Row(0u, FORMAT, (found ? entry - push.first_entry : 0u) * push.table_row, push.width / 32u);
    for (uint k = start; k < min(start + run * ITERATIONS, push.width); k += run) {
        mat4 weights = dequantize_run(row, k);
        UNROLL for (uint i = 0; i < RUN_WORDS; i++) y_store4(line * push.width + k + 4u * i, 1u, 4u, mix(vec4(0), weights[i], bvec4(found)));
    }
}
