// y[i] = x[i - before] along each of four axes, with MODE saying what lies outside x.
// An invocation moves ITERATIONS quads of the last axis, as bits.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, size1, size2, size3, y_offset, fill;
    uint x_offset, x_step0, x_step1, x_step2, x_step3;
    int length0, length1, length2, length3, before0, before1, before2, before3;
} push;
const uint CONSTANT = 0, EDGE = 1, REFLECT = 2, SYMMETRIC = 3, WRAP = 4;
layout(constant_id = 9) const uint MODE = 0;
layout(constant_id = 10) const uint ITERATIONS = 1;
layout(constant_id = 11) const uint RANK = 4;          // how many of the last axes are in use
layout(constant_id = 12) const bool IN_STEP = false;  // a quad of y starts at a quad of x

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

bvec4 inside(ivec4 at, ivec4 lengths) { return lessThan(uvec4(at), uvec4(lengths)); }

uvec4 source(ivec4 at, ivec4 lengths) {
    if (MODE <= EDGE) return uvec4(clamp(at, ivec4(0), lengths - 1));
    bvec4 early = lessThan(at, ivec4(0));
    uvec4 n = uvec4(lengths), period = MODE == WRAP ? n : MODE == SYMMETRIC ? 2u * n : max(2u * n - 2u, 1u);
    uvec4 phase = uvec4(mix(at, MODE == REFLECT ? -at : ~at, early));
    if (any(greaterThanEqual(phase, period))) phase %= period;  // rare, and slow on a processor
    if (MODE == WRAP) return mix(phase, n - 1u - phase, early);
    return min(phase, period - phase - uint(MODE == SYMMETRIC));
}

void move(uint index) {
    uint across = ceil_div(push.size3, 4u);
    uvec4 at = uvec4(0, 0, RANK > 1u ? index / across : 0u, 0);
    at.w = 4u * (index - at.z * across);
    uint place = at.z * push.size3 + at.w, n = push.size3 - at.w;
    if (RANK > 2u) { at.y = at.z / push.size2; at.z -= at.y * push.size2; }
    if (RANK > 3u) { at.x = at.y / push.size1; at.y -= at.x * push.size1; }
    ivec4 lengths = ivec4(push.length0, push.length1, push.length2, push.length3);
    ivec4 from = ivec4(at) - ivec4(push.before0, push.before1, push.before2, push.before3);
    uvec4 rows = source(ivec4(from.xyz, 0), lengths) * uvec4(push.x_step0, push.x_step1, push.x_step2, 0);
    uint row = rows.x + rows.y + rows.z;
    ivec4 columns = from.w + ivec4(0, 1, 2, 3);
    bvec4 within = inside(columns, lengths.wwww);
    uvec4 bits;
    if (IN_STEP && (MODE == CONSTANT || MODE == WRAP)) {
        bits = x_bits4(row + (source(columns, lengths.wwww).x & ~3u) * push.x_step3, push.x_step3, 4u);
    } else {
        uvec4 places = row + source(columns, lengths.wwww) * push.x_step3;
        bits = uvec4(x_bits(places.x), x_bits(places.y), x_bits(places.z), x_bits(places.w));
    }
    if (MODE == CONSTANT) bits = mix(uvec4(push.fill), bits, both(within, bvec4(all(inside(from, lengths).xyz))));
    y_put4(place, 1u, n, bits);
}

void main() {
    uint index = GROUP * GROUP_SIZE * ITERATIONS + LANE;
    for (uint i = 0; i < ITERATIONS && index < push.quads; i++, index += GROUP_SIZE) move(index);
}
