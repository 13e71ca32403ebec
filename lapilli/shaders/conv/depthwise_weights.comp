// Partial sums of the weight's gradient, for a convolution in which each filter reads one channel.
// A workgroup takes one line of one filter's window. Each invocation adds up `depth` runs of four
// outputs, and writes its own sums to y [filters, taps_y, TAPS, parts].
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, quads, depth, parts, taps_y, multiplier, out_height, out_width;
    uint height, width, pad_top, pad_left, stride_y, dilation_y;
    uint x_offset, x_image, x_channel, x_line, x_step;
    uint grad_offset, grad_image, grad_channel, grad_line, grad_step, y_offset;
} push;

#include "include/elements.glsl"
INPUT(0, x)
INPUT(1, grad)
OUTPUT(2, y)
#include "conv/span.glsl"

void main() {
    // The lines of a window are neighbours in time, since they read the same pixels.
    uint groups = push.parts / GROUP_SIZE, tap_y = GROUP % push.taps_y;
    uint group = GROUP / push.taps_y % groups, channel = GROUP / push.taps_y / groups;
    uint across = ceil_div(push.out_width, 4u), begin = group * GROUP_SIZE * push.depth;
    uint end = min(begin + GROUP_SIZE * push.depth, push.quads);

    float sums[TAPS];
    UNROLL for (uint tap = 0; tap < TAPS; tap++) sums[tap] = 0.0;
    for (uint quad = begin + LANE; quad < end; quad += GROUP_SIZE) {
        uint row = quad / across, column = 4u * (quad - row * across);
        uint image = row / push.out_height, line = row - image * push.out_height;
        uint place = image * push.grad_image + channel * push.grad_channel + line * push.grad_line;
        vec4 grads = grad_load4(place + column * push.grad_step, push.grad_step, push.out_width - column);
        load_span(image * push.x_image + channel / push.multiplier * push.x_channel,
                  line * push.stride_y + tap_y * push.dilation_y - push.pad_top, column * STRIDE_X - push.pad_left);
        bvec4 exists = first(push.out_width - column);
        UNROLL for (uint tap = 0; tap < TAPS; tap++) sums[tap] += total(mix(vec4(0), grads * under_tap(tap), exists));
    }
    UNROLL for (uint tap = 0; tap < TAPS; tap++) {
        y_store(((channel * push.taps_y + tap_y) * TAPS + tap) * push.parts + group * GROUP_SIZE + LANE, sums[tap]);
    }
}
