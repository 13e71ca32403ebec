// What the flash kernels of attention's backward pass share: their operands, and a workgroup's place.
//
// A dispatch gives one gradient, by the formulas in backward.glsl. A workgroup owns a tile of its rows, so
// no two add to the same element. It goes through the columns a block at a time, and computes their scores
// again. The rows are queries and the columns keys, or the reverse if TRANSPOSED. The pass for dQ comes
// first: it runs the online softmax, and leaves each query's maximum and factor to the others.
layout(push_constant) uniform Push {
    uint first_group, queries, keys;
    float scale;
    uint q_offset, q_batch, q_head, q_row, q_step;
    uint k_offset, k_batch, k_head, k_row, k_step;
    uint v_offset, v_batch, v_head, v_row, v_step;
    uint grad_offset, grad_batch, grad_head, grad_row, grad_step;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step;
    uint statistics_offset, summary_offset, y_offset;
} push;
// DMASK is dS, summed over the heads that share a mask. DMASK_SUMS is the sum of each row of dS.
const uint DQ = 0, DK = 1, DV = 2, DMASK = 3, DMASK_SUMS = 4;
layout(constant_id = 11) const uint RESULT = 0;
layout(constant_id = 12) const bool TRANSPOSED = false;  // the mask is then bound transposed too
layout(constant_id = 13) const uint ROWS = 1;            // that an invocation works on
layout(constant_id = 14) const uint STRIP_VEC4S = 8;     // of each row of the gradient, in a workgroup
layout(constant_id = 15) const uint HEADS = 1;
layout(constant_id = 16) const uint HEADS_PER_KEY = 1;
layout(constant_id = 17) const uint HEADS_PER_VALUE = 1;
layout(constant_id = 18) const uint HEAD_DIM = 4;
layout(constant_id = 19) const uint VALUE_DIM = 4;
layout(constant_id = 20) const uint SHARING_BATCHES = 1;  // for DMASK: all that share the mask, or 1
layout(constant_id = 21) const uint SHARING_HEADS = 1;
layout(constant_id = 22) const uint TILE_ROWS = 16;
layout(constant_id = 23) const uint BLOCK = 32;  // the columns that a workgroup takes at once

#include "include/elements.glsl"
INPUT(0, q)
INPUT(1, k)
INPUT(2, v)
INPUT(3, grad)
INPUT(4, mask)
INOUT(5, statistics)
INPUT(6, summary)  // of the mask, by mask_summary.comp
OUTPUT(7, y)
#include "attention/backward.glsl"

const uint Q = 0, K = 1, V = 2, GRAD = 3;
const uint SUMMED = RESULT == DQ ? K : RESULT == DK ? Q : GRAD;  // the operand of whose rows the gradient is a sum

uint team;  // the kernel sets this to which of the tile's teams the invocation is in
// locate_tile() sets these. The entry is the flat head, or for DMASK counts only the heads that the mask has.
uint entry, first_row, first_d;
// select_head() sets these.
uint batch, head, key_count, statistics_base, column_begin, column_end;
float deltas[ROWS], maxima[ROWS], factors[ROWS];  // of the team's rows, if they are queries

uint all_rows() { return TRANSPOSED ? push.keys : push.queries; }
uint all_columns() { return TRANSPOSED ? push.queries : push.keys; }
uint row_of(uint r) { return first_row + r * (TILE_ROWS / ROWS) + team; }
uint statistic_index(uint plane, uint query) { return statistics_base + plane * push.queries + query; }
float statistic(uint plane, uint query) { return statistics_load(statistic_index(plane, min(query, push.queries - 1u))); }
vec4 four_statistics(uint plane, uint query) { return statistics_load4(statistic_index(plane, query), 1u, left(push.queries, query)); }
uint mask_index(uint row, uint column) {
    return batch * push.mask_batch + head * push.mask_head + row * push.mask_row + column * push.mask_step;
}
uint y_width() { return RESULT == DMASK ? push.keys : RESULT == DV ? VALUE_DIM : HEAD_DIM; }

// Workgroups are numbered by entry, then strip, then tile. A causal call's longest tiles start first.
void locate_tile() {
    uint tiles = ceil_div(all_rows(), TILE_ROWS);
    uint strips = y_present && RESULT != DMASK_SUMS ? ceil_div(y_width(), 4u * STRIP_VEC4S) : 1u;
    entry = GROUP / tiles / strips;
    first_d = GROUP / tiles % strips * 4u * STRIP_VEC4S;
    first_row = (TRANSPOSED ? GROUP % tiles : tiles - 1u - GROUP % tiles) * TILE_ROWS;
}

void select_head(uint flat_head) {
    batch = flat_head / HEADS;
    head = flat_head % HEADS;
    statistics_base = flat_head * PLANES * push.queries;
    key_count = statistics_bits(statistic_index(KEY_COUNT, 0u));
    row_count = TRANSPOSED ? key_count : push.queries;
    column_count = TRANSPOSED ? push.queries : key_count;
    column_begin = visible_begin(first_row) / BLOCK * BLOCK;
    column_end = first_row < row_count ? visible_end(min(first_row + TILE_ROWS, row_count) - 1u) : 0u;
    if (TRANSPOSED) return;
    UNROLL for (uint r = 0; r < ROWS; r++) {
        deltas[r] = statistic(DELTA, row_of(r));
        maxima[r] = RESULT == DQ ? LEAST_SCORE : statistic(MAXIMUM_SCORE, row_of(r));
        factors[r] = RESULT == DQ ? 1.0 : statistic(FACTOR, row_of(r));
    }
}

// Loads four elements from d on of a query's or a key's row. What lies past either end is zeros.
vec4 load(uint operand, uint row, uint d) {
    bool exists = row < (operand == K || operand == V ? key_count : push.queries);
    uint n = exists ? left(operand == Q || operand == K ? HEAD_DIM : VALUE_DIM, d) : 0u;
    if (operand == Q) return q_load4(batch * push.q_batch + head * push.q_head + row * push.q_row + d * push.q_step, push.q_step, n);
    if (operand == K) return k_load4(batch * push.k_batch + head / HEADS_PER_KEY * push.k_head + row * push.k_row + d * push.k_step, push.k_step, n);
    if (operand == V) return v_load4(batch * push.v_batch + head / HEADS_PER_VALUE * push.v_head + row * push.v_row + d * push.v_step, push.v_step, n);
    return grad_load4(batch * push.grad_batch + head * push.grad_head + row * push.grad_row + d * push.grad_step, push.grad_step, n);
}

// Returns the factor of a row's sums. In the pass for dQ, one of the team also stores its statistics.
float finish_row(uint row, float maximum, float sum, float delta, bool is_leader) {
    if (RESULT != DQ) return RESULT == DK ? push.scale : 1.0;
    vec2 normalizer = normalizers(maximum, sum, statistic(SINK, row));
    if (is_leader && row < push.queries && first_d == 0u) {
        statistics_store(statistic_index(MAXIMUM_SCORE, row), maximum);
        statistics_store(statistic_index(FACTOR, row), normalizer.x);
        statistics_store(statistic_index(SINK_GRADIENT, row), -normalizer.y * delta);
    }
    return push.scale * normalizer.x;
}

// Stores four elements of a row of the gradient, from element d of the workgroup's strip on.
void store(uint row, uint d, vec4 values) {
    uint n = y_present && row < all_rows() ? left(y_width(), first_d + d) : 0u;
    y_store4((entry * all_rows() + row) * y_width() + first_d + d, 1u, n, values);
}
