// The device's arithmetic limit: multiply-adds on 12 values in each invocation, with no memory
// traffic to speak of. A round replaces each value by value * factor + its neighbour, 32 times.
// Independent chains would not do: LLVM runs them one after another, at half the rate.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, rounds, x_offset, y_offset; } push;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

void main() {
    float factor = x_load(LANE);
    mat3x4 values = mat3x4(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11);
    for (uint round = 0; round < push.rounds; round++) {
        UNROLL for (uint step = 0; step < 32u; step++) {
            mat3x4 next = mat3x4(values[1], values[2], values[0].yzwx);
            UNROLL for (uint i = 0; i < 3u; i++) values[i] = fma(values[i], vec4(factor), next[i]);
        }
    }
    y_store(INVOCATION, total(values[0] + values[1] + values[2]));
}
