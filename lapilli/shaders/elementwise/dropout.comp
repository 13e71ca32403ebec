// Zeroes each element whose random word is below a threshold, and scales the rest. An invocation
// takes a quad, whose four words are Philox4x32-10 of the quad's number under the seed.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, size, first_quad, seed_low, seed_high, threshold;
    uint x_offset, x_step, y_offset;
    float scale;
} push;

#include "include/elements.glsl"
#include "include/philox.glsl"
INPUT(0, x)
OUTPUT(1, y)

void main() {
    uint at = 4u * INVOCATION, n = left(push.size, at);
    uvec2 seed = uvec2(push.seed_low, push.seed_high);
    uvec4 words = philox(uvec4(push.first_quad + INVOCATION, 0, 0, 0), seed);
    vec4 scaled = x_load4(at * push.x_step, push.x_step, n) * push.scale;
    y_store4(at, 1u, n, mix(scaled, vec4(0), lessThan(words, uvec4(push.threshold))));
}
