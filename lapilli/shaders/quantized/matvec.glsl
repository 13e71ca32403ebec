// The body of a matrix-vector kernel, after a dots.glsl. A tile is ROWS rows by COLUMNS for each team.
uint weight_word(uint weight, uint i) { return READ_WORD(1, b, i); }
uvec4 weight_run(uint weight, uint i, uint word) { return READ_RUN(1, b, i, word); }
uint a_rows[ROWS];  // where the tile's rows of a start
vec4 x_quad(Row row, uint i, uint k, uint within) { return READ_QUAD(0, a, row, a_rows[i] + k, within); }
mat2x4 dense_vec8(Row row, uint i, uint within) { return mat2x4(0); }

void main() {
    load_code_books();
    if (!locate_tile()) return;
    UNROLL for (uint i = 0; i < ROWS; i++) a_rows[i] = a_line(tile_row + i);
    uint column = tile_column + TEAM_INDEX * COLUMNS;
    vec4 sums[SUMS];
    dot_products(sums, Row(0u, FORMAT, 0u, push.k / 32u), Span(b_base, push.b_row, column, push.n), k_begin / 32u, k_end / 32u);
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        uint s;
        vec4 whole = own_total(sums, turn, s);
        if (s < SUMS) finish(tile_row + s % ROWS, column + s / ROWS * 4u, whole);
    }
}
