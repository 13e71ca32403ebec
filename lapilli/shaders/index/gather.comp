// y[line, column, :] = x[line, index, :], for embedding and the gathers. Elements move as bits.
// A team copies a segment of one row of y. A row has one index, or with EACH one per element.
// Without x, the table is the identity, which gives one-hot rows.
// The binding x holds the entries from first_entry on; other dispatches bring the rest.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint entries, first_entry, bound_entries, entry_step;
    uint wrap;  // what is added to a negative index
    uint x_offset, x_step0, x_step1, x_step;
    uint indices_offset, indices_step0, indices_step1, indices_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint fault_offset, fault_code;
} push;
layout(constant_id = 13) const bool EACH = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, indices)
OUTPUT(2, y)
INOUT(3, fault)
#include "index/faults.glsl"

uint source;  // where the entry starts in x
bool found;   // whether it is in this binding
bool bad;     // whether this dispatch stands in zeros for it

void look_up(uint at) {
    int index = indices_int(AT(indices, at));
    uint entry = uint(index) + (index < 0 ? push.wrap : 0u);
    source = (entry - push.first_entry) * push.entry_step;
    found = entry - push.first_entry < push.bound_entries;
    bad = entry >= push.entries && push.first_entry == 0u;
    if (bad) report_index(index, push.entries);
}

void main() {
    take(TEAM_INDEX);
    if (EACH) {
        for (uint at = begin + MEMBER; at < end; at += TEAM) {
            look_up(at);
            uint bits = 0u;
            if (found) bits = x_bits(source + AT(x, at));
            if (found || bad) y_put(AT(y, at), bits);
        }
        return;
    }
    look_up(0u);
    if (!found && !bad) return;
    EACH_QUAD(at, begin, end) {
        uvec4 bits = x_bits4(source + AT(x, at), push.x_step, found && x_present ? end - at : 0u);
        if (!x_present) bits = as_bits(equal(at + uvec4(0, 1, 2, 3), uvec4(source)), y_type);
        y_put4(AT(y, at), push.y_step, end - at, bits);
    }
}
