// Copies the pixels that each tap of a convolution meets (im2col), for the GEMM of the weight's gradient.
// y is [channels, taps_y, taps_x, lines, images, across * 4], and holds zeros from out_width on.
// An invocation writes four neighbours for each of TAPS taps.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, across, images, taps_y, runs_x, out_width;
    uint height, width, pad_top, pad_left, stride_y, dilation_y;
    uint x_offset, x_image, x_channel, x_line, x_step, y_offset, y_tap;
} push;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)
#include "conv/span.glsl"

void main() {
    // A workgroup stays within one run of taps, so that only two divisions differ between its lanes.
    uint groups = ceil_div(push.quads, GROUP_SIZE), run = GROUP / groups;
    uint quad = (GROUP - run * groups) * GROUP_SIZE + LANE;
    if (quad >= push.quads) return;
    uint window_line = run / push.runs_x, first_tap = (run - window_line * push.runs_x) * TAPS;
    uint channel = window_line / push.taps_y, tap_y = window_line - channel * push.taps_y;
    uint row = quad / push.across, column = 4u * (quad - row * push.across);
    uint line = row / push.images, image = row - line * push.images;

    load_span(image * push.x_image + channel * push.x_channel,
              line * push.stride_y + tap_y * push.dilation_y - push.pad_top,
              column * STRIDE_X + first_tap * DILATION_X - push.pad_left);
    bvec4 exists = first(left(push.out_width, column));
    UNROLL for (uint tap = 0; tap < TAPS; tap++) {
        y_store4((run * TAPS + tap) * push.y_tap + 4u * quad, 1u, 4u, mix(vec4(0), under_tap(tap), exists));
    }
}
