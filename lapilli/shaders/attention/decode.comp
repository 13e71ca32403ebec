// Attention for few queries, which is bound by reading the keys and values once.
// Its ROWS are the TILE_QUERIES queries of FOLD heads that share their keys. For each GROUP_SIZE
// keys, an invocation scores one key for all rows, then adds a share of the values to one quad.
#version 450
#define SUBGROUP_ARITHMETIC
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "attention/softmax.glsl"
#include "include/vec8.glsl"

layout(constant_id = 16) const bool KEY_OCTETS = false;  // the keys are made of aligned octets
const uint SHARES = GROUP_SIZE / VALUE_QUADS;
// Values that are loaded together. With their slots, four would spill on Intel beside many rows.
const uint LOADS = PAGED && ROWS > 6u ? 2u : 4u;
shared vec4 queries[KEY_QUADS * ROWS];
shared float weights[GROUP_SIZE * ROWS];
shared int tops[ROWS];  // as ranks, which an atomic can compare
shared vec4 partial[GROUP_SIZE];
// Each key's slot passes from the invocation that scores it to those that add its value.
const uint UNSTORED = 0x80000000u;
shared uint slots[PAGED ? GROUP_SIZE : 1u];

Slot passed_slot(uint index) {
    uint word = slots[index];
    return Slot(word & ~UNSTORED, word < UNSTORED);
}

float ranked(int rank) { return intBitsToFloat(rank < 0 ? -rank | int(0x80000000) : rank); }

// As `score`, for one key.
float score_one(float product, uint row, uint key, inout float weight) {
    uint query = row % TILE_QUERIES;
    bool kept = key < min(key_end, past_seen(query)) && key >= first_seen(query);
    vec4 value = vec4(product * push.scale);
    if (mask_present) {
        uint place = mask_base + row / TILE_QUERIES * push.mask_head + query * push.mask_row;
        uint bits = mask_bits(place + min(key, key_end - 1u) * push.mask_step);
        vec4 added = mask_type == BOOL ? vec4(0) : as_floats(uvec4(bits), mask_type);
        kept = kept && (mask_type == BOOL ? bits != 0u : !is_minus_infinity(added).x);
        value += added;
    }
    return settled(value, bvec4(kept && !is_minus_infinity(value).x), weight).x;
}

void main() {
    locate_tile();
    for (uint i = LANE; i < KEY_QUADS * ROWS; i += GROUP_SIZE) {
        uint row = i % ROWS, d = i / ROWS * 4u;
        uint line = q_base + row / TILE_QUERIES * push.q_head + row % TILE_QUERIES * push.q_row;
        queries[i] = q_load4(line + d * push.q_step, push.q_step, left(push.width, d));
    }
    if (LANE < ROWS) tops[LANE] = rank_of(FLOOR);
    barrier();
    uint quad = LANE % VALUE_QUADS, share = LANE / VALUE_QUADS;
    uint column = first_value + 4u * quad < push.value_width ? first_value + 4u * quad : 0u;
    float top[ROWS], weight[ROWS];  // weight counts this invocation's keys only, until the end
    vec4 sums[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) { top[r] = FLOOR; weight[r] = 0.0; sums[r] = vec4(0); }

    for (uint key = key_begin; key < key_end; key += GROUP_SIZE) {
        if ((mask_effects(key, GROUP_SIZE) & SHOWS) == 0u) continue;
        Slot slot = slot_of(key + LANE);
        uint line = k_base + slot.row * push.k_row;
        float scores[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) scores[r] = 0.0;
        [[dont_unroll]] for (uint d = 0; d < KEY_QUADS; d += 4u) {
            mat2x4 pieces[2];
            UNROLL for (uint i = 0; i < 4u; i += 2u) {
                uint at = 4u * (d + i);
                if (QUANTIZED) {  // past the width the queries are zero, so any octet will do
                    pieces[i / 2u] = q8_octet(slot.row, KEY_SIDE, k_base + (at < push.width ? at : 0u));
                } else if (KEY_OCTETS) {
                    pieces[i / 2u] = VEC8_FLOATS(k, line + at);
                } else UNROLL for (uint h = 0; h < 2u; h++, at += 4u) {
                    pieces[i / 2u][h] = k_load4(line + at * push.k_step, push.k_step, left(push.width, at));
                }
            }
            UNROLL for (uint i = 0; i < 4u; i++) {
                UNROLL for (uint r = 0; r < ROWS; r++) scores[r] += dot(pieces[i / 2u][i % 2u], queries[(d + i) * ROWS + r]);
            }
        }
        UNROLL for (uint r = 0; r < ROWS; r++) {
            scores[r] = score_one(slot.stored || !PAGED ? scores[r] : 0.0, r, key + LANE, weight[r]);
            int best = subgroupMax(rank_of(scores[r]));
            if (subgroupElect()) atomicMax(tops[r], best);
        }
        barrier();
        if (PAGED) slots[LANE] = slot.row | (slot.stored ? 0u : UNSTORED);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            float old = top[r];
            top[r] = ranked(tops[r]);
            float rescale = rescaling(old, top[r]), mine = rescaling(scores[r], top[r]);
            weights[LANE * ROWS + r] = mine;
            weight[r] = weight[r] * rescale + mine;
            sums[r] *= rescale;
        }
        barrier();
        [[dont_unroll]] for (uint run = share; run < min(GROUP_SIZE, key_end - key); run += LOADS * SHARES) {
            mat4 loaded;
            UNROLL for (uint i = 0; i < LOADS; i++) {
                Slot from = PAGED ? passed_slot(run + i * SHARES) : slot_of(key + run + i * SHARES);
                uint place = v_base + from.row * push.v_row + column * push.v_step;
                vec4 value = QUANTIZED ? q8_quad(from.row, VALUE_SIDE, v_base + column)
                                       : v_load4(place, push.v_step, v_pattern == QUADS ? 4u : push.value_width - column);
                loaded[i] = mix(vec4(0), value, bvec4(from.stored));
            }
            UNROLL for (uint i = 0; i < LOADS; i++) {
                UNROLL for (uint r = 0; r < ROWS; r++) sums[r] += loaded[i] * weights[(run + i * SHARES) * ROWS + r];
            }
        }
    }

    barrier();
    UNROLL for (uint r = 0; r < ROWS; r++) {
        float whole = subgroupAdd(weight[r]);
        if (subgroupElect()) weights[gl_SubgroupID * ROWS + r] = whole;
    }
    uint first_plane = plane;
    for (uint r = 0; r < ROWS; r++) {
        // Mesa unrolls no loop that holds another, and `sums` indexed by r would live in memory.
        UNROLL for (uint known = 0; known < ROWS; known++) if (known == r) partial[LANE] = sums[known];
        barrier();
        if (share == 0u) {
            float whole = 0.0;
            vec4 sum = vec4(0);
            for (uint s = 0; s < gl_NumSubgroups; s++) whole += weights[s * ROWS + r];
            for (uint s = 0; s < SHARES; s++) sum += partial[s * VALUE_QUADS + quad];
            plane = first_plane + r / TILE_QUERIES;
            finish(r % TILE_QUERIES, first_value + 4u * quad, sum, ranked(tops[r]), whole);
        }
        barrier();
    }
}
