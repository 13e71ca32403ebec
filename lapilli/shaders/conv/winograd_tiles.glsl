// What the kernels around Winograd's products share. An invocation takes one channel of one tile,
// in a band of `tiles` from first_tile on. Its SIDE x SIDE points lie `point_step` apart.
layout(push_constant) uniform Push {
    uint first_group, first_tile, tiles, channels, tiles_across, tiles_down;
    uint height, width, pad_top, pad_left, depth, out_height, out_width;
    uint x_offset, x_image, x_channel, x_line, x_step;
    uint points_offset, point_step, tile_step, channel_step;
    uint weight_offset, bias_offset, scale_offset, residual_offset;
    uint y_offset, y_image, y_channel, y_line, y_step;
} push;
#include "include/elements.glsl"
#include "conv/winograd_transforms.glsl"
INPUT(0, x)

// Set by locate_tile(): the tile's first output pixel, and its first point.
uint image, channel, top, side, first_point;

bool locate_tile() {
    bool across_channels = push.channel_step == 1u;  // neighbouring lanes get neighbouring points
    uint run = across_channels ? push.channels : push.tiles;
    uint slow = INVOCATION / run, fast = INVOCATION - slow * run;
    uint tile = across_channels ? slow : fast;
    channel = across_channels ? fast : slow;
    first_point = tile * push.tile_step + channel * push.channel_step;
    uint line = (push.first_tile + tile) / push.tiles_across;
    side = (push.first_tile + tile - line * push.tiles_across) * TILE;
    image = line / push.tiles_down;
    top = (line - image * push.tiles_down) * TILE;
    return tile < push.tiles && channel < push.channels;
}

// A row of the padded image under the tile. Left of or above the image, coordinates wrap around.
Line pixels(uint of_channel, uint row) {
    uint down = top + row - push.pad_top;
    uint start = image * push.x_image + of_channel * push.x_channel + min(down, push.height - 1u) * push.x_line;
    Line found = Line(0, 0, 0, 0, 0, 0);
    UNROLL for (uint j = 0; j < SIDE; j++) {
        uint across = side + j - push.pad_left;
        float pixel = x_load(start + min(across, push.width - 1u) * push.x_step);
        found[j] = down < push.height && across < push.width ? pixel : 0.0;
    }
    return found;
}
