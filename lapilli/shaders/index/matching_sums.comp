// scatter_add for few entries or few indices: each entry looks at all indices, and adds the values
// of those that name it. The indices are dealt into chunks, so that neighbours read neighbours. A
// column of the grid is one entry's sum over one chunk. Without indices, all values match.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint first_column, count, chunks, entries, entry_step;
    uint x_offset, x_step0, x_step1, x_step;
    uint indices_offset, indices_step0, indices_step2, indices_step;
    uint values_offset, values_step0, values_step2, values_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint fault_offset, fault_code;
} push;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, indices)
INPUT(2, values)
OUTPUT(3, y)
INOUT(4, fault)
#include "index/places.glsl"
#include "index/terms.glsl"

bool matches(uint entry, uint position, uint at) {
    if (!indices_present) return true;
    return place_of(indices_int(SHARED_AT(indices, position, EACH ? at : 0u))) == entry;
}

void main() {
    take(TEAM_INDEX);
    uint column = push.first_column + cell.y;
    uint chunk = column / push.entries, entry = column - chunk * push.entries;
    for (uint at = begin + SPAN * MEMBER; at < end; at += SPAN * TEAM) {
        uvec4 sum = first_term(at);
        for (uint position = chunk; position < push.count; position += push.chunks) {
            if (matches(entry, position, at)) sum = plus_value(sum, position, at);
        }
        store_sum(at, sum);
    }
}
