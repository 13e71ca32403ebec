// Takes the products at Winograd's points back to tiles of the result, and finishes them.
#version 450
#include "include/common.glsl"
#include "conv/winograd_tiles.glsl"
INPUT(1, points)
INPUT(2, weight)
INPUT(3, bias)
INPUT(4, scale)
INPUT(5, residual)
OUTPUT(6, y)
#include "linear/epilogue.glsl"

// The transforms spread an infinity or a NaN over the tile, so such rows are summed term by term.
vec4 plain_row(uint row) {
    vec4 sums = vec4(0);
    [[dont_unroll]] for (uint line = 0; line < 3u * push.depth; line++) {
        Line d = pixels(line / 3u, row + line % 3u);
        UNROLL for (uint j = 0; j < 3u; j++) {
            sums += weight_load(9u * channel * push.depth + 3u * line + j) * vec4(d[j], d[j + 1u], d[j + 2u], d[j + 3u]);
        }
    }
    return sums;
}

void main() {
    if (!locate_tile()) return;
    Line columns[6];
    UNROLL for (uint j = 0; j < SIDE; j++) {
        Line column = Line(0, 0, 0, 0, 0, 0);
        UNROLL for (uint i = 0; i < SIDE; i++) column[i] = points_load(first_point + (i * SIDE + j) * push.point_step);
        columns[j] = to_pixels(column);
    }
    mat4 rows = mat4(0);
    UNROLL for (uint i = 0; i < TILE; i++) {
        Line row = to_pixels(column_of(columns, i));
        rows[i] = vec4(row[0], row[1], row[2], row[3]);
    }
    vec4 scales = vec4(scale_present ? scale_load(channel) : 1.0), biases = vec4(bias_present ? bias_load(channel) : 0.0);
    uint count = min(push.out_width - side, TILE), row = 0;
    [[dont_unroll]] do {
        vec4 sums = rows[0];
        if (any(greaterThanEqual(magnitude_bits(sums), uvec4(0x7F800000u)))) sums = plain_row(row);
        uint line = image * push.y_image + channel * push.y_channel + (top + row) * push.y_line;
        store_with_epilogue(sums, line + side * push.y_step, push.y_step, count, scales, biases);
        rows = mat4(rows[1], rows[2], rows[3], rows[3]);
    } while (++row < min(push.out_height - top, TILE));
}
