// A depthwise convolution into a contiguous result.
// An invocation computes four neighbours in a row, and loads the pixels under them only once.
#version 450
#include "include/common.glsl"
#include "conv/depthwise.glsl"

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
    store_with_epilogue(sums, line * push.out_width + column, 1u, push.out_width - column, channel, 0u);
}
