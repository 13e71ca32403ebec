// A convolution in which each output channel reads one input channel.
// An invocation computes four neighbours in a row, and loads the pixels under them only once.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, channels, multiplier, height, width, out_height, out_width;
    uint pad_top, pad_left, stride_y, dilation_y, window_height;
    uint x_offset, x_image, x_channel, x_line, x_step;
    uint weight_offset, bias_offset, scale_offset, residual_offset, y_offset;
} push;
layout(constant_id = 11) const uint WINDOW_WIDTH = 1;
layout(constant_id = 12) const uint STRIDE_X = 1;
layout(constant_id = 13) const uint DILATION_X = 1;

#include "include/elements.glsl"
INPUT(0, x)
INPUT(1, weight)
INPUT(2, bias)
INPUT(3, scale)
INPUT(4, residual)
OUTPUT(5, y)
#include "linear/epilogue.glsl"

const uint SPAN = 3u * STRIDE_X + (WINDOW_WIDTH - 1u) * DILATION_X + 1u;

void main() {
    if (INVOCATION >= push.quads) return;
    uint across = ceil_div(push.out_width, 4u), line = INVOCATION / across;
    uint column = (INVOCATION - line * across) * 4u;
    uint plane = line / push.out_height, channel = plane % push.channels;
    uint base = plane / push.channels * push.x_image + channel / push.multiplier * push.x_channel;
    // Left of or above the image these wrap to huge numbers, so one comparison guards both sides.
    uint top = (line - plane * push.out_height) * push.stride_y - push.pad_top;
    uint side = column * STRIDE_X - push.pad_left;

    vec4 sums = vec4(0);
    for (uint tap_y = 0; tap_y < push.window_height; tap_y++) {
        uint down = top + tap_y * push.dilation_y;
        float pixels[SPAN];
        UNROLL for (uint i = 0; i < SPAN; i++) {
            pixels[i] = 0.0;
            if (down < push.height && side + i < push.width) {
                pixels[i] = x_load(base + down * push.x_line + (side + i) * push.x_step);
            }
        }
        UNROLL for (uint tap_x = 0; tap_x < WINDOW_WIDTH; tap_x++) {
            uint i = tap_x * DILATION_X;
            sums += weight_load((channel * push.window_height + tap_y) * WINDOW_WIDTH + tap_x)
                  * vec4(pixels[i], pixels[i + STRIDE_X], pixels[i + 2u * STRIDE_X], pixels[i + 3u * STRIDE_X]);
        }
    }
    store_finished(sums, line * push.out_width + column, 1u, push.out_width - column, channel, 0u);
}
