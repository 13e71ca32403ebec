// A depthwise convolution into a result with its channels last. The weights are laid out so too.
// An invocation computes a quad of channels for four neighbours in a row.
#version 450
#include "include/common.glsl"
#include "conv/depthwise.glsl"
layout(constant_id = 14) const bool MULTIPLIED = false;  // several outputs read each input channel

void main() {
    if (INVOCATION >= push.quads) return;
    uint depth = ceil_div(push.channels, 4u), across = ceil_div(push.out_width, 4u);
    uint place = INVOCATION / depth, channel = (INVOCATION - place * depth) * 4u, n = push.channels - channel;
    uint line = place / across, column = (place - line * across) * 4u, image = line / push.out_height;
    uvec4 sources = min(channel + uvec4(0, 1, 2, 3), push.channels - 1u) / push.multiplier * push.x_channel;
    // Left of or above the image these wrap to huge numbers, so one comparison guards both sides.
    uint top = (line - image * push.out_height) * push.stride_y - push.pad_top;
    uint side = column * STRIDE_X - push.pad_left;

    mat4 sums = mat4(0);
    [[dont_unroll]] for (uint tap_y = 0; tap_y < push.window_height; tap_y++) {
        uint down = top + tap_y * push.dilation_y;
        uint start = image * push.x_image + min(down, push.height - 1u) * push.x_line;
        [[dont_unroll]] for (uint tap_x = 0; tap_x < WINDOW_WIDTH; tap_x++) {
            vec4 taps = weight_load4((tap_y * WINDOW_WIDTH + tap_x) * 4u * depth + channel, 1u, 4u);
            UNROLL for (uint i = 0; i < 4u; i++) {
                uint right = side + i * STRIDE_X + tap_x * DILATION_X;
                uint at = start + min(right, push.width - 1u) * push.x_step;
                vec4 pixel;
                if (x_pattern == QUADS && !MULTIPLIED) pixel = x_load4(at + channel, 1u, 4u);
                else UNROLL for (uint j = 0; j < 4u; j++) pixel[j] = x_load(at + sources[j]);
                sums[i] += taps * mix(vec4(0), pixel, bvec4(down < push.height && right < push.width));
            }
        }
    }
    [[dont_unroll]] for (uint i = column; i < min(column + 4u, push.out_width); i++) {
        store_with_epilogue(sums[0], (line * push.out_width + i) * push.channels + channel, 1u, n, 0u, channel);
        sums = mat4(sums[1], sums[2], sums[3], sums[3]);
    }
}
