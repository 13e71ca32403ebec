// The baseline for `linear`: one invocation per output, on contiguous matrices.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, outputs, n, k, x_offset, weight_offset, y_offset;
} push;

#include "include/elements.glsl"
INPUT(0, x)
INPUT(1, weight)
OUTPUT(2, y)

void main() {
    if (INVOCATION >= push.outputs) return;
    uint row = INVOCATION / push.n * push.k, column = INVOCATION % push.n * push.k;
    float sum = 0.0;
    for (uint k = 0; k < push.k; k++) sum += x_load(row + k) * weight_load(column + k);
    y_store(INVOCATION, sum);
}
