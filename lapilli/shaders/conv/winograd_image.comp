// Takes tiles of the image to Winograd's points.
#version 450
#include "include/common.glsl"
#include "conv/winograd_tiles.glsl"
OUTPUT(1, points)

void main() {
    if (!locate_tile()) return;
    Line rows[6];
    UNROLL for (uint i = 0; i < SIDE; i++) rows[i] = from_pixels(pixels(channel, i));
    UNROLL for (uint j = 0; j < SIDE; j++) {
        Line column = from_pixels(column_of(rows, j));
        UNROLL for (uint i = 0; i < SIDE; i++) points_store(first_point + (i * SIDE + j) * push.point_step, column[i]);
    }
}
