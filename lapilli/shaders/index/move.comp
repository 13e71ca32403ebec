// Moves entries between a dense matrix and the places of an indexed one: y is the indexed
// one if SCATTER, else x is. A team moves a segment of one row, and a column is an entry.
// With DIRECT, `places` holds one axis's indices instead, and a write looks at all the later ones.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column;
    uint count, entries, entry_step;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint places_offset, places_step, fault_offset, fault_code;
} push;
layout(constant_id = 13) const bool SCATTER = false;
layout(constant_id = 14) const bool DIRECT = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
INPUT(2, places)
INOUT(3, fault)
#include "index/places.glsl"
#include "index/writes.glsl"

void main() {
    take(TEAM_INDEX);
    uint column = push.first_column + cell.y, place = places_bits(column * push.places_step);
    if (DIRECT) place = SCATTER ? place_to_write(column, push.count) : place_of(int(place));
    if (SCATTER && place == NOWHERE) return;
    EACH_QUAD(at, begin, end) {
        uvec4 bits = x_bits4(AT(x, at) + (SCATTER ? 0u : place), push.x_step, place == NOWHERE ? 0u : end - at);
        if (x_type != y_type) bits = x_type < INT32 ? as_bits(as_floats(bits, x_type), y_type) : as_bits(ivec4(bits), y_type);
        y_put4(AT(y, at) + (SCATTER ? place : 0u), push.y_step, end - at, bits);
    }
}
