// One pass of flash attention's backward kernel, which gives one gradient. backward.glsl has the formulas.
//
// A workgroup owns a tile of rows of that gradient, so no two add to the same element. It goes through the
// columns in blocks of 32, and computes their scores again. The rows are queries and the columns keys,
// or the reverse if TRANSPOSED. The pass for dQ comes first: it runs the online softmax, and leaves each
// query's maximum and factor to the others.
//
// As in tiled.comp, a team has ROWS rows. A member scores 4 columns of a block for those, and then adds
// all 32 columns' terms to its eighth of the workgroup's strip of the gradient.
#version 450
#include "include/common.glsl"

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
layout(constant_id = 13) const uint ROWS = 1;
layout(constant_id = 14) const uint STRIP_VEC4S = 8;
layout(constant_id = 15) const uint HEADS = 1;
layout(constant_id = 16) const uint HEADS_PER_KEY = 1;
layout(constant_id = 17) const uint HEADS_PER_VALUE = 1;
layout(constant_id = 18) const uint HEAD_DIM = 4;
layout(constant_id = 19) const uint VALUE_DIM = 4;
layout(constant_id = 20) const uint SHARING_BATCHES = 1;  // for DMASK: all that share the mask, or 1
layout(constant_id = 21) const uint SHARING_HEADS = 1;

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
#include "attention/team.glsl"

const uint Q = 0, K = 1, V = 2, GRAD = 3;  // the operands
const uint BLOCK = 32, DEPTH_VEC4S = 8, TILE = ROWS * TEAMS, MEMBER_VEC4S = STRIP_VEC4S / TEAM;
// Odd pitches, and column j at j % 4 * 8 + j / 4, keep the lanes of a read in different banks.
const uint ROW_PITCH = TILE + 1u, COLUMN_PITCH = BLOCK + 1u, WEIGHT_PITCH = TEAM + 1u;
const uint FIRST_COLUMN = DEPTH_VEC4S * ROW_PITCH, BOTH_FACTORS = FIRST_COLUMN + DEPTH_VEC4S * COLUMN_PITCH;
// This holds a part of the rows and of the columns, and later the columns' strip of what is summed.
shared vec4 staged[BOTH_FACTORS > BLOCK * STRIP_VEC4S ? BOTH_FACTORS : BLOCK * STRIP_VEC4S];
shared vec4 weights[TILE * WEIGHT_PITCH];  // P, and then dS

uint member, team, first_row;  // the team's row r is the tile's row r * TEAMS + team
// select_head() sets these.
uint batch, head, key_count, statistics_base, column_begin, column_end;
float deltas[ROWS], maxima[ROWS], factors[ROWS];  // of the team's rows, if they are queries

uint all_rows() { return TRANSPOSED ? push.keys : push.queries; }
uint all_columns() { return TRANSPOSED ? push.queries : push.keys; }
uint row_of(uint r) { return first_row + r * TEAMS + team; }
uint statistic_index(uint plane, uint query) { return statistics_base + plane * push.queries + query; }
float statistic(uint plane, uint query) { return statistics_load(statistic_index(plane, min(query, push.queries - 1u))); }
vec4 four_statistics(uint plane, uint query) { return statistics_load4(statistic_index(plane, query), 1u, left(push.queries, query)); }

void select_head(uint flat_head) {
    batch = flat_head / HEADS;
    head = flat_head % HEADS;
    statistics_base = flat_head * PLANES * push.queries;
    key_count = statistics_bits(statistic_index(KEY_COUNT, 0u));
    row_count = TRANSPOSED ? key_count : push.queries;
    column_count = TRANSPOSED ? push.queries : key_count;
    column_begin = visible_begin(first_row) / BLOCK * BLOCK;
    column_end = first_row < row_count ? visible_end(min(first_row + TILE, row_count) - 1u) : 0u;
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

mat4 four_staged(uint index, uint step) {
    return mat4(staged[index], staged[index + step], staged[index + 2u * step], staged[index + 3u * step]);
}

// Computes the dot products of the team's rows with this member's four columns of a block.
void multiply(out vec4 products[ROWS], uint of_queries, uint of_keys, uint width, uint block) {
    uint part = LANE % DEPTH_VEC4S, line = LANE / DEPTH_VEC4S;  // what this invocation stages
    const uint LINES = GROUP_SIZE / DEPTH_VEC4S;
    UNROLL for (uint r = 0; r < ROWS; r++) products[r] = vec4(0);
    [[dont_unroll]] for (uint d = 0; d < width; d += 4u * DEPTH_VEC4S) {
        barrier();
        UNROLL for (uint i = 0; i < TILE; i += LINES) {
            staged[part * ROW_PITCH + i + line] = load(TRANSPOSED ? of_keys : of_queries, first_row + i + line, d + 4u * part);
        }
        UNROLL for (uint i = 0; i < BLOCK; i += LINES) {
            uint j = i + line, place = j % 4u * TEAM + j / 4u;
            staged[FIRST_COLUMN + part * COLUMN_PITCH + place] = load(TRANSPOSED ? of_queries : of_keys, block + j, d + 4u * part);
        }
        barrier();
        [[dont_unroll]] for (uint i = 0; i < DEPTH_VEC4S; i++) {
            mat4 columns = four_staged(FIRST_COLUMN + i * COLUMN_PITCH + member, TEAM);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                vec4 row = staged[i * ROW_PITCH + r * TEAMS + team];
                UNROLL for (uint j = 0; j < 4u; j++) {
                    products[r][j] = fma(row.w, columns[j].w, fma(row.z, columns[j].z, fma(row.y, columns[j].y, fma(row.x, columns[j].x, products[r][j]))));
                }
            }
        }
    }
}

// Adds the weights times a block's rows of an operand, from element first_d on.
const uint SUM_VEC4S = ROWS * MEMBER_VEC4S;
void accumulate(inout vec4 sums[SUM_VEC4S], uint operand, uint block, uint first_d) {
    barrier();
    for (uint i = LANE; i < BLOCK * STRIP_VEC4S; i += GROUP_SIZE) {
        staged[i] = load(operand, block + i / STRIP_VEC4S, first_d + 4u * (i % STRIP_VEC4S));
    }
    barrier();
    [[dont_unroll]] for (uint j = 0; j < BLOCK / 4u; j++) {
        UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) {
            mat4 terms = four_staged(4u * j * STRIP_VEC4S + c * TEAM + member, STRIP_VEC4S);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                vec4 w = weights[(r * TEAMS + team) * WEIGHT_PITCH + j], sum = sums[r * MEMBER_VEC4S + c];
                UNROLL for (uint i = 0; i < 4u; i++) sum = fma(terms[i], vec4(w[i]), sum);
                sums[r * MEMBER_VEC4S + c] = sum;
            }
        }
    }
}

// Returns what the mask does to this tile's part of a block: ANY_VISIBLE and ANY_CHANGED.
uint mask_flags(uint block) {
    if (!summary_present) return mask_present ? ANY_VISIBLE | ANY_CHANGED : ANY_VISIBLE;
    uint index = push.mask_batch != 0u ? batch : 0u;
    if (push.mask_head != 0u) index = index * HEADS + head;
    if (push.mask_row != 0u) index = index * ceil_div(all_rows(), TILE) + first_row / TILE;
    return summary_bits(index * ceil_div(all_columns(), BLOCK) + block / BLOCK);
}

// Returns the flat head that is the nth to share an entry of the mask.
uint sharing_head(uint entry, uint n) {
    const uint MASK_HEADS = HEADS / SHARING_HEADS;
    return (entry / MASK_HEADS + n / SHARING_HEADS) * HEADS + entry % MASK_HEADS + n % SHARING_HEADS;
}

// Workgroups are numbered by head, then strip, then tile. A causal call's longest tiles start first.
void main() {
    uint width = RESULT == DMASK ? push.keys : RESULT == DV ? VALUE_DIM : HEAD_DIM;
    uint tiles = ceil_div(all_rows(), TILE);
    uint strips = y_present && RESULT != DMASK_SUMS ? ceil_div(width, 4u * STRIP_VEC4S) : 1u;
    uint first_d = GROUP / tiles % strips * 4u * STRIP_VEC4S, entry = GROUP / tiles / strips;
    first_row = (TRANSPOSED ? GROUP % tiles : tiles - 1u - GROUP % tiles) * TILE;
    member = PLACE % TEAM;
    team = PLACE / TEAM;

    float running_sum[ROWS];  // until the end, over this member's columns only
    vec4 sums[SUM_VEC4S];
    UNROLL for (uint r = 0; r < ROWS; r++) running_sum[r] = 0.0;
    UNROLL for (uint i = 0; i < SUM_VEC4S; i++) sums[i] = vec4(0);
    if (RESULT != DMASK) select_head(entry);

    // A strip of DMASK is one block, which stays while the heads that share it go by.
    uint steps = RESULT == DMASK ? SHARING_BATCHES * SHARING_HEADS : ceil_div(left(column_end, column_begin), BLOCK);
    [[dont_unroll]] for (uint step = 0; step < steps; step++) {
        if (RESULT == DMASK) select_head(sharing_head(entry, step));
        uint block = RESULT == DMASK ? first_d : column_begin + step * BLOCK, column = block + 4u * member;
        uint flags = mask_flags(block);
        if ((flags & ANY_VISIBLE) == 0u || block < column_begin || block >= column_end) continue;

        // S = Q K^T
        vec4 products[ROWS];
        multiply(products, Q, K, HEAD_DIM, block);
        bool unmasked = flags == ANY_VISIBLE && first_row + TILE <= row_count
            && block >= visible_begin(first_row + TILE - 1u) && block + BLOCK <= visible_end(first_row);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 scaled = products[r] * push.scale;
            uint mask_index = batch * push.mask_batch + head * push.mask_head + row_of(r) * push.mask_row + column * push.mask_step;
            if (unmasked && is_finite(total(scaled))) products[r] = max(scaled, LEAST_SCORE);
            else products[r] = masked_scores(products[r], row_of(r), column, mask_index, running_sum[r]);
        }

        if (RESULT == DQ) {
            float new_maxima[ROWS];
            UNROLL for (uint r = 0; r < ROWS; r++) new_maxima[r] = max(maxima[r], max_of(products[r]));
            reduce_over_team(new_maxima, MAXIMUM);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                float rescale = fast_exp_below(maxima[r], new_maxima[r]);
                maxima[r] = new_maxima[r];
                running_sum[r] *= rescale;
                UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) sums[r * MEMBER_VEC4S + c] *= rescale;
            }
        }

        // P waits in shared memory, which leaves its registers to dP.
        vec4 column_maxima = TRANSPOSED ? four_statistics(MAXIMUM_SCORE, column) : vec4(0);
        vec4 column_factors = TRANSPOSED ? four_statistics(FACTOR, column) : vec4(0);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 p = TRANSPOSED ? probabilities(products[r], column_maxima, column_factors)
                                : probabilities(products[r], vec4(maxima[r]), vec4(factors[r]));
            weights[(r * TEAMS + team) * WEIGHT_PITCH + member] = p;
            if (RESULT == DQ) running_sum[r] += total(p);
        }

        // dP = dO V^T, and dS = P * (dP - delta)
        if (RESULT != DV) {
            multiply(products, GRAD, V, VALUE_DIM, block);
            vec4 column_deltas = TRANSPOSED ? four_statistics(DELTA, column) : vec4(0);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                uint index = (r * TEAMS + team) * WEIGHT_PITCH + member;
                vec4 ds = weights[index] * (products[r] - (TRANSPOSED ? column_deltas : vec4(deltas[r])));
                if (RESULT >= DMASK) sums[r] += ds;
                else weights[index] = ds;
            }
        }
        if (RESULT < DMASK) accumulate(sums, RESULT == DQ ? K : RESULT == DK ? Q : GRAD, block, first_d);
    }

    if (RESULT == DMASK_SUMS) UNROLL for (uint r = 0; r < ROWS; r++) running_sum[r] = total(sums[r]);
    if (RESULT == DQ || RESULT == DMASK_SUMS) reduce_over_team(running_sum, SUM);
    UNROLL for (uint r = 0; r < ROWS; r++) {
        uint row = row_of(r), y_row = entry * all_rows() + row;
        float factor = RESULT == DQ || RESULT == DK ? push.scale : 1.0;
        if (RESULT == DQ) {
            vec2 normalizer = normalizers(maxima[r], running_sum[r], statistic(SINK, row));
            factor *= normalizer.x;
            if (row < push.queries && first_d == 0u && member == 0u) {
                statistics_store(statistic_index(MAXIMUM_SCORE, row), maxima[r]);
                statistics_store(statistic_index(FACTOR, row), normalizer.x);
                statistics_store(statistic_index(SINK_GRADIENT, row), -normalizer.y * deltas[r]);
            }
        }
        if (RESULT == DMASK_SUMS) {
            if (row < all_rows() && member == 0u) y_store(y_row, running_sum[r]);
        } else if (y_present) {
            UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) {
                uint d = first_d + 4u * (c * TEAM + member);
                y_store4(y_row * width + d, 1u, row < all_rows() ? left(width, d) : 0u, sums[r * MEMBER_VEC4S + c] * factor);
            }
        }
    }
}
