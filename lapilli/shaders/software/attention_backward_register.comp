// One pass of flash attention's backward kernel, with no barrier and no shared memory, for software drivers.
// The workgroup is exactly one subgroup. An invocation holds ROWS whole rows of the operands and of the
// gradient in registers; for each block it loads one column, and passes it to the other lanes.
// It gives dQ, dK and dV, but not a mask's gradient.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/common.glsl"
#include "attention/backward_operands.glsl"

const uint HEAD_VEC4S = (HEAD_DIM + 3u) / 4u, VALUE_VEC4S = (VALUE_DIM + 3u) / 4u;
const uint BLOCK_VEC4S = BLOCK / 4u, SCORE_VEC4S = ROWS * BLOCK_VEC4S;

// Adds four terms to each of a row's dot products with the block's columns, of which each lane has one.
void add_terms(inout vec4 products[SCORE_VEC4S], vec4 rows[ROWS], vec4 column) {
    UNROLL for (uint j = 0; j < BLOCK; j++) {
        vec4 w = subgroupShuffle(column, j);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 u = rows[r];
            float sum = products[r * BLOCK_VEC4S + j / 4u][j % 4u];
            products[r * BLOCK_VEC4S + j / 4u][j % 4u] = fma(u.w, w.w, fma(u.z, w.z, fma(u.y, w.y, fma(u.x, w.x, sum))));
        }
    }
}

// Returns what four lanes from the nth vec4 on hold.
vec4 from_lanes(float value, uint n) {
    return vec4(subgroupShuffle(value, 4u * n), subgroupShuffle(value, 4u * n + 1u),
                subgroupShuffle(value, 4u * n + 2u), subgroupShuffle(value, 4u * n + 3u));
}

void main() {
    locate_tile();
    team = gl_SubgroupInvocationID;
    select_head(entry);
    // The rows are those of Q and dO, or if TRANSPOSED those of K and V.
    vec4 score_rows[HEAD_VEC4S][ROWS], value_rows[VALUE_VEC4S][ROWS], sums[ROWS * STRIP_VEC4S];
    float running_sum[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) {
        running_sum[r] = 0.0;
        UNROLL for (uint d = 0; d < HEAD_VEC4S; d++) score_rows[d][r] = load(TRANSPOSED ? K : Q, row_of(r), 4u * d);
        UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) value_rows[d][r] = load(TRANSPOSED ? V : GRAD, row_of(r), 4u * d);
        UNROLL for (uint d = 0; d < STRIP_VEC4S; d++) sums[r * STRIP_VEC4S + d] = vec4(0);
    }

    uint block = column_begin;
    do {  // with no column to see, one pass changes nothing
        // S = Q K^T, and dP = dO V^T
        vec4 weights[SCORE_VEC4S], dp[SCORE_VEC4S], score_column[HEAD_VEC4S];
        UNROLL for (uint i = 0; i < SCORE_VEC4S; i++) weights[i] = dp[i] = vec4(0);
        UNROLL for (uint d = 0; d < HEAD_VEC4S; d++) score_column[d] = load(TRANSPOSED ? Q : K, block + team, 4u * d);
        UNROLL for (uint d = 0; d < HEAD_VEC4S; d++) add_terms(weights, score_rows[d], score_column[d]);
        if (RESULT != DV) UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) {
            add_terms(dp, value_rows[d], load(TRANSPOSED ? GRAD : V, block + team, 4u * d));
        }

        // P, and dS = P * (dP - delta)
        vec3 column = vec3(0);
        if (TRANSPOSED) column = vec3(statistic(MAXIMUM_SCORE, block + team), statistic(FACTOR, block + team), statistic(DELTA, block + team));
        float rescale[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) {
            float old_maximum = TRANSPOSED ? 0.0 : maxima[r];
            UNROLL for (uint j = 0; j < BLOCK_VEC4S; j++) {
                uint i = r * BLOCK_VEC4S + j, first_column = block + 4u * j;
                weights[i] = masked_scores(weights[i], row_of(r), first_column, mask_index(row_of(r), first_column), running_sum[r]);
                if (!TRANSPOSED) maxima[r] = max(maxima[r], max_of(weights[i]));
            }
            rescale[r] = TRANSPOSED ? 1.0 : fast_exp_below(old_maximum, maxima[r]);
            running_sum[r] *= rescale[r];
            UNROLL for (uint j = 0; j < BLOCK_VEC4S; j++) {
                uint i = r * BLOCK_VEC4S + j;
                vec4 p = TRANSPOSED ? probabilities(weights[i], from_lanes(column.x, j), from_lanes(column.y, j))
                                    : probabilities(weights[i], vec4(maxima[r]), vec4(1));
                running_sum[r] += total(p);
                weights[i] = RESULT == DV ? p : p * (dp[i] - (TRANSPOSED ? from_lanes(column.z, j) : vec4(deltas[r])));
            }
        }

        if (y_present) UNROLL for (uint d = 0; d < STRIP_VEC4S; d++) {
            vec4 terms = RESULT == DV ? load(GRAD, block + team, 4u * d) : score_column[d % HEAD_VEC4S];
            UNROLL for (uint r = 0; r < ROWS; r++) sums[r * STRIP_VEC4S + d] *= rescale[r];
            UNROLL for (uint j = 0; j < BLOCK; j++) {
                vec4 w = subgroupShuffle(terms, j);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    uint at = r * STRIP_VEC4S + d;
                    sums[at] = fma(vec4(weights[r * BLOCK_VEC4S + j / 4u][j % 4u]), w, sums[at]);
                }
            }
        }
        block += BLOCK;
    } while (block < column_end);

    UNROLL for (uint r = 0; r < ROWS; r++) {
        float factor = finish_row(row_of(r), maxima[r], running_sum[r], deltas[r], true);
        UNROLL for (uint d = 0; d < STRIP_VEC4S; d++) store(row_of(r), 4u * d, sums[r * STRIP_VEC4S + d] * factor);
    }
}
