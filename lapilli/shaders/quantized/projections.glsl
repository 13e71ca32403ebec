// The body of a kernel of projections, after a dots.glsl.
uint weight_word(uint weight, uint i) {
    return weight == 0u ? READ_WORD(2, w0, i) : weight == 1u ? READ_WORD(3, w1, i) : READ_WORD(4, w2, i);
}

uvec4 weight_run(uint weight, uint i, uint word) {
    return weight == 0u ? READ_RUN(2, w0, i, word) : weight == 1u ? READ_RUN(3, w1, i, word) : READ_RUN(4, w2, i, word);
}

mat2x4 dense_vec8(Row row, uint i, uint within) {
    return row.weight == 0u ? READ_VEC8(2, w0, row, i, within) :
           row.weight == 1u ? READ_VEC8(3, w1, row, i, within) : READ_VEC8(4, w2, row, i, within);
}

uint first_row;
float squares[ROWS];  // of the elements of x that this invocation has read

vec4 x_quad(Row row, uint i, uint k, uint within) {
    vec4 quad = READ_QUAD(0, x, row, min(first_row + i, push.m - 1u) * push.x_row + k, within);
    squares[i] = fma(quad.w, quad.w, fma(quad.z, quad.z, fma(quad.y, quad.y, fma(quad.x, quad.x, squares[i]))));
    return NORM_WEIGHT ? quad * READ_QUAD(1, vectors, row, k, within) : quad;
}

// `results` has one for each turn, and `places` says which sum that is.
uint places[TURNS];

void project(out vec4 results[TURNS], uint weight, uint format, uint column, uvec3 sizes) {
    uint n = sizes.x, stride = sizes.y, bias = sizes.z;
    UNROLL for (uint i = 0; i < ROWS; i++) squares[i] = 0.0;
    vec4 sums[SUMS], all_squares[SUMS];
    dot_products(sums, Row(weight, format, 0u, push.k / 32u), Span(0u, stride, column, n), 0u, push.k / 32u);
    UNROLL for (uint s = 0; s < SUMS; s++) all_squares[s] = vec4(squares[s % ROWS]);
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        uint s;
        vec4 own = own_total(sums, turn, s);
        if (NORMED) own = op_divide(own, op_sqrt(own_total(all_squares, turn, s) / float(push.k) + push.eps));
        uint at = column + min(s, SUMS - 1u) / ROWS * 4u;
        results[turn] = (BIASED >> weight & 1u) != 0u ? own + vectors_load4(bias + at, 1u, left(n, at)) : own;
        places[turn] = s;
    }
}

#define PROJECT(results, i, format) project(results, i, format, column, uvec3(push.n##i, push.row##i, push.bias##i))
#define STORE(i) UNROLL for (uint turn = 0; turn < TURNS; turn++) { \
    uint s = places[turn], line = first_row + s % ROWS, at = column + s / ROWS * 4u; \
    y##i##_store4(line * push.n##i + at, 1u, s < SUMS && line < push.m ? left(push.n##i, at) : 0u, results[turn]); \
}

void main() {
    load_code_books();
    const uint WIDTH = COLUMNS * GROUP_SIZE / TEAM;
    uint down = ceil_div(push.m, ROWS), tile = GROUP / down;
    uint second = ceil_div(push.n0, WIDTH), third = second + ceil_div(push.n1, WIDTH);
    uint column = (tile - (tile < second ? 0u : tile < third ? second : third)) * WIDTH + TEAM_INDEX * COLUMNS;
    first_row = GROUP % down * ROWS;
    vec4 results[TURNS], others[TURNS];
    if (!y1_present || tile < second) {
        PROJECT(results, 0, FORMAT);
        if (GATED) {
            PROJECT(others, 1, FORMAT1);
            UNROLL for (uint turn = 0; turn < TURNS; turn++) results[turn] = activate(results[turn], ACTIVATION) * others[turn];
        }
        STORE(0)
    } else if (!y2_present || tile < third) {
        PROJECT(results, 1, FORMAT1);
        STORE(1)
    } else {
        PROJECT(results, 2, FORMAT2);
        STORE(2)
    }
}
