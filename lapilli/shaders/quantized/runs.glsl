// One run of ROWS rows of x against a team's rows of a weight. It is scaled after its dot product.
//
// The kernel defines x_quad and dense_vec8, for the group that starts at k.
#include "quantized/blocks.glsl"
layout(constant_id = 42) const uint ROWS = 1;
layout(constant_id = 44) const uint COLUMNS = 4;  // of a team, in quads
const uint SUMS = ROWS * COLUMNS / 4u;            // quad s is of x's row s % ROWS

vec4 x_quad(Row row, uint i, uint k, uint within);
mat2x4 dense_vec8(Row row, uint i, uint within);
vec2 run_scaling(Row row, uint group, uint within);

// The weight has `n` rows, `stride` apart, and the team's begin at `column`.
struct Span { uint first, stride, column, n; };

void add_run(inout vec4 sums[SUMS], Row row, Span span, uint group, uint within) {
    vec4 xs[ROWS * RUN_WORDS];
    float totals[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 together = vec4(0);
        UNROLL for (uint q = 0; q < RUN_WORDS; q++) {
            xs[i * RUN_WORDS + q] = x_quad(row, i, 32u * group, within + 4u * q);
            together = q == 0u ? xs[i * RUN_WORDS] : together + xs[i * RUN_WORDS + q];
        }
        totals[i] = total(together);
    }
    UNROLL for (uint j = 0; j < COLUMNS; j++) {
        row.start = span.first + min(span.column + j, span.n - 1u) * span.stride;
        mat4 numbers;
        vec2 by = vec2(1, 0);
        if (IS(DENSE)) {
            UNROLL for (uint q = 0; q < RUN_WORDS; q += 2u) {
                mat2x4 eight = dense_vec8(row, row.start + 32u * group, within + 4u * q);
                numbers[q] = eight[0];
                numbers[q + 1u] = eight[1];
            }
        } else {
            uvec4 words = load_quants(row, group, within);
            by = run_scaling(row, group, within);
            UNROLL for (uint q = 0; q < RUN_WORDS; q++) numbers[q] = quants_as_floats(words[q], row.format);
        }
        UNROLL for (uint i = 0; i < ROWS; i++) {
            float part = 0.0;
            UNROLL for (uint q = 0; q < RUN_WORDS; q++) {
                vec4 u = xs[i * RUN_WORDS + q], v = numbers[q];
                part = fma(u.w, v.w, fma(u.z, v.z, fma(u.y, v.y, q == 0u ? u.x * v.x : fma(u.x, v.x, part))));
            }
            float sum = fma(part, by.x, sums[j / 4u * ROWS + i][j % 4u]);
            if (row.format != DENSE && !has_signed_quants(row.format)) sum = fma(totals[i], by.y, sum);
            sums[j / 4u * ROWS + i][j % 4u] = sum;
        }
    }
}
