// What both sorting kernels share. An entry is an element's key and its index in the row. No two
// are equal, so any way to sort them is stable. A row is cut into runs that each stand for `span`
// elements, and a run keeps only its first `kept` entries.
layout(push_constant) uniform Push {
    uint first_group, rows, columns, width, span, kept, runs, kept_before;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_step0, y_step1, y_step, values_offset, indices_offset;
    uint sorted_offset, merged_offset;
} push;
layout(constant_id = 9) const bool DESCENDING = false;

#include "include/elements.glsl"
INPUT(0, x)
INPUT(1, sorted)
OUTPUT(2, merged)
OUTPUT(3, values)
OUTPUT(4, indices)

const ivec2 LAST = ivec2(0x7FFFFFFF);
bool precedes(ivec2 a, ivec2 b) { return a.x < b.x || a.x == b.x && a.y < b.y; }

uint place_in(uint row, uint step0, uint step1) { return row / push.columns * step0 + row % push.columns * step1; }

// The last dispatch, whose run is the whole row, writes the results in the place of entries.
void emit(uint row, uint run, uint at, ivec2 entry) {
    if (merged_present) {
        merged_pairs[push.merged_offset / 2u + (row * push.runs + run) * push.kept + at] = joined(uvec2(entry));
        return;
    }
    uint to = place_in(row, push.y_step0, push.y_step1) + at * push.y_step;
    if (indices_present) indices_put(to, uint(entry.y));
    if (values_present) values_put(to, x_bits(place_in(row, push.x_step0, push.x_step1) + uint(entry.y) * push.x_step));
}
