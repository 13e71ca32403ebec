// Copies an image to float32 with its channels last and its padding in place, for software/gemm_strips.comp.
// y is [planes, height, width, channels]. An invocation takes up to 64 channels of one of its pixels.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, pixels, width, channels, inner_planes;
    uint x_offset, x_outer, x_inner, x_line, x_row, x_step, x_height, x_width, x_channels;
    uint pad_top, pad_left, y_offset;
} push;
layout(constant_id = 9) const uint SPREAD_Y = 1;  // a transposed convolution spaces pixels out
layout(constant_id = 10) const uint SPREAD_X = 1;

#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

void main() {
    uint groups = ceil_div(push.pixels, GROUP_SIZE), runs = ceil_div(push.channels, 64u);
    uint pixel = GROUP % groups * GROUP_SIZE + LANE, plane = GROUP / groups / runs;
    if (pixel >= push.pixels) return;
    uint down = pixel / push.width;
    // Left of or above the image, these wrap to huge numbers.
    uvec2 at = uvec2(pixel - down * push.width - push.pad_left, down - push.pad_top);
    uvec2 spread = uvec2(SPREAD_X, SPREAD_Y), source = at / spread;
    bool inside = source.x < push.x_width && source.y < push.x_height && source * spread == at;
    uint from = plane / push.inner_planes * push.x_outer + plane % push.inner_planes * push.x_inner;
    from += source.y * push.x_line + source.x * push.x_row;
    uint to = (plane * push.pixels + pixel) * push.channels;

    uint channel = GROUP / groups % runs * 64u, end = min(channel + 64u, push.channels);
    [[dont_unroll]] do {
        vec4 values = x_load4(from + channel * push.x_step, push.x_step, inside ? left(push.x_channels, channel) : 0u);
        y_store4(to + channel, 1u, end - channel, values);
        channel += 4u;
    } while (channel < end);
}
