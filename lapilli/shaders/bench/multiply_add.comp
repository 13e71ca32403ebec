// The device's arithmetic limit: 16 independent chains of multiply-adds in each invocation, with
// no memory traffic to speak of. Each round applies x -> x * factor + term 32 times.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, rounds, x_offset, y_offset; } push;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

void main() {
    float factor = x_load(2u * LANE), term = x_load(2u * LANE + 1u);
    mat4 chains = mat4(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (uint round = 0; round < push.rounds; round++) {
        UNROLL for (uint step = 0; step < 32u; step++) {
            UNROLL for (uint i = 0; i < 4u; i++) chains[i] = fma(chains[i], vec4(factor), vec4(term));
        }
    }
    y_store(INVOCATION, total(chains[0] + chains[1] + chains[2] + chains[3]));
}
