// The inner step of the quantised matrix-vector kernels, for GPUs (dots.glsl) and for software drivers.
// It multiplies one run of weights (see blocks.glsl) from each of COLUMNS rows of a weight by the same
// elements of ROWS rows of x. The quants are multiplied first, and the scale is applied to their sum.
#include "quantized/blocks.glsl"
layout(constant_id = 42) const uint ROWS = 1;
layout(constant_id = 44) const uint COLUMNS = 4;  // a multiple of 4
const uint SUMS = ROWS * COLUMNS / 4u;            // vec4s; sum s has four columns of x's row s % ROWS

// The kernel defines the first two. One loads four elements of x's row i, at `within` in the group that
// starts at k. The other loads eight weights that are not quantised, likewise in the group at offset i.
vec4 load_x4(Row row, uint i, uint k, uint within);
mat2x4 load_dense8(Row row, uint i, uint within);
vec2 run_scale_and_offset(Row row, uint group, uint within);

// A weight of `n` rows, `stride` apart from `start` on, of which a team takes COLUMNS from `first` on.
struct WeightRows { uint start, stride, first, n; };

void accumulate_run(inout vec4 sums[SUMS], Row row, WeightRows rows, uint group, uint within) {
    vec4 xs[ROWS * RUN_WORDS];
    float x_sums[ROWS];  // which a format's offset multiplies
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 x_sum = vec4(0);
        UNROLL for (uint w = 0; w < RUN_WORDS; w++) {
            xs[i * RUN_WORDS + w] = load_x4(row, i, 32u * group, within + 4u * w);
            x_sum = w == 0u ? xs[i * RUN_WORDS] : x_sum + xs[i * RUN_WORDS + w];
        }
        x_sums[i] = total(x_sum);
    }
    UNROLL for (uint j = 0; j < COLUMNS; j++) {
        row.start = rows.start + min(rows.first + j, rows.n - 1u) * rows.stride;
        mat4 quants;
        vec2 scale_offset = vec2(1, 0);
        if (IS(DENSE)) {
            UNROLL for (uint w = 0; w < RUN_WORDS; w += 2u) {
                mat2x4 eight = load_dense8(row, row.start + 32u * group, within + 4u * w);
                quants[w] = eight[0];
                quants[w + 1u] = eight[1];
            }
        } else {
            uvec4 words = load_quants(row, group, within);
            scale_offset = run_scale_and_offset(row, group, within);
            UNROLL for (uint w = 0; w < RUN_WORDS; w++) quants[w] = quants_as_floats(words[w], row.format);
        }
        UNROLL for (uint i = 0; i < ROWS; i++) {
            float product = 0.0;
            UNROLL for (uint w = 0; w < RUN_WORDS; w++) {
                vec4 u = xs[i * RUN_WORDS + w], v = quants[w];
                product = fma(u.w, v.w, fma(u.z, v.z, fma(u.y, v.y, w == 0u ? u.x * v.x : fma(u.x, v.x, product))));
            }
            float sum = fma(product, scale_offset.x, sums[j / 4u * ROWS + i][j % 4u]);
            if (row.format != DENSE && !has_signed_quants(row.format)) sum = fma(x_sums[i], scale_offset.y, sum);
            sums[j / 4u * ROWS + i][j % 4u] = sum;
        }
    }
}
