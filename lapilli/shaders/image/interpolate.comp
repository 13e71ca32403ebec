// Resizes the last two axes of x [planes, height, width]. Output i of an axis samples the input at
// (i + early) * ratio + late. An invocation computes ITERATIONS vec4s of a row.
// An axis of one tap takes the pixel that this place falls in.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, down, across, x_offset, x_step0, x_step1, x_step2, y_offset;
    uint size_y, taps_y, size_x, taps_x;
    float ratio_y, early_y, late_y, narrowing_y, ratio_x, early_x, late_x, narrowing_x;
    float cubic_a;
} push;
layout(constant_id = 10) const uint ITERATIONS = 1;
layout(constant_id = 11) const bool EXCLUDE_OUTSIDE = false;  // Otherwise the edge's pixel repeats.
layout(constant_id = 12) const uint TAPS_Y = 0;         // if few
layout(constant_id = 13) const uint TAPS_X = 0;
layout(constant_id = 14) const bool NORMALIZE = false;  // The weights may not add up to 1.

#include "include/elements.glsl"
#include "image/filters.glsl"
INPUT(0, x)
OUTPUT(1, y)

struct Axis { vec4 centre; ivec4 first; uint taps; int last; float narrowing; };

Axis axis_at(uvec4 outputs, uint size, uint taps, vec4 map) {
    PRECISE vec4 centre = pin(pin(vec4(outputs) + map.y) * map.x) + map.z;
    bool kept = map.x == 1.0 && taps == 1u;  // a float cannot count a long axis
    return Axis(centre, kept ? ivec4(outputs) : ivec4(floor(centre)) - int((taps - 1u) / 2u), taps, int(size) - 1, map.w);
}

vec4 weights(Axis axis, uint tap, out uvec4 pixels) {
    ivec4 at = axis.first + int(tap);
    pixels = uvec4(clamp(at, 0, axis.last));
    if (axis.taps == 1u) return vec4(1);
    vec4 weight = weights_at((vec4(at) - axis.centre) * axis.narrowing, push.cubic_a);
    return EXCLUDE_OUTSIDE ? mix(vec4(0), weight, equal(at, ivec4(pixels))) : weight;
}

uvec4 bits_at(uvec4 places) { return uvec4(x_bits(places.x), x_bits(places.y), x_bits(places.z), x_bits(places.w)); }

void compute(uint index) {
    uint row = index / ceil_div(push.across, 4u), column = 4u * (index - row * ceil_div(push.across, 4u));
    uint plane = row / push.down;
    Axis vertical = axis_at(uvec4(row - plane * push.down), push.size_y, TAPS_Y > 0u ? TAPS_Y : push.taps_y,
                            vec4(push.ratio_y, push.early_y, push.late_y, push.narrowing_y));
    Axis horizontal = axis_at(column + uvec4(0, 1, 2, 3), push.size_x, TAPS_X > 0u ? TAPS_X : push.taps_x,
                              vec4(push.ratio_x, push.early_x, push.late_x, push.narrowing_x));
    uvec4 bits, rows, columns;
    vec4 sum = vec4(0), total = vec4(0);
    for (uint tap = 0; tap < vertical.taps * horizontal.taps; tap++) {
        vec4 weight = weights(vertical, tap / horizontal.taps, rows).x * weights(horizontal, tap % horizontal.taps, columns);
        bits = bits_at(plane * push.x_step0 + rows.x * push.x_step1 + columns * push.x_step2);
        sum += weight * as_floats(bits, x_type);
        total += weight;
    }
    if (FILTER != NEAREST) bits = as_bits(NORMALIZE ? sum / mix(total, vec4(1), equal(total, vec4(0))) : sum, y_type);
    y_put4(row * push.across + column, 1u, push.across - column, bits);
}

void main() {
    uint index = GROUP * GROUP_SIZE * ITERATIONS + LANE;
    for (uint i = 0; i < ITERATIONS && index < push.quads; i++, index += GROUP_SIZE) compute(index);
}
