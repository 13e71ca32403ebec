// Flash decoding: attention for a few queries, which is bound by reading the keys and values once.
//
// A workgroup's ROWS are the TILE_QUERIES queries of TILE_HEADS heads that share their keys. A block has
// GROUP_SIZE keys. An invocation first scores one of them for all rows. Then it takes four columns of the
// values, for every KEY_SLICES-th key of the block. The slices' accumulators are added at the end.
#version 450
#define SUBGROUP_ARITHMETIC
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 16) const bool KEYS_IN_VEC8S = false;  // the keys allow aligned loads of 8 elements
const uint KEY_SLICES = GROUP_SIZE / VALUE_VEC4S;
// So many values are loaded together. With their slots, four would spill on Intel beside many rows.
const uint LOADS = PAGED && ROWS > 6u ? 2u : 4u;
shared vec4 queries[KEY_VEC4S * ROWS];
shared float probabilities[GROUP_SIZE * ROWS];  // not normalised
shared int max_ranks[ROWS];                     // the running maxima as integers, which an atomic can compare
shared vec4 slice_accumulators[GROUP_SIZE];
// Each key's slot passes from the invocation that scores it to those that add its value.
const uint NOT_STORED = 0x80000000u;
shared uint slots[PAGED ? GROUP_SIZE : 1u];

Slot shared_slot(uint index) {
    uint word = slots[index];
    return Slot(word & ~NOT_STORED, word < NOT_STORED);
}

// Undoes rank_of.
float from_rank(int rank) { return intBitsToFloat(rank < 0 ? -rank | int(0x80000000) : rank); }

// Does for one key what masked_scores does for four.
float masked_score(float product, uint row, uint key, inout float running_sum) {
    uint query = row % TILE_QUERIES;
    bool visible = key < min(key_end, visible_end(query)) && key >= visible_begin(query);
    vec4 score = vec4(product * push.scale);
    if (mask_present) {
        uint start = mask_base + row / TILE_QUERIES * push.mask_head + query * push.mask_row;
        uint bits = mask_bits(start + min(key, key_end - 1u) * push.mask_step);
        vec4 bias = mask_type == BOOL ? vec4(0) : as_floats(uvec4(bits), mask_type);
        visible = visible && (mask_type == BOOL ? bits != 0u : !is_minus_infinity(bias).x);
        score = with_bias(score, bias);
    }
    return finite_scores(score, bvec4(visible && !is_minus_infinity(score).x), running_sum).x;
}

// Computes the dot products of one key with all rows' queries, 16 elements at a time.
void dot_products(out float products[ROWS], Slot slot) {
    uint start = k_base + slot.row * push.k_row;
    UNROLL for (uint r = 0; r < ROWS; r++) products[r] = 0.0;
    [[dont_unroll]] for (uint part = 0; part < KEY_VEC4S; part += 4u) {
        mat2x4 key[2];
        UNROLL for (uint i = 0; i < 4u; i += 2u) {
            uint d = 4u * (part + i);
            if (QUANTIZED) {  // past the head's end the queries are zero, so any elements will do
                key[i / 2u] = load_q8_vec8(slot.row, KEYS, k_base + (d < push.head_dim ? d : 0u));
            } else if (KEYS_IN_VEC8S) {
                key[i / 2u] = VEC8_FLOATS(k, start + d);
            } else UNROLL for (uint j = 0; j < 2u; j++, d += 4u) {
                key[i / 2u][j] = k_load4(start + d * push.k_step, push.k_step, left(push.head_dim, d));
            }
        }
        UNROLL for (uint i = 0; i < 4u; i++) {
            UNROLL for (uint r = 0; r < ROWS; r++) products[r] += dot(key[i / 2u][i % 2u], queries[(part + i) * ROWS + r]);
        }
    }
}

void main() {
    locate_tile();
    for (uint i = LANE; i < KEY_VEC4S * ROWS; i += GROUP_SIZE) {
        uint row = i % ROWS, d = i / ROWS * 4u;
        uint start = q_base + row / TILE_QUERIES * push.q_head + row % TILE_QUERIES * push.q_row;
        queries[i] = q_load4(start + d * push.q_step, push.q_step, left(push.head_dim, d));
    }
    if (LANE < ROWS) max_ranks[LANE] = rank_of(LEAST_SCORE);
    barrier();
    uint value_vec4 = LANE % VALUE_VEC4S, slice = LANE / VALUE_VEC4S;
    uint column = first_column + 4u * value_vec4 < push.value_dim ? first_column + 4u * value_vec4 : 0u;
    float running_max[ROWS], running_sum[ROWS];  // until the end, the sum is over this invocation's keys only
    vec4 accumulator[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) { running_max[r] = LEAST_SCORE; running_sum[r] = 0.0; accumulator[r] = vec4(0); }

    for (uint key = key_begin; key < key_end; key += GROUP_SIZE) {
        if ((mask_flags(key, GROUP_SIZE) & ANY_VISIBLE) == 0u) continue;
        Slot slot = slot_of(key + LANE);
        float scores[ROWS];
        dot_products(scores, slot);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            scores[r] = masked_score(slot.stored || !PAGED ? scores[r] : 0.0, r, key + LANE, running_sum[r]);
            int highest = subgroupMax(rank_of(scores[r]));
            if (subgroupElect()) atomicMax(max_ranks[r], highest);
        }
        barrier();
        if (PAGED) slots[LANE] = slot.row | (slot.stored ? 0u : NOT_STORED);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            float old_max = running_max[r];
            running_max[r] = from_rank(max_ranks[r]);
            float rescale = fast_exp_below(old_max, running_max[r]), p = fast_exp_below(scores[r], running_max[r]);
            probabilities[LANE * ROWS + r] = p;
            running_sum[r] = running_sum[r] * rescale + p;
            accumulator[r] *= rescale;
        }
        barrier();
        [[dont_unroll]] for (uint j = slice; j < min(GROUP_SIZE, key_end - key); j += LOADS * KEY_SLICES) {
            mat4 values;
            UNROLL for (uint i = 0; i < LOADS; i++) {
                Slot from = PAGED ? shared_slot(j + i * KEY_SLICES) : slot_of(key + j + i * KEY_SLICES);
                uint index = v_base + from.row * push.v_row + column * push.v_step;
                vec4 value = QUANTIZED ? load_q8_vec4(from.row, VALUES, v_base + column)
                                       : v_load4(index, push.v_step, v_pattern == QUADS ? 4u : push.value_dim - column);
                values[i] = mix(vec4(0), value, bvec4(from.stored));
            }
            UNROLL for (uint i = 0; i < LOADS; i++) {
                UNROLL for (uint r = 0; r < ROWS; r++) accumulator[r] += values[i] * probabilities[(j + i * KEY_SLICES) * ROWS + r];
            }
        }
    }

    // The subgroups' running sums take the place of the probabilities.
    barrier();
    UNROLL for (uint r = 0; r < ROWS; r++) {
        float sum = subgroupAdd(running_sum[r]);
        if (subgroupElect()) probabilities[gl_SubgroupID * ROWS + r] = sum;
    }
    uint first_head = flat_head;
    for (uint r = 0; r < ROWS; r++) {
        // Mesa unrolls no loop that holds another, and `accumulator` indexed by r would live in memory.
        UNROLL for (uint known = 0; known < ROWS; known++) if (known == r) slice_accumulators[LANE] = accumulator[known];
        barrier();
        if (slice == 0u) {
            float sum = 0.0;
            vec4 accumulated = vec4(0);
            for (uint s = 0; s < gl_NumSubgroups; s++) sum += probabilities[s * ROWS + r];
            for (uint s = 0; s < KEY_SLICES; s++) accumulated += slice_accumulators[s * VALUE_VEC4S + value_vec4];
            flat_head = first_head + r / TILE_QUERIES;
            store_output(r % TILE_QUERIES, first_column + 4u * value_vec4, accumulated, from_rank(max_ranks[r]), sum);
        }
        barrier();
    }
}
