// The body of the fused projections, which is included after either dots.glsl. The weights' rows are
// cut into tiles, which are numbered on from one weight to the next, and a workgroup takes one tile.
uint weight_word(uint weight, uint i) {
    return weight == 0u ? READ_WORD(2, w0, i) : weight == 1u ? READ_WORD(3, w1, i) : READ_WORD(4, w2, i);
}

uvec4 weight_run(uint weight, uint i, uint word) {
    return weight == 0u ? READ_RUN(2, w0, i, word) : weight == 1u ? READ_RUN(3, w1, i, word) : READ_RUN(4, w2, i, word);
}

mat2x4 load_dense8(Row row, uint i, uint within) {
    return row.weight == 0u ? READ_VEC8(2, w0, row, i, within) :
           row.weight == 1u ? READ_VEC8(3, w1, row, i, within) : READ_VEC8(4, w2, row, i, within);
}

uint first_row;
float squares[ROWS];  // the sums of the squares of the elements of x that this invocation has read

// The RMS norm costs no pass of its own: x is multiplied by the norm's weight as it is loaded, and the
// finished sums are divided by the root mean square.
vec4 load_x4(Row row, uint i, uint k, uint within) {
    vec4 v = READ_VEC4(0, x, row, min(first_row + i, push.m - 1u) * push.x_row + k, within);
    squares[i] = fma(v.w, v.w, fma(v.z, v.z, fma(v.y, v.y, fma(v.x, v.x, squares[i]))));
    return NORM_WEIGHT ? v * READ_VEC4(1, vectors, row, k, within) : v;
}

#if defined(INTEGER_DOTS)
uvec4 load_prerounded(uint i, uint index) { return x_bits4(min(first_row + i, push.m - 1u) * push.x_row + 4u * index, 1u, 4u); }

// Here x is read once by the whole workgroup, and not by each team.
shared float subgroup_squares[ROWS * SUBGROUPS];

void round_x_and_share_squares() {
    UNROLL for (uint i = 0; i < ROWS; i++) squares[i] = 0.0;
    round_x(push.k);
    if (!NORMED) return;
    UNROLL for (uint i = 0; i < ROWS; i++) {
        float sum = subgroupAdd(squares[i]);
        if (subgroupElect()) subgroup_squares[i * SUBGROUPS + gl_SubgroupID] = sum;
    }
    barrier();
}

// Returns the sum of the squares of the row of x that belongs to sum s.
vec4 row_squares(vec4 square_sums[SUMS], uint round, uint s) {
    float sum = 0.0;
    for (uint other = 0; other < SUBGROUPS; other++) sum += subgroup_squares[s % ROWS * SUBGROUPS + other];
    return vec4(sum);
}
#else
vec4 row_squares(vec4 square_sums[SUMS], uint round, uint s) { return reduce_for_store(square_sums, round, s); }
#endif

uint sum_numbers[STORE_ROUNDS];  // for each round, the s that reduce_for_store() gave this invocation

// Computes this team's columns of one product, with the norm and the bias. The weight has n rows that
// lie `stride` apart, and its bias starts at `bias` in `vectors`.
void project(out vec4 results[STORE_ROUNDS], uint weight, uint format, uint column, uint n, uint stride, uint bias) {
    UNROLL for (uint i = 0; i < ROWS; i++) squares[i] = 0.0;
    vec4 sums[SUMS], square_sums[SUMS];
    dot_products(sums, Row(weight, format, 0u, push.k / 32u), WeightRows(0u, stride, column, n), 0u, push.k / 32u);
    UNROLL for (uint s = 0; s < SUMS; s++) square_sums[s] = vec4(squares[s % ROWS]);
    UNROLL for (uint round = 0; round < STORE_ROUNDS; round++) {
        uint s;
        vec4 sum = reduce_for_store(sums, round, s);
        if (NORMED) sum = op_divide(sum, op_sqrt(row_squares(square_sums, round, s) / float(push.k) + push.eps));
        uint j = column + min(s, SUMS - 1u) / ROWS * 4u;
        bool has_bias = ((BIASED >> weight) & 1u) != 0u;
        results[round] = has_bias ? sum + vectors_load4(bias + j, 1u, left(n, j)) : sum;
        sum_numbers[round] = s;
    }
}

// Stores what project() gave this invocation in y0, y1 or y2, whose rows have n elements.
void store(vec4 results[STORE_ROUNDS], uint which, uint column, uint n) {
    UNROLL for (uint round = 0; round < STORE_ROUNDS; round++) {
        uint s = sum_numbers[round], i = first_row + s % ROWS, j = column + s / ROWS * 4u;
        uint count = s < SUMS && i < push.m ? left(n, j) : 0u;
        if (which == 0u) y0_store4(i * n + j, 1u, count, results[round]);
        else if (which == 1u) y1_store4(i * n + j, 1u, count, results[round]);
        else y2_store4(i * n + j, 1u, count, results[round]);
    }
}

void main() {
    load_code_books();
    const uint TILE_N = COLUMNS * GROUP_SIZE / TEAM;
    uint tiles_m = ceil_div(push.m, ROWS), tile = GROUP / tiles_m;
    uint start1 = ceil_div(push.n0, TILE_N), start2 = start1 + ceil_div(push.n1, TILE_N);  // w1's first tile, and w2's
    uint column = (tile - (tile < start1 ? 0u : tile < start2 ? start1 : start2)) * TILE_N + TEAM_INDEX * COLUMNS;
    first_row = GROUP % tiles_m * ROWS;
#if defined(INTEGER_DOTS)
    round_x_and_share_squares();
#endif
    vec4 results[STORE_ROUNDS], ups[STORE_ROUNDS];
    if (!y1_present || tile < start1) {
        project(results, 0u, FORMAT, column, push.n0, push.row0, push.bias0);
        if (GATED) {
            project(ups, 1u, FORMAT1, column, push.n1, push.row1, push.bias1);
            UNROLL for (uint round = 0; round < STORE_ROUNDS; round++) results[round] = activate(results[round], ACTIVATION) * ups[round];
        }
        store(results, 0u, column, push.n0);
    } else if (!y2_present || tile < start2) {
        project(results, 1u, FORMAT1, column, push.n1, push.row1, push.bias1);
        store(results, 1u, column, push.n1);
    } else {
        project(results, 2u, FORMAT2, column, push.n2, push.row2, push.bias2);
        store(results, 2u, column, push.n2);
    }
}
