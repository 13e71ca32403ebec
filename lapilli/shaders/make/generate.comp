// Fills a vector with start + scale * t, where t is an element's index or a random number.
// An invocation takes ITERATIONS quads. A quad's words are Philox4x32-10 of its number and KIND.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, size, y_offset, seed_low, seed_high;
    uint start, scale;  // the bits of floats, or of integers for a range of those
    float most;         // no uniform number may round to its upper limit
} push;
const uint RANGE = 0, UNIFORM = 1, NORMAL = 2;
layout(constant_id = 9) const uint KIND = 0;
layout(constant_id = 10) const uint ITERATIONS = 1;

#include "include/elements.glsl"
#include "include/mathematics.glsl"
#include "include/philox.glsl"
OUTPUT(0, y)

vec4 drawn(uint quad) {
    uvec4 words = philox(uvec4(quad, KIND, 0, 0), uvec2(push.seed_low, push.seed_high));
    vec4 fractions = vec4(words >> 8) * (1.0 / 16777216.0);
    if (KIND == UNIFORM) return fractions;
    // Box and Muller's transform: each pair is a radius, and an angle's sine and cosine.
    vec4 radius = op_sqrt(-2.0 * log_of_size(op_subtract(vec4(1), fractions.xxzz)));
    return radius * sine_of_size(6.28318531 * fractions.yyww, uvec4(0, 1, 0, 1));
}

void main() {
    uint quad = GROUP * GROUP_SIZE * ITERATIONS + LANE;
    for (uint i = 0; i < ITERATIONS && quad < ceil_div(push.size, 4u); i++, quad += GROUP_SIZE) {
        uint at = 4u * quad;
        uvec4 index = at + uvec4(0, 1, 2, 3);
        if (y_type == INT32) {
            y_put4(at, 1u, push.size - at, push.start + push.scale * index);
        } else {
            vec4 t = KIND == RANGE ? vec4(index) : drawn(quad);
            vec4 value = uintBitsToFloat(push.start) + uintBitsToFloat(push.scale) * t;
            y_store4(at, 1u, push.size - at, KIND == UNIFORM ? min(value, push.most) : value);
        }
    }
}
