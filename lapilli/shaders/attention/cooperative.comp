// Flash attention of float16 operands on the device's matrix hardware.
//
// A subgroup holds MATRIX_M queries and their accumulator as cooperative matrices. The softmax needs to
// know which lane has which element, so for each block of 32 keys the scores pass through shared memory
// to the lanes, and go back as float16 probabilities. Two lanes share each query: of every 16 columns,
// one takes the first 8 and the other the last. A lane does that for ROWS queries.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/matrices.glsl"
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "include/vec8.glsl"

const uint BLOCK = 32, CHUNK = 16;  // a chunk of columns passes through `exchanged` at a time
const uint KEY_VEC8S = KEY_VEC4S / 2u, VALUE_VEC8S = VALUE_VEC4S / 2u;
const uint QUERY_MATRICES = 4u * KEY_VEC4S / MATRIX_K, OUTPUT_MATRICES = 4u * VALUE_VEC4S / MATRIX_N;
const uint SCORE_VEC4S = 4u * ROWS;  // that a lane has in a block
// Probabilities are multiplied by 2^15, which keeps the small ones clear of float16's subnormals.
const float BOOST_EXPONENT = 15.0, UNBOOST = 1.0 / 32768.0;
// Odd pitches, counted in 16 bytes, put the rows that are read together in different banks.
const uint KEY_PITCH = KEY_VEC8S + 1u, PITCH = 5;
shared uvec4 keys[BLOCK * KEY_PITCH];
shared uint values[4u * VALUE_VEC4S * 4u * PITCH];  // transposed: a word has two keys' elements
shared uvec4 exchanged[TILE_QUERIES * PITCH];       // queries, scores, probabilities or outputs
shared uvec4 staged_queries[FEW_REGISTERS ? TILE_QUERIES * KEY_PITCH : 1u];
shared float rescales[TILE_QUERIES];

MATRIX_A queries[QUERY_MATRICES];  // unless they stay in staged_queries
ACCUMULATOR products[CHUNK / MATRIX_N], accumulator[OUTPUT_MATRICES];
uint first_row, lane_half;  // the subgroup's first query in the tile, and which 8 columns of a chunk are this lane's

// Returns the place in the tile of this lane's query r.
uint row_of(uint r) { return first_row + gl_SubgroupInvocationID / 2u + r * (LANES / 2u); }

uvec4 zero_unless(bool condition, uvec4 bits) { return mix(uvec4(0), bits, bvec4(condition)); }
uvec4 packed(mat2x4 floats) { return uvec4(halves(floats[0]), halves(floats[1])); }

// These return 8 elements from d on, as float16.
uvec4 load_key_vec8(uint key, uint d) {
    Slot slot = slot_of(key);
    uint element = k_base + (d < push.head_dim ? d : 0u);
    uvec4 bits = QUANTIZED ? packed(load_q8_vec8(slot.row, KEYS, element)) : VEC8_BITS(k, slot.row * push.k_row + element);
    return zero_unless(d < push.head_dim && (slot.stored || !PAGED), bits);  // a key past the end is masked later
}

uvec4 load_value_vec8(uint key, uint d) {
    Slot slot = slot_of(key);
    uint element = v_base + (d < push.value_dim ? d : 0u);
    uvec4 bits = QUANTIZED ? packed(load_q8_vec8(slot.row, VALUES, element)) : VEC8_BITS(v, slot.row * push.v_row + element);
    return zero_unless(slot.stored, bits);
}

void load_queries() {
    UNROLL for (uint chunk = 0; chunk < 4u * KEY_VEC4S; chunk += CHUNK) {
        UNROLL for (uint r = 0; r < ROWS; r++) {
            uint row = row_of(r), d = chunk + 8u * lane_half;
            uint start = q_base + min(first_query + row, push.queries - 1u) * push.q_row;
            uvec4 bits = zero_unless(d < push.head_dim, VEC8_BITS(q, start + (d < push.head_dim ? d : 0u)));
            if (FEW_REGISTERS) staged_queries[row * KEY_PITCH + d / 8u] = bits;
            else exchanged[row * PITCH + lane_half] = bits;
        }
        if (FEW_REGISTERS) continue;
        subgroup_barrier();
        UNROLL for (uint i = 0; i < CHUNK; i += MATRIX_K) {
            coopMatLoad(queries[(chunk + i) / MATRIX_K], exchanged, first_row * PITCH + i / 8u, PITCH, BY_ROWS);
        }
        subgroup_barrier();
    }
}

void stage_keys_and_values(uint key) {
    UNROLL for (uint s = 0; s < BLOCK * KEY_VEC8S; s += GROUP_SIZE) {
        uint i = s + LANE, row = i / KEY_VEC8S, d = i % KEY_VEC8S * 8u;
        if (BLOCK * KEY_VEC8S % GROUP_SIZE != 0u && row >= BLOCK) break;
        keys[row * KEY_PITCH + d / 8u] = load_key_vec8(key + row, d);
    }
    UNROLL for (uint s = 0; s < BLOCK / 2u * VALUE_VEC8S; s += GROUP_SIZE) {
        uint i = s + LANE, pair = i % (BLOCK / 2u), d = i / (BLOCK / 2u) * 8u;
        if (BLOCK / 2u * VALUE_VEC8S % GROUP_SIZE != 0u && d >= 8u * VALUE_VEC8S) break;
        uvec4 even = load_value_vec8(key + 2u * pair, first_column + d);
        uvec4 odd = load_value_vec8(key + 2u * pair + 1u, first_column + d);
        UNROLL for (uint j = 0; j < 4u; j++) {
            values[(d + 2u * j) * 4u * PITCH + pair] = (even[j] & 0xFFFFu) | (odd[j] << 16);
            values[(d + 2u * j + 1u) * 4u * PITCH + pair] = (even[j] >> 16) | (odd[j] & 0xFFFF0000u);
        }
    }
}

// Adds to `products` those of the queries' i-th matrix with one chunk of the block's keys.
void add_products(MATRIX_A query_matrix, uint chunk, uint i) {
    UNROLL for (uint j = 0; j < CHUNK / MATRIX_N; j++) {
        MATRIX_B key_matrix;
        coopMatLoad(key_matrix, keys, (chunk * CHUNK + j * MATRIX_N) * KEY_PITCH + i * MATRIX_K / 8u, KEY_PITCH, BY_COLUMNS);
        products[j] = coopMatMulAdd(query_matrix, key_matrix, products[j]);
    }
}

// Computes Q K^T for chunk 0 or 1 of the block's keys, and gives each lane two vec4s of it for each row.
void score_chunk(inout vec4 scores[SCORE_VEC4S], uint chunk) {
    if (FEW_REGISTERS) {
        UNROLL for (uint j = 0; j < CHUNK / MATRIX_N; j++) products[j] = ZERO_ACCUMULATOR;
        [[dont_unroll]] for (uint i = 0; i < QUERY_MATRICES; i++) {
            MATRIX_A query_matrix;
            coopMatLoad(query_matrix, staged_queries, first_row * KEY_PITCH + i * MATRIX_K / 8u, KEY_PITCH, BY_ROWS);
            add_products(query_matrix, chunk, i);
        }
    } else {
        UNROLL for (uint j = 0; j < CHUNK / MATRIX_N; j++) products[j] = ACCUMULATOR(0.0);
        UNROLL for (uint i = 0; i < QUERY_MATRICES; i++) add_products(queries[i], chunk, i);
    }
    UNROLL for (uint j = 0; j < CHUNK / MATRIX_N; j++) {
        coopMatStore(products[j], exchanged, first_row * PITCH + j * MATRIX_N / 4u, PITCH, BY_ROWS);
    }
    subgroup_barrier();
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint j = 0; j < 2u; j++) {
        scores[4u * r + 2u * chunk + j] = uintBitsToFloat(exchanged[row_of(r) * PITCH + 2u * lane_half + j]);
    }
    subgroup_barrier();
}

// Rescales the accumulator and adds P V, with the factors and the probabilities that the lanes have left.
void accumulate() {
    ACCUMULATOR rescale;
    coopMatLoad(rescale, rescales, first_row, 0, BY_COLUMNS);
    MATRIX_A probabilities[BLOCK / MATRIX_K];
    UNROLL for (uint i = 0; i < BLOCK; i += MATRIX_K) {
        coopMatLoad(probabilities[i / MATRIX_K], exchanged, first_row * PITCH + i / 8u, PITCH, BY_ROWS);
    }
    UNROLL for (uint j = 0; j < OUTPUT_MATRICES; j++) {
        accumulator[j] = accumulator[j] * rescale;
        UNROLL for (uint i = 0; i < BLOCK; i += MATRIX_K) {
            MATRIX_B value_matrix;
            coopMatLoad(value_matrix, values, j * MATRIX_N * 4u * PITCH + i / 2u, 4u * PITCH, BY_COLUMNS);
            accumulator[j] = coopMatMulAdd(probabilities[i / MATRIX_K], value_matrix, accumulator[j]);
        }
    }
}

// Skips the blocks that the mask hides. A `continue` in the main loop would make Intel's compiler keep
// a second copy of the accumulator.
uint next_visible_block(uint key) {
    while (summary_present && key < key_end && (mask_flags(key, BLOCK) & ANY_VISIBLE) == 0u) key += BLOCK;
    return key;
}

void main() {
    locate_tile();
    first_row = gl_SubgroupID * MATRIX_M;
    lane_half = gl_SubgroupInvocationID % 2u;
    load_queries();
    float running_max[ROWS], running_sum[ROWS];  // until the end, the sum is over this lane's keys only
    UNROLL for (uint r = 0; r < ROWS; r++) { running_max[r] = LEAST_SCORE; running_sum[r] = 0.0; }
    UNROLL for (uint j = 0; j < OUTPUT_MATRICES; j++) accumulator[j] = ZERO_ACCUMULATOR;

    for (uint key = next_visible_block(key_begin); key < key_end; key = next_visible_block(key + BLOCK)) {
        uint flags = mask_flags(key, BLOCK);
        barrier();
        stage_keys_and_values(key);
        barrier();

        vec4 scores[SCORE_VEC4S];
        score_chunk(scores, 0u);
        score_chunk(scores, 1u);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            uint row = row_of(r);
            mat4 s = mat4(scores[4u * r], scores[4u * r + 1u], scores[4u * r + 2u], scores[4u * r + 3u]);
            // With such a scale, no product of float16 operands overflows, or falls below LEAST_SCORE.
            bool unmasked = is_unmasked(flags, first_query + first_row, key) && abs(push.scale) < 1e20;
            if (unmasked && is_finite(total(s[0] + s[1] + s[2] + s[3]))) {
                s *= push.scale;
            } else UNROLL for (uint i = 0; i < 4u; i++) {
                s[i] = masked_scores(s[i], first_query + row, key + i / 2u * CHUNK + 8u * lane_half + i % 2u * 4u, running_sum[r]);
            }
            float old_max = running_max[r], lane_max = max_of(max(max(s[0], s[1]), max(s[2], s[3])));
            running_max[r] = max(old_max, max(lane_max, subgroupShuffleXor(lane_max, 1u)));
            float rescale = fast_exp_below(old_max, running_max[r]);
            if (lane_half == 0u) rescales[row] = rescale;
            mat4 p;
            UNROLL for (uint i = 0; i < 4u; i++) p[i] = fast_exp_below(s[i], running_max[r], BOOST_EXPONENT);
            running_sum[r] = running_sum[r] * rescale + total(p[0] + p[1] + p[2] + p[3]);
            exchanged[row * PITCH + lane_half] = uvec4(halves(p[0]), halves(p[1]));
            exchanged[row * PITCH + 2u + lane_half] = uvec4(halves(p[2]), halves(p[3]));
        }
        subgroup_barrier();
        accumulate();
    }

    UNROLL for (uint r = 0; r < ROWS; r++) running_sum[r] += subgroupShuffleXor(running_sum[r], 1u);
    [[dont_unroll]] for (uint d = 0; d < 4u * VALUE_VEC4S; d += CHUNK) {
        subgroup_barrier();
        // Indexed by d, the accumulator would live in memory.
        UNROLL for (uint known = 0; known < 4u * VALUE_VEC4S; known += CHUNK) if (known == d) {
            UNROLL for (uint j = 0; j < CHUNK / MATRIX_N; j++) {
                coopMatStore(accumulator[known / MATRIX_N + j], exchanged, first_row * PITCH + j * MATRIX_N / 4u, PITCH, BY_ROWS);
            }
        }
        subgroup_barrier();
        UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint j = 0; j < 2u; j++) {
            uint row = row_of(r), i = 2u * lane_half + j;
            vec4 accumulated = uintBitsToFloat(exchanged[row * PITCH + i]) * UNBOOST;
            store_output(first_query + row, first_column + d + 4u * i, accumulated, running_max[r], running_sum[r] * UNBOOST);
        }
    }
}
