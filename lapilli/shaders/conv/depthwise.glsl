// What the kernels share in which each output channel reads one input channel.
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
