// Rotates each pair of a row by its position times its frequency, or by the angle in the tables
// `cos_table` and `sin_table`. x and y are [batch, heads, length, parts, pairs], where parts past the
// second are copied, or with INTERLEAVED [batch, heads, length, 2 * pairs].
// An invocation finds the angles of four pairs, and rotates them in a run of heads that share those.
// With `places`, y is a cache, and each row goes to the entry of it that those name.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, batch, heads, run, rows, pairs, parts;
    uint x_offset, x_step0, x_step1, x_step2, x_step;
    uint y_offset, y_step0, y_step1, y_step2;
    uint positions_offset, cos_table_offset, sin_table_offset, angle_step0, angle_step1, angle_step2;
    uint frequencies_offset, frequencies_step;
    uint places_offset, places_step, entries, entry_step, fault_offset, fault_code;
    float octaves, more_octaves;  // from one frequency to the next; the first has few digits
} push;
layout(constant_id = 9) const bool INTERLEAVED = false;

#include "include/elements.glsl"
#include "include/mathematics.glsl"
INPUT(0, x)
INPUT(1, positions)
INPUT(2, frequencies)
OUTPUT(3, y)
INPUT(4, places)
INOUT(5, fault)
INPUT(6, cos_table)
INPUT(7, sin_table)
#include "index/places.glsl"
#include "index/writes.glsl"
#include "attention/frequencies.glsl"

void main() {
    uint quads = ceil_div(push.pairs, 4u), rest = INVOCATION / quads, pair = (INVOCATION - rest * quads) * 4u;
    uint row = rest % push.rows, runs = ceil_div(push.heads, push.run);
    uint first_head = rest / push.rows % runs * push.run, entry = rest / push.rows / runs;
    if (entry >= push.batch) return;
    uint place = places_present ? place_to_write(row, push.rows) : row * push.y_step2;
    if (places_present && place == NOWHERE) return;
    uint angle = entry * push.angle_step0 + first_head * push.angle_step1 + row * push.angle_step2;
    vec4 sine, cosine;
    if (cos_table_present) {
        sine = sin_table_load4(angle + pair, 1u, push.pairs - pair);
        cosine = cos_table_load4(angle + pair, 1u, push.pairs - pair);
    } else {
        vec4 angles = angles_of(positions_load(angle), pair);
        sine = op_sin(angles);
        cosine = op_cos(angles);
    }

    uvec2 at = INTERLEAVED ? 2u * pair + uvec2(0, 4) : pair + uvec2(0, push.pairs);
    uvec2 n = INTERLEAVED ? uvec2(left(2u * push.pairs, at.x), left(2u * push.pairs, at.y)) : uvec2(push.pairs - pair);
    for (uint head = first_head; head < min(first_head + push.run, push.heads); head++) {
        uvec2 from = entry * push.x_step0 + head * push.x_step1 + row * push.x_step2 + at * push.x_step;
        uvec2 to = entry * push.y_step0 + head * push.y_step1 + place + at;
        vec4 one = x_load4(from.x, push.x_step, n.x), other = x_load4(from.y, push.x_step, n.y);
        vec4 a = INTERLEAVED ? vec4(one.xz, other.xz) : one, b = INTERLEAVED ? vec4(one.yw, other.yw) : other;
        vec4 u = a * cosine - b * sine, v = b * cosine + a * sine;
        y_store4(to.x, 1u, n.x, INTERLEAVED ? vec4(u.x, v.x, u.y, v.y) : u);
        y_store4(to.y, 1u, n.y, INTERLEAVED ? vec4(u.z, v.z, u.w, v.w) : v);
        for (uint part = 2u; part < push.parts; part++) {
            vec4 unchanged = x_load4(from.x + part * push.pairs * push.x_step, push.x_step, n.x);
            y_store4(to.x + part * push.pairs, 1u, n.x, unchanged);
        }
    }
}
