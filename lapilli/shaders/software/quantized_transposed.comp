// The product of a few rows with a transposed quantised weight, whose rows are the terms of the sum.
// An invocation decodes the same run of each of those rows, and keeps the sums of its columns for
// TILE_M rows of a in registers. All lanes read the same elements of a, which takes no gather.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)

void main() {
    load_code_books();
    if (!locate_tile()) return;
    uint column = tile_column + 4u * RUN_WORDS * LANE, starts[TILE_M];
    UNROLL for (uint i = 0; i < TILE_M; i++) starts[i] = a_row_start(tile_row + i);
    vec4 sums[TILE_M * RUN_WORDS];
    UNROLL for (uint s = 0; s < TILE_M * RUN_WORDS; s++) sums[s] = vec4(0);

    uint k = k_begin;
    do {
        Row row = Row(0u, FORMAT, b_base + k * push.b_row, push.n / 32u);
        mat4 weights = dequantize_run(row, min(column, push.n - 4u * RUN_WORDS));
        UNROLL for (uint i = 0; i < TILE_M; i++) {
            vec4 factor = vec4(a_load(starts[i] + k * push.a_step));
            UNROLL for (uint w = 0; w < RUN_WORDS; w++) {
                sums[i * RUN_WORDS + w] = fma(factor, weights[w], sums[i * RUN_WORDS + w]);
            }
        }
    } while (++k < k_end);

    UNROLL for (uint s = 0; s < TILE_M * RUN_WORDS; s++) {
        store_result(tile_row + s / RUN_WORDS, column + s % RUN_WORDS * 4u, sums[s]);
    }
}
