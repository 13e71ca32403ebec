// One pass of flash attention's backward kernel, through shared memory. backward_operands.glsl describes it.
//
// As in tiled.comp, a team has ROWS rows. A member scores 4 columns of a block for those, and then adds
// all 32 columns' terms to its eighth of the workgroup's strip of the gradient.
#version 450
#include "include/common.glsl"

#include "attention/backward_operands.glsl"
#include "attention/team.glsl"

const uint DEPTH_VEC4S = 8, MEMBER_VEC4S = STRIP_VEC4S / TEAM;
// Odd pitches, and column j at j % 4 * 8 + j / 4, keep the lanes of a read in different banks.
const uint ROW_PITCH = TILE_ROWS + 1u, COLUMN_PITCH = BLOCK + 1u, WEIGHT_PITCH = TEAM + 1u;
const uint COLUMNS_START = DEPTH_VEC4S * ROW_PITCH, BOTH_FACTORS = COLUMNS_START + DEPTH_VEC4S * COLUMN_PITCH;
// This holds a part of the rows and of the columns, and later the columns' strip of what is summed.
shared vec4 staged[BOTH_FACTORS > BLOCK * STRIP_VEC4S ? BOTH_FACTORS : BLOCK * STRIP_VEC4S];
shared vec4 weights[TILE_ROWS * WEIGHT_PITCH];  // P, and then dS
uint member;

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
        UNROLL for (uint i = 0; i < TILE_ROWS; i += LINES) {
            staged[part * ROW_PITCH + i + line] = load(TRANSPOSED ? of_keys : of_queries, first_row + i + line, d + 4u * part);
        }
        UNROLL for (uint i = 0; i < BLOCK; i += LINES) {
            uint j = i + line, place = j % 4u * TEAM + j / 4u;
            staged[COLUMNS_START + part * COLUMN_PITCH + place] = load(TRANSPOSED ? of_queries : of_keys, block + j, d + 4u * part);
        }
        barrier();
        [[dont_unroll]] for (uint i = 0; i < DEPTH_VEC4S; i++) {
            mat4 columns = four_staged(COLUMNS_START + i * COLUMN_PITCH + member, TEAM);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                vec4 row = staged[i * ROW_PITCH + r * TEAMS + team];
                UNROLL for (uint j = 0; j < 4u; j++) {
                    products[r][j] = fma(row.w, columns[j].w, fma(row.z, columns[j].z, fma(row.y, columns[j].y, fma(row.x, columns[j].x, products[r][j]))));
                }
            }
        }
    }
}

// Adds the weights times the workgroup's strip of a block's rows of SUMMED.
const uint SUM_VEC4S = ROWS * MEMBER_VEC4S;
void accumulate(inout vec4 sums[SUM_VEC4S], uint block) {
    barrier();
    for (uint i = LANE; i < BLOCK * STRIP_VEC4S; i += GROUP_SIZE) {
        staged[i] = load(SUMMED, block + i / STRIP_VEC4S, first_d + 4u * (i % STRIP_VEC4S));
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
    if (push.mask_row != 0u) index = index * ceil_div(all_rows(), TILE_ROWS) + first_row / TILE_ROWS;
    if (push.mask_step != 0u) index = index * ceil_div(all_columns(), BLOCK) + block / BLOCK;
    return summary_bits(index);
}

// Returns the flat head that is the nth to share the workgroup's entry of the mask.
uint sharing_head(uint n) {
    const uint MASK_HEADS = HEADS / SHARING_HEADS;
    return (entry / MASK_HEADS + n / SHARING_HEADS) * HEADS + entry % MASK_HEADS + n % SHARING_HEADS;
}

void main() {
    locate_tile();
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
        if (RESULT == DMASK) select_head(sharing_head(step));
        uint block = RESULT == DMASK ? first_d : column_begin + step * BLOCK, column = block + 4u * member;
        uint flags = mask_flags(block);
        if ((flags & ANY_VISIBLE) == 0u || block < column_begin || block >= column_end) continue;

        // S = Q K^T
        vec4 products[ROWS];
        multiply(products, Q, K, HEAD_DIM, block);
        bool unmasked = flags == ANY_VISIBLE && first_row + TILE_ROWS <= row_count
            && block >= visible_begin(first_row + TILE_ROWS - 1u) && block + BLOCK <= visible_end(first_row);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 scaled = products[r] * push.scale;
            if (unmasked && is_finite(total(scaled))) products[r] = max(scaled, LEAST_SCORE);
            else products[r] = masked_scores(products[r], row_of(r), column, mask_index(row_of(r), column), running_sum[r]);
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
        if (RESULT < DMASK) accumulate(sums, block);
    }

    if (RESULT == DMASK_SUMS) UNROLL for (uint r = 0; r < ROWS; r++) running_sum[r] = total(sums[r]);
    if (RESULT == DQ || RESULT == DMASK_SUMS) reduce_over_team(running_sum, SUM);
    UNROLL for (uint r = 0; r < ROWS; r++) {
        float factor = finish_row(row_of(r), maxima[r], running_sum[r], deltas[r], member == 0u);
        if (RESULT == DMASK_SUMS) {
            if (row_of(r) < all_rows() && member == 0u) y_store(entry * all_rows() + row_of(r), running_sum[r]);
        } else {
            UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) store(row_of(r), 4u * (c * TEAM + member), sums[r * MEMBER_VEC4S + c] * factor);
        }
    }
}
