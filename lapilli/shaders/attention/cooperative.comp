// Attention of float16 operands on the device's matrix hardware.
// A subgroup holds MATRIX_M queries and their sums as matrices. For each 32 keys its scores pass
// through shared memory to the lanes, two for each query, and come back as float16 weights.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/matrices.glsl"
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "attention/softmax.glsl"
#include "include/vec8.glsl"

const uint KEYS = 32, RUN = 16;  // RUN columns of sums are handed over at a time
const uint KEY_OCTETS = KEY_QUADS / 2u, VALUE_OCTETS = VALUE_QUADS / 2u;
const uint DEEP = 4u * KEY_QUADS / MATRIX_K, WIDE = 4u * VALUE_QUADS / MATRIX_N;
const float BOOST = 15.0;  // keeps small weights clear of float16's subnormals
const float UNBOOST = 1.0 / 32768.0;
// Odd pitches, counted in 16 bytes, put the rows that are read together in different banks.
const uint KEY_PITCH = KEY_OCTETS + 1u, PITCH = 5;
shared uvec4 keys[KEYS * KEY_PITCH];
shared uint values[4u * VALUE_QUADS * 4u * PITCH];  // transposed: a word has two keys' elements
shared uvec4 passed[TILE_QUERIES * PITCH];          // queries, scores, weights or results
shared uvec4 parked[FEW_REGISTERS ? TILE_QUERIES * KEY_PITCH : 1u];  // the queries, where registers are few
shared float rescales[TILE_QUERIES];

uvec4 only_if(bool kept, uvec4 octet) { return mix(uvec4(0), octet, bvec4(kept)); }

uvec4 narrowed(mat2x4 eight) { return uvec4(halves(eight[0]), halves(eight[1])); }

uvec4 key_octet(uint key, uint d) {
    Slot slot = slot_of(key);
    uint element = k_base + (d < push.width ? d : 0u);
    uvec4 octet = QUANTIZED ? narrowed(q8_octet(slot.row, KEY_SIDE, element)) : VEC8_BITS(k, slot.row * push.k_row + element);
    return only_if(d < push.width && (slot.stored || !PAGED), octet);  // the score of a key past the end is dropped
}

uvec4 value_octet(uint key, uint d) {
    Slot slot = slot_of(key);
    uint element = v_base + (d < push.value_width ? d : 0u);
    uvec4 octet = QUANTIZED ? narrowed(q8_octet(slot.row, VALUE_SIDE, element)) : VEC8_BITS(v, slot.row * push.v_row + element);
    return only_if(slot.stored, octet);
}

void stage(uint key) {
    UNROLL for (uint s = 0; s < KEYS * KEY_OCTETS; s += GROUP_SIZE) {
        uint i = s + LANE, row = i / KEY_OCTETS, d = i % KEY_OCTETS * 8u;
        if (KEYS * KEY_OCTETS % GROUP_SIZE != 0u && row >= KEYS) break;
        keys[row * KEY_PITCH + d / 8u] = key_octet(key + row, d);
    }
    UNROLL for (uint s = 0; s < KEYS / 2u * VALUE_OCTETS; s += GROUP_SIZE) {
        uint i = s + LANE, pair = i % (KEYS / 2u), d = i / (KEYS / 2u) * 8u;
        if (KEYS / 2u * VALUE_OCTETS % GROUP_SIZE != 0u && d >= 8u * VALUE_OCTETS) break;
        uvec4 even = value_octet(key + 2u * pair, first_value + d), odd = value_octet(key + 2u * pair + 1u, first_value + d);
        UNROLL for (uint j = 0; j < 4u; j++) {
            values[(d + 2u * j) * 4u * PITCH + pair] = even[j] & 0xFFFFu | odd[j] << 16;
            values[(d + 2u * j + 1u) * 4u * PITCH + pair] = even[j] >> 16 | odd[j] & 0xFFFF0000u;
        }
    }
}

// A lane has ROWS queries, and in each run of 16 columns the first or the last 8.
#define EACH_ROW UNROLL for (uint r = 0, row = top_row + gl_SubgroupInvocationID / 2u; r < ROWS; r++, row += LANES / 2u)
#define PASS(sums, first) \
    UNROLL for (uint part = 0; part < RUN / MATRIX_N; part++) \
        coopMatStore(sums[(first) / MATRIX_N + part], passed, top_row * PITCH + part * MATRIX_N / 4u, PITCH, BY_ROWS)
#define TAKE_SCORES(run) \
    subgroup_barrier(); \
    EACH_ROW UNROLL for (uint h = 0; h < 2u; h++) scores[4u * r + 2u * run + h] = uintBitsToFloat(passed[row * PITCH + 2u * side + h]); \
    subgroup_barrier()

MATRIX_A queries[DEEP];
ACCUMULATOR products[RUN / MATRIX_N], sums[WIDE];

void add_products(MATRIX_A rows, uint run, uint d) {
    UNROLL for (uint j = 0; j < RUN / MATRIX_N; j++) {
        MATRIX_B columns;
        coopMatLoad(columns, keys, (run * RUN + j * MATRIX_N) * KEY_PITCH + d * MATRIX_K / 8u, KEY_PITCH, BY_COLUMNS);
        products[j] = coopMatMulAdd(rows, columns, products[j]);
    }
}

void find_scores(uint run, uint top_row) {
    if (FEW_REGISTERS) {
        UNROLL for (uint j = 0; j < RUN / MATRIX_N; j++) products[j] = ZERO_ACCUMULATOR;
        [[dont_unroll]] for (uint d = 0; d < DEEP; d++) {
            MATRIX_A rows;
            coopMatLoad(rows, parked, top_row * KEY_PITCH + d * MATRIX_K / 8u, KEY_PITCH, BY_ROWS);
            add_products(rows, run, d);
        }
    } else {
        UNROLL for (uint j = 0; j < RUN / MATRIX_N; j++) products[j] = ACCUMULATOR(0.0);
        UNROLL for (uint d = 0; d < DEEP; d++) add_products(queries[d], run, d);
    }
    PASS(products, 0u);
}

// A `continue` in the main loop would make Intel's compiler keep a second copy of the sums.
uint next_shown(uint key) {
    while (blocks_present && key < key_end && (mask_effects(key, KEYS) & SHOWS) == 0u) key += KEYS;
    return key;
}

void main() {
    locate_tile();
    uint top_row = gl_SubgroupID * MATRIX_M, side = gl_SubgroupInvocationID % 2u;
    UNROLL for (uint d = 0; d < 4u * KEY_QUADS; d += RUN) {
        EACH_ROW {
            uint at = d + 8u * side, line = q_base + min(first_query + row, push.queries - 1u) * push.q_row;
            uvec4 octet = only_if(at < push.width, VEC8_BITS(q, line + (at < push.width ? at : 0u)));
            if (FEW_REGISTERS) parked[row * KEY_PITCH + at / 8u] = octet;
            else passed[row * PITCH + side] = octet;
        }
        if (FEW_REGISTERS) continue;
        subgroup_barrier();
        UNROLL for (uint i = 0; i < RUN; i += MATRIX_K) {
            coopMatLoad(queries[(d + i) / MATRIX_K], passed, top_row * PITCH + i / 8u, PITCH, BY_ROWS);
        }
        subgroup_barrier();
    }
    float top[ROWS], weight[ROWS];  // weight counts this lane's keys only, until the end
    EACH_ROW { top[r] = FLOOR; weight[r] = 0.0; }
    UNROLL for (uint j = 0; j < WIDE; j++) sums[j] = ZERO_ACCUMULATOR;

    for (uint key = next_shown(key_begin); key < key_end; key = next_shown(key + KEYS)) {
        uint effects = mask_effects(key, KEYS);
        barrier();
        stage(key);
        barrier();

        vec4 scores[ROWS * 4u];
        find_scores(0u, top_row);
        TAKE_SCORES(0u);
        find_scores(1u, top_row);
        TAKE_SCORES(1u);

        EACH_ROW {
            mat4 s = mat4(scores[4u * r], scores[4u * r + 1u], scores[4u * r + 2u], scores[4u * r + 3u]);
            // With such a scale, no product of float16 operands overflows, or falls below FLOOR.
            bool plain = is_plain(effects, first_query + top_row, key) && abs(push.scale) < 1e20;
            if (plain && is_finite(total(s[0] + s[1] + s[2] + s[3]))) {
                s *= push.scale;
            } else {
                UNROLL for (uint i = 0; i < 4u; i++) {
                    s[i] = masked_scores(s[i], first_query + row, key + i / 2u * RUN + 8u * side + i % 2u * 4u, weight[r]);
                }
            }
            float old = top[r], best = highest(max(max(s[0], s[1]), max(s[2], s[3])));
            top[r] = max(old, max(best, subgroupShuffleXor(best, 1u)));
            float rescale = rescaling(old, top[r]);
            if (side == 0u) rescales[row] = rescale;
            UNROLL for (uint i = 0; i < 4u; i++) s[i] = boosted_weights(s[i], top[r], BOOST);
            weight[r] = weight[r] * rescale + total(s[0] + s[1] + s[2] + s[3]);
            passed[row * PITCH + side] = uvec4(halves(s[0]), halves(s[1]));
            passed[row * PITCH + 2u + side] = uvec4(halves(s[2]), halves(s[3]));
        }
        subgroup_barrier();

        ACCUMULATOR rescale;
        coopMatLoad(rescale, rescales, top_row, 0, BY_COLUMNS);
        MATRIX_A weights[KEYS / MATRIX_K];
        UNROLL for (uint i = 0; i < KEYS; i += MATRIX_K) coopMatLoad(weights[i / MATRIX_K], passed, top_row * PITCH + i / 8u, PITCH, BY_ROWS);
        UNROLL for (uint j = 0; j < WIDE; j++) {
            sums[j] = sums[j] * rescale;
            UNROLL for (uint i = 0; i < KEYS; i += MATRIX_K) {
                MATRIX_B columns;
                coopMatLoad(columns, values, j * MATRIX_N * 4u * PITCH + i / 2u, 4u * PITCH, BY_COLUMNS);
                sums[j] = coopMatMulAdd(weights[i / MATRIX_K], columns, sums[j]);
            }
        }
    }

    EACH_ROW weight[r] += subgroupShuffleXor(weight[r], 1u);
    [[dont_unroll]] for (uint d = 0; d < 4u * VALUE_QUADS; d += RUN) {
        subgroup_barrier();
        UNROLL for (uint known = 0; known < 4u * VALUE_QUADS; known += RUN) if (known == d) PASS(sums, known);
        subgroup_barrier();
        EACH_ROW UNROLL for (uint h = 0; h < 2u; h++) {
            uint i = 2u * side + h;
            finish(first_query + row, first_value + d + 4u * i, uintBitsToFloat(passed[row * PITCH + i]) * UNBOOST, top[r], weight[r] * UNBOOST);
        }
    }
}
