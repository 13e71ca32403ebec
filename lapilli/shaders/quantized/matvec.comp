// A GEMM of few rows with a quantised weight; dots.glsl divides the work. A tile is ROWS rows by a
// quad of columns for each team.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/blocks.glsl"
#include "quantized/dots.glsl"
WEIGHT_WORDS(b)

vec4 x_quad(uint i, uint k) { return a_load4(a_line(tile_row + i) + k, 1u, 4u); }
mat4 dense_quads(Row row, uint k) { return mat4(0); }

void main() {
    locate_tile();
    uint column = tile_column + LANE / TEAM * 4u;
    uvec4 starts = b_base + min(column + uvec4(0, 1, 2, 3), push.n - 1u) * push.b_row;
    vec4 sums[ROWS];
    dot_products(sums, Row(0u, FORMAT, 0u, push.k / 32u), starts, k_begin / 32u, k_end / 32u);
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 whole = team_total(sums[i]);
        if (LANE % TEAM == 0u) finish(tile_row + i, column, whole);
    }
}
