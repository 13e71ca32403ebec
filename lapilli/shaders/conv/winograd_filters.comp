// Takes each 3 x 3 filter to Winograd's points.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, filters, block, channels, weight_offset;
    uint points_offset, point_step, block_step, filter_step, channel_step;
} push;
#include "include/elements.glsl"
#include "conv/winograd_transforms.glsl"
INPUT(0, weight)
OUTPUT(1, points)

void main() {
    if (INVOCATION >= push.filters * push.channels) return;
    // Neighbouring lanes write neighbouring points.
    uint run = push.channel_step == 1u ? 1u : push.block;
    uint channel = INVOCATION / run % push.channels, row = INVOCATION / run / push.channels * run + INVOCATION % run;
    Line rows[6];
    UNROLL for (uint i = 0; i < 3u; i++) {
        uint at = 9u * (row * push.channels + channel) + 3u * i;
        rows[i] = from_taps(Line(weight_load(at), weight_load(at + 1u), weight_load(at + 2u), 0, 0, 0));
    }
    uint first_point = row / push.block * push.block_step + row % push.block * push.filter_step + channel * push.channel_step;
    UNROLL for (uint j = 0; j < SIDE; j++) {
        Line column = from_taps(column_of(rows, j));
        UNROLL for (uint i = 0; i < SIDE; i++) points_store(first_point + (i * SIDE + j) * push.point_step, column[i]);
    }
}
