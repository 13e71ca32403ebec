// Flash attention through shared memory, without matrix hardware, for heads of any size.
//
// Each 8 invocations form a team, which has ROWS queries. In a block of 32 keys a member scores 4 keys
// for those queries, and then adds all 32 weighted values to its eighth of the output's columns.
#version 450
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "attention/team.glsl"
#include "include/vec8.glsl"

#ifdef NARROW  // the keys and values both have 16 bits, and are staged so
#define Staged uvec2
uvec2 to_staged(uvec4 bits, uint type) { return bits.xz | (bits.yw << 16); }
#define from_staged widened
#define staged_q8(floats) uvec2(0)  // never reached: q8_0 is staged as floats
#else
#define Staged vec4
#define to_staged as_floats
#define from_staged(floats, type) (floats)
#define staged_q8(floats) (floats)
#endif

const uint BLOCK = 32;
const uint MEMBER_VEC4S = VALUE_VEC4S / TEAM;  // of each query's output
// Odd pitches, and key j at j % 4 * 8 + j / 4, keep the lanes of a read in different banks.
const uint QUERY_PITCH = TILE_QUERIES + 1u, KEY_PITCH = BLOCK + 1u, PROBABILITY_PITCH = TEAM + 1u;
shared vec4 queries[KEY_VEC4S * QUERY_PITCH];
shared Staged staged[(KEY_VEC4S > VALUE_VEC4S ? KEY_VEC4S : VALUE_VEC4S) * KEY_PITCH];  // keys, then values
shared vec4 probabilities[TILE_QUERIES * PROBABILITY_PITCH];                            // not normalised

// Returns a staged vec4 of each of four keys, or of their values.
mat4 four_staged(uint index, uint step, uint type) {
    return mat4(from_staged(staged[index], type), from_staged(staged[index + step], type),
                from_staged(staged[index + 2u * step], type), from_staged(staged[index + 3u * step], type));
}

// The queries and the keys are staged KEY_VEC4S at a time, from element first_d on.
void stage_queries(uint first_d) {
    for (uint i = LANE; i < TILE_QUERIES * KEY_VEC4S; i += GROUP_SIZE) {
        uint row = i / KEY_VEC4S, part = i % KEY_VEC4S;
        queries[part * QUERY_PITCH + row] = load_query(first_query + row, first_d + 4u * part);
    }
}

void stage_keys(uint key, uint first_d) {
    for (uint i = LANE; i < BLOCK * KEY_VEC4S; i += GROUP_SIZE) {
        uint row = i / KEY_VEC4S, part = i % KEY_VEC4S;
        Slot slot = slot_of(key + row);
        uint d = first_d + 4u * part, n = slot.stored ? left(push.head_dim, d) : 0u;
        uint index = part * KEY_PITCH + row % 4u * TEAM + row / 4u;
        if (QUANTIZED) staged[index] = staged_q8(load_key(slot, d));
        else staged[index] = to_staged(k_bits4(k_base + slot.row * push.k_row + d * push.k_step, push.k_step, n), k_type);
    }
}

void stage_values(uint key) {
    for (uint i = LANE; i < BLOCK * VALUE_VEC4S; i += GROUP_SIZE) {
        Slot slot = slot_of(key + i / VALUE_VEC4S);
        uint d = first_column + 4u * (i % VALUE_VEC4S), n = slot.stored ? left(push.value_dim, d) : 0u;
        if (QUANTIZED) staged[i] = staged_q8(load_value(slot, d));
        else staged[i] = to_staged(v_bits4(v_base + slot.row * push.v_row + d * push.v_step, push.v_step, n), v_type);
    }
}

void main() {
    locate_tile();
    if (split >= used_splits) return;
    uint member = PLACE % TEAM, team = PLACE / TEAM;  // the team's row r is the tile's query r * TEAMS + team
    float running_max[ROWS], running_sum[ROWS];       // until the end, the sum is over this member's keys only
    vec4 accumulator[ROWS * MEMBER_VEC4S];
    UNROLL for (uint r = 0; r < ROWS; r++) { running_max[r] = LEAST_SCORE; running_sum[r] = 0.0; }
    UNROLL for (uint i = 0; i < ROWS * MEMBER_VEC4S; i++) accumulator[i] = vec4(0);

    bool queries_fit = push.head_dim <= 4u * KEY_VEC4S;
    if (queries_fit) stage_queries(0u);
    for (uint key = key_begin; key < key_end; key += BLOCK) {
        uint flags = mask_flags(key, BLOCK);
        if ((flags & ANY_VISIBLE) == 0u) continue;

        // S = Q K^T
        vec4 scores[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) scores[r] = vec4(0);
        for (uint d = 0; d < push.head_dim; d += 4u * KEY_VEC4S) {
            barrier();
            if (!queries_fit) stage_queries(d);
            stage_keys(key, d);
            barrier();
            [[dont_unroll]] for (uint part = 0; part < KEY_VEC4S; part++) {
                mat4 keys = four_staged(part * KEY_PITCH + member, TEAM, k_type);
                UNROLL for (uint r = 0; r < ROWS; r++) scores[r] += queries[part * QUERY_PITCH + r * TEAMS + team] * keys;
            }
        }

        // P = exp(S - m), with the new running maximum
        float new_max[ROWS];
        bool unmasked = is_unmasked(flags, first_query, key);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 scaled = scores[r] * push.scale;
            if (unmasked && is_finite(total(scaled))) scores[r] = max(scaled, LEAST_SCORE);
            else scores[r] = masked_scores(scores[r], first_query + r * TEAMS + team, key + 4u * member, running_sum[r]);
            new_max[r] = max(running_max[r], max_of(scores[r]));
        }
        barrier();
        stage_values(key);
        reduce_over_team(new_max, MAXIMUM);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            float rescale = fast_exp_below(running_max[r], new_max[r]);
            running_max[r] = new_max[r];
            vec4 p = fast_exp_below(scores[r], running_max[r], 0.0);
            probabilities[(r * TEAMS + team) * PROBABILITY_PITCH + member] = p;
            running_sum[r] = running_sum[r] * rescale + total(p);
            UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) accumulator[r * MEMBER_VEC4S + c] *= rescale;
        }
        barrier();

        // O += P V, four keys at a time
        [[dont_unroll]] for (uint j = 0; j < BLOCK / 4u; j++) {
            UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) {
                mat4 values = four_staged(4u * j * VALUE_VEC4S + c * TEAM + member, VALUE_VEC4S, v_type);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    accumulator[r * MEMBER_VEC4S + c] += values * probabilities[(r * TEAMS + team) * PROBABILITY_PITCH + j];
                }
            }
        }
    }

    reduce_over_team(running_sum, SUM);
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint c = 0; c < MEMBER_VEC4S; c++) {
        uint d = first_column + 4u * (c * TEAM + member);
        store_output(first_query + r * TEAMS + team, d, accumulator[r * MEMBER_VEC4S + c], running_max[r], running_sum[r]);
    }
}
