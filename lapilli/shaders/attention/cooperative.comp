// Flash attention of float16 operands on the device's matrix hardware.
//
// A subgroup holds MATRIX_M queries and their accumulator as cooperative matrices. The softmax needs to
// know which lane has which element, so for each block of 32 keys the scores pass through shared memory
// to the lanes, and go back as float16 probabilities. Two lanes share each query: of every 16 columns,
// one takes the first 8 and the other the last. A lane does that for ROWS queries.
//
// The next block's keys and values are fetched into registers while this one is computed. RADV moves these
// loads down to just before the exponentials and P V. ordered_loads.glsl would be worse here: each lookup
// in the page table would then wait for the fetch before it.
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
// So many neighbouring lanes fetch from one value, and the padding keeps their chunks in different banks.
const uint VALUE_LANES = VALUE_VEC8S % 8u == 0u ? 8u : VALUE_VEC8S % 4u == 0u ? 4u : 2u;
const uint COLUMN_WORDS = 4u * PITCH, CHUNK_WORDS = CHUNK * COLUMN_WORDS + 32u / VALUE_LANES;
shared uint values[VALUE_VEC8S / 2u * CHUNK_WORDS];  // transposed: a word has two keys' elements
shared uvec4 exchanged[TILE_QUERIES * PITCH];       // queries, scores, probabilities or outputs
shared uvec4 staged_queries[FEW_REGISTERS ? TILE_QUERIES * KEY_PITCH : 1u];
shared float rescales[TILE_QUERIES];

MATRIX_A queries[QUERY_MATRICES];  // unless they stay in staged_queries
ACCUMULATOR products[CHUNK / MATRIX_N], accumulator[OUTPUT_MATRICES];
uint first_row, lane_half;  // the subgroup's first query in the tile, and which 8 columns of a chunk are this lane's

// Returns the place in the tile of this lane's query r.
uint row_of(uint r) { return first_row + gl_SubgroupInvocationID % (LANES / 2u) + r * (LANES / 2u); }

uvec4 zero_unless(bool condition, uvec4 bits) { return mix(uvec4(0), bits, bvec4(condition)); }
uvec4 packed(mat2x4 floats) { return uvec4(halves(floats[0]), halves(floats[1])); }

// Eight elements of a key or a value, as they lie in memory. Nothing waits for them until they are staged.
struct Fetched { uvec4 bits; bool is_present; };
// An invocation fetches so many of a block's keys, and so many pairs of its values.
const uint KEY_FETCHES = (BLOCK * KEY_VEC8S + GROUP_SIZE - 1u) / GROUP_SIZE;
const uint VALUE_FETCHES = (BLOCK / 2u * VALUE_VEC8S + GROUP_SIZE - 1u) / GROUP_SIZE;
// More than these would not fit the registers beside the queries and the accumulator.
const bool KEYS_AHEAD = !FEW_REGISTERS && KEY_FETCHES <= 4u, VALUES_AHEAD = !FEW_REGISTERS && VALUE_FETCHES <= 2u;
Fetched fetched_keys[KEY_FETCHES], fetched_values[2u * VALUE_FETCHES];

uvec4 as_float16(Fetched fetched, uint part) {
    return zero_unless(fetched.is_present, QUANTIZED ? packed(dequantized(fetched.bits, part)) : fetched.bits);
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

// These return which key of a block, or which pair of values, an invocation's fetch f is of, and which
// vec8 of it. Where the workgroup does not divide the block, the last fetch may lie outside and go unused.
uvec2 key_coordinates(uint f) {
    uint i = f * GROUP_SIZE + LANE;
    return uvec2(i / KEY_VEC8S, i % KEY_VEC8S);
}

uvec2 value_coordinates(uint f) {
    uint i = f * GROUP_SIZE + LANE, pair = i / VALUE_LANES;
    return uvec2(pair % (BLOCK / 2u), pair / (BLOCK / 2u) * VALUE_LANES + i % VALUE_LANES);
}

Fetched fetch_key(uint first_key, uint f) {
    Slot slot = slot_of(first_key + key_coordinates(f).x);
    uint d = 8u * key_coordinates(f).y, element = k_base + (d < push.head_dim ? d : 0u);
    uvec4 bits = QUANTIZED ? fetch_q8_vec8(slot.row, KEYS, element) : VEC8_BITS(k, slot.row * push.k_row + element);
    return Fetched(bits, d < push.head_dim && (slot.stored || !PAGED));  // a key past the end is masked later
}

// Fetches 2 f and 2 f + 1 are the even and the odd key of a pair.
Fetched fetch_value(uint first_key, uint f) {
    uvec2 at = value_coordinates(f / 2u);
    Slot slot = slot_of(first_key + 2u * at.x + f % 2u);
    uint d = first_column + 8u * at.y, element = v_base + (d < push.value_dim ? d : 0u);
    uvec4 bits = QUANTIZED ? fetch_q8_vec8(slot.row, VALUES, element) : VEC8_BITS(v, slot.row * push.v_row + element);
    return Fetched(bits, slot.stored);
}

void fetch_ahead(uint key) {
    if (KEYS_AHEAD) UNROLL for (uint f = 0; f < KEY_FETCHES; f++) fetched_keys[f] = fetch_key(key, f);
    if (VALUES_AHEAD) UNROLL for (uint f = 0; f < 2u * VALUE_FETCHES; f++) fetched_values[f] = fetch_value(key, f);
}

void stage_keys(uint key) {
    UNROLL for (uint f = 0; f < KEY_FETCHES; f++) {
        uvec2 at = key_coordinates(f);
        if (BLOCK * KEY_VEC8S % GROUP_SIZE != 0u && at.x >= BLOCK) break;
        keys[at.x * KEY_PITCH + at.y] = as_float16(KEYS_AHEAD ? fetched_keys[f] : fetch_key(key, f), KEYS);
    }
}

// A chunk's columns are staged in the order 0-3, 8-11, 4-7, 12-15, since columns 8 apart would share
// their banks. The accumulator has them in that order too.
void stage_values(uint key) {
    UNROLL for (uint f = 0; f < VALUE_FETCHES; f++) {
        uvec2 at = value_coordinates(f);
        if (BLOCK / 2u * VALUE_VEC8S % GROUP_SIZE != 0u && at.y >= VALUE_VEC8S) break;
        uvec4 even = as_float16(VALUES_AHEAD ? fetched_values[2u * f] : fetch_value(key, 2u * f), VALUES);
        uvec4 odd = as_float16(VALUES_AHEAD ? fetched_values[2u * f + 1u] : fetch_value(key, 2u * f + 1u), VALUES);
        uint start = at.y / 2u * CHUNK_WORDS + at.y % 2u * 4u * COLUMN_WORDS + at.x;
        UNROLL for (uint j = 0; j < 4u; j++) {
            uint column = j / 2u * 8u + j % 2u * 2u;
            values[start + column * COLUMN_WORDS] = (even[j] & 0xFFFFu) | (odd[j] << 16);
            values[start + (column + 1u) * COLUMN_WORDS] = (even[j] >> 16) | (odd[j] & 0xFFFF0000u);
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
        uint start = j * MATRIX_N / CHUNK * CHUNK_WORDS + j * MATRIX_N % CHUNK * COLUMN_WORDS;
        accumulator[j] = accumulator[j] * rescale;
        UNROLL for (uint i = 0; i < BLOCK; i += MATRIX_K) {
            MATRIX_B value_matrix;
            coopMatLoad(value_matrix, values, start + i / 2u, COLUMN_WORDS, BY_COLUMNS);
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
    if (split >= used_splits) return;
    first_row = gl_SubgroupID * MATRIX_M;
    lane_half = gl_SubgroupInvocationID / (LANES / 2u);
    uint key = next_visible_block(key_begin);
    if (key < key_end) fetch_ahead(key);
    load_queries();
    float running_max[ROWS], running_sum[ROWS];  // until the end, the sum is over this lane's keys only
    UNROLL for (uint r = 0; r < ROWS; r++) { running_max[r] = LEAST_SCORE; running_sum[r] = 0.0; }
    UNROLL for (uint j = 0; j < OUTPUT_MATRICES; j++) accumulator[j] = ZERO_ACCUMULATOR;

    while (key < key_end) {
        uint flags = mask_flags(key, BLOCK), next_key = next_visible_block(key + BLOCK);
        barrier();
        stage_keys(key);
        stage_values(key);
        fetch_ahead(next_key < key_end ? next_key : key);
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
            running_max[r] = max(old_max, max(lane_max, subgroupShuffleXor(lane_max, LANES / 2u)));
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
        key = next_key;
    }

    UNROLL for (uint r = 0; r < ROWS; r++) running_sum[r] += subgroupShuffleXor(running_sum[r], LANES / 2u);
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
            uint row = row_of(r), column = first_column + d + 8u * j + 4u * lane_half;
            vec4 accumulated = uintBitsToFloat(exchanged[row * PITCH + 2u * lane_half + j]) * UNBOOST;
            store_output(first_query + row, column, accumulated, running_max[r], running_sum[r] * UNBOOST);
        }
    }
}
