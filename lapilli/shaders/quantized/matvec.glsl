// The body of the quantised matrix-vector kernel, which is included after either dots.glsl.
// a is x, and b holds the weight's words. A tile has ROWS rows, and COLUMNS columns for each team.
uint weight_word(uint weight, uint i) { return READ_WORD(1, b, i); }
uvec4 weight_run(uint weight, uint i, uint word) { return READ_RUN(1, b, i, word); }
uint a_starts[ROWS];
vec4 load_x4(Row row, uint i, uint k, uint within) { return READ_VEC4(0, a, row, a_starts[i] + k, within); }
mat2x4 load_dense8(Row row, uint i, uint within) { return mat2x4(0); }  // b is always quantised
uvec4 load_prerounded(uint i, uint index) { return a_bits4(a_starts[i] + 4u * index, 1u, 4u); }

void main() {
    load_code_books();
    if (!locate_tile()) return;
    UNROLL for (uint i = 0; i < ROWS; i++) a_starts[i] = a_row_start(tile_row + i);
#if defined(INTEGER_DOTS)
    round_x(push.k);
#endif
    uint column = tile_column + TEAM_INDEX * COLUMNS;
    vec4 sums[SUMS];
    dot_products(sums, Row(0u, FORMAT, 0u, push.k / 32u), WeightRows(b_base, push.b_row, column, push.n), k_begin / 32u, k_end / 32u);
    UNROLL for (uint round = 0; round < STORE_ROUNDS; round++) {
        uint s;
        vec4 sum = reduce_for_store(sums, round, s);
        if (s < SUMS) store_result(tile_row + s % ROWS, column + s / ROWS * 4u, sum);
    }
}
