// Up to three products of the same few rows, each with a weight in its own format; dots.glsl divides
// the work. With NORMED, x first goes through an RMS norm. With GATED, the one result is the first
// product's activation times the second. `vectors` holds the norm's weight and then each bias.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, m, k, x_offset, x_row, vectors_offset;
    uint w0_offset, w1_offset, w2_offset, y0_offset, y1_offset, y2_offset;
    uint n0, n1, n2, row0, row1, row2, bias0, bias1, bias2;
    float eps;
} push;
layout(constant_id = 9) const uint ACTIVATION = 0;
layout(constant_id = 10) const bool GATED = false;
layout(constant_id = 11) const bool NORMED = false;
layout(constant_id = 12) const bool NORM_WEIGHT = false;
layout(constant_id = 13) const uint BIASED = 0;  // a bit for each product
layout(constant_id = 14) const uint FORMAT1 = 0;
layout(constant_id = 15) const uint FORMAT2 = 0;

#include "include/elements.glsl"
#include "include/functions.glsl"
#include "include/octets.glsl"
INPUT(0, x)
INPUT(1, vectors)
INPUT(2, w0)
INPUT(3, w1)
INPUT(4, w2)
OUTPUT(5, y0)
OUTPUT(6, y1)
OUTPUT(7, y2)
#define USES(code) (FORMAT == code || FORMAT1 == code || FORMAT2 == code)
#include "quantized/blocks.glsl"
#include "quantized/dots.glsl"

uint weight_word(uint weight, uint i) {
    return weight == 0u ? w0_words[push.w0_offset + i] : weight == 1u ? w1_words[push.w1_offset + i] : w2_words[push.w2_offset + i];
}

uvec4 weight_run(uint weight, uint i) { return weight == 0u ? RUN_OF(w0, i) : weight == 1u ? RUN_OF(w1, i) : RUN_OF(w2, i); }

mat4 dense_quads(Row row, uint k) {
    mat4 quads;
    UNROLL for (uint q = 0; q < RUN_WORDS; q += 2u) {
        uint at = row.start + k + 4u * q;
        mat2x4 eight = row.weight == 0u ? EIGHT(w0, at) : row.weight == 1u ? EIGHT(w1, at) : EIGHT(w2, at);
        quads[q] = eight[0];
        quads[q + 1u] = eight[1];
    }
    return quads;
}

uint first_row;
float squares[ROWS];  // of the elements of x that this invocation has read

vec4 x_quad(uint i, uint k) {
    vec4 quad = x_load4(min(first_row + i, push.m - 1u) * push.x_row + k, 1u, 4u);
    squares[i] = fma(quad.w, quad.w, fma(quad.z, quad.z, fma(quad.y, quad.y, fma(quad.x, quad.x, squares[i]))));
    return NORM_WEIGHT ? quad * vectors_load4(k, 1u, 4u) : quad;
}

void project(out vec4 sums[ROWS], uint weight, uint format, uint column, uvec3 sizes) {
    uint n = sizes.x, stride = sizes.y, bias = sizes.z;
    UNROLL for (uint i = 0; i < ROWS; i++) squares[i] = 0.0;
    dot_products(sums, Row(weight, format, 0u, push.k / 32u), min(column + uvec4(0, 1, 2, 3), n - 1u) * stride, 0u, push.k / 32u);
    UNROLL for (uint i = 0; i < ROWS; i++) {
        sums[i] = team_total(sums[i]);
        if (NORMED) sums[i] = op_divide(sums[i], op_sqrt(team_total(vec4(squares[i])) / float(push.k) + push.eps));
        if ((BIASED >> weight & 1u) != 0u) sums[i] += vectors_load4(bias + column, 1u, left(n, column));
    }
}

#define PROJECT(sums, i, format) project(sums, i, format, column, uvec3(push.n##i, push.row##i, push.bias##i))
#define STORE(i) UNROLL for (uint r = 0; r < ROWS; r++) \
    y##i##_store4((first_row + r) * push.n##i + column, 1u, LANE % TEAM == 0u && first_row + r < push.m ? left(push.n##i, column) : 0u, sums[r])

void main() {
    const uint COLUMNS = 4u * GROUP_SIZE / TEAM;
    uint down = ceil_div(push.m, ROWS), tile = GROUP / down;
    uint second = ceil_div(push.n0, COLUMNS), third = second + ceil_div(push.n1, COLUMNS);
    uint column = (tile - (tile < second ? 0u : tile < third ? second : third)) * COLUMNS + LANE / TEAM * 4u;
    first_row = GROUP % down * ROWS;
    vec4 sums[ROWS], others[ROWS];
    if (!y1_present || tile < second) {
        PROJECT(sums, 0, FORMAT);
        if (GATED) {
            PROJECT(others, 1, FORMAT1);
            UNROLL for (uint r = 0; r < ROWS; r++) sums[r] = activate(sums[r], ACTIVATION) * others[r];
        }
        STORE(0);
    } else if (!y2_present || tile < third) {
        PROJECT(sums, 1, FORMAT1);
        STORE(1);
    } else {
        PROJECT(sums, 2, FORMAT2);
        STORE(2);
    }
}
