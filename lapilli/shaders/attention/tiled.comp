// Attention through shared memory, without matrix hardware, and able to take any width.
// The invocations form rows of 8. For each 32 keys, one scores 4 keys for its ROWS queries, then
// adds all 32 weighted values to its eighth of the columns.
#version 450
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "attention/softmax.glsl"
#include "include/vec8.glsl"

#ifdef NARROW  // the keys and values both have 16 bits, and are staged so
#define Staged uvec2
uvec2 to_staged(uvec4 bits, uint type) { return bits.xz | bits.yw << 16; }
#define from_staged widened
#define staged_q8(quad) uvec2(0)  // never reached: q8_0 is staged as floats
#else
#define Staged vec4
#define to_staged as_floats
#define from_staged(quad, type) (quad)
#define staged_q8(quad) (quad)
#endif

const uint KEYS = 32, ACROSS = 8, DOWN = GROUP_SIZE / ACROSS;
const uint COLUMNS = VALUE_QUADS / ACROSS;
// Odd pitches, and key j at j % 4 * 8 + j / 4, keep the lanes of a read in different banks.
const uint QUERY_PITCH = TILE_QUERIES + 1u, KEY_PITCH = KEYS + 1u, WEIGHT_PITCH = ACROSS + 1u;
shared vec4 queries[KEY_QUADS * QUERY_PITCH];
shared Staged staged[(KEY_QUADS > VALUE_QUADS ? KEY_QUADS : VALUE_QUADS) * KEY_PITCH];  // keys, then values
shared vec4 weights[TILE_QUERIES * WEIGHT_PITCH];

// Combines a value of each of the 8 invocations that share their queries.
#ifdef SUBGROUP_SHUFFLE
#define MEMBER (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#define OVER_ROW(values, combine)                                                                  \
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint reach = 1u; reach < ACROSS; reach *= 2u) \
        values[r] = combine(values[r], subgroupShuffleXor(values[r], reach))
#else
#define MEMBER LANE
shared float shares[ROWS * GROUP_SIZE];
#define OVER_ROW(values, combine)                                                                  \
    UNROLL for (uint r = 0; r < ROWS; r++) shares[r * GROUP_SIZE + LANE] = values[r];              \
    barrier();                                                                                     \
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint j = 1u; j < ACROSS; j++)               \
        values[r] = combine(values[r], shares[r * GROUP_SIZE + (LANE ^ j)])
#endif
#define PLUS(a, b) ((a) + (b))
#define FOUR(at, step, type) \
    mat4(from_staged(staged[at], type), from_staged(staged[at + step], type), \
         from_staged(staged[at + 2u * step], type), from_staged(staged[at + 3u * step], type))

void stage_queries(uint d) {
    for (uint i = LANE; i < TILE_QUERIES * KEY_QUADS; i += GROUP_SIZE) {
        uint row = i / KEY_QUADS, quad = i % KEY_QUADS;
        queries[quad * QUERY_PITCH + row] = query_quad(first_query + row, d + 4u * quad);
    }
}

void stage_keys(uint key, uint d) {
    for (uint i = LANE; i < KEYS * KEY_QUADS; i += GROUP_SIZE) {
        uint row = i / KEY_QUADS, quad = i % KEY_QUADS;
        Slot slot = slot_of(key + row);
        uint at = d + 4u * quad, n = slot.stored ? left(push.width, at) : 0u;
        uint place = quad * KEY_PITCH + row % 4u * ACROSS + row / 4u;
        if (QUANTIZED) staged[place] = staged_q8(key_quad(slot, at));
        else staged[place] = to_staged(k_bits4(k_base + slot.row * push.k_row + at * push.k_step, push.k_step, n), k_type);
    }
}

void stage_values(uint key) {
    for (uint i = LANE; i < KEYS * VALUE_QUADS; i += GROUP_SIZE) {
        Slot slot = slot_of(key + i / VALUE_QUADS);
        uint at = first_value + 4u * (i % VALUE_QUADS), n = slot.stored ? left(push.value_width, at) : 0u;
        if (QUANTIZED) staged[i] = staged_q8(value_quad(slot, at));
        else staged[i] = to_staged(v_bits4(v_base + slot.row * push.v_row + at * push.v_step, push.v_step, n), v_type);
    }
}

void main() {
    locate_tile();
    uint across = MEMBER % ACROSS, down = MEMBER / ACROSS;
    float top[ROWS], weight[ROWS];  // weight counts this invocation's keys only, until the end
    vec4 sums[ROWS * COLUMNS];
    UNROLL for (uint r = 0; r < ROWS; r++) { top[r] = FLOOR; weight[r] = 0.0; }
    UNROLL for (uint i = 0; i < ROWS * COLUMNS; i++) sums[i] = vec4(0);

    bool whole_queries = push.width <= 4u * KEY_QUADS;
    if (whole_queries) stage_queries(0u);
    for (uint key = key_begin; key < key_end; key += KEYS) {
        uint effects = mask_effects(key, KEYS);
        if ((effects & SHOWS) == 0u) continue;
        vec4 scores[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) scores[r] = vec4(0);
        for (uint d = 0; d < push.width; d += 4u * KEY_QUADS) {
            barrier();
            if (!whole_queries) stage_queries(d);
            stage_keys(key, d);
            barrier();
            [[dont_unroll]] for (uint quad = 0; quad < KEY_QUADS; quad++) {
                uint at = quad * KEY_PITCH + across;
                mat4 four = FOUR(at, ACROSS, k_type);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    scores[r] += queries[quad * QUERY_PITCH + r * DOWN + down] * four;
                }
            }
        }
        float best[ROWS];
        bool plain = is_plain(effects, first_query, key);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 scaled = scores[r] * push.scale;
            if (plain && is_finite(total(scaled))) scores[r] = max(scaled, FLOOR);
            else scores[r] = masked_scores(scores[r], first_query + r * DOWN + down, key + 4u * across, weight[r]);
            best[r] = max(top[r], highest(scores[r]));
        }
        barrier();
        stage_values(key);
        OVER_ROW(best, max);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            float rescale = rescaling(top[r], best[r]);
            top[r] = best[r];
            vec4 mine = boosted_weights(scores[r], top[r], 0.0);
            weights[(r * DOWN + down) * WEIGHT_PITCH + across] = mine;
            weight[r] = weight[r] * rescale + total(mine);
            UNROLL for (uint c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] *= rescale;
        }
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < KEYS / 4u; quad++) {
            UNROLL for (uint c = 0; c < COLUMNS; c++) {
                uint at = 4u * quad * VALUE_QUADS + c * ACROSS + across;
                mat4 four = FOUR(at, VALUE_QUADS, v_type);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    sums[r * COLUMNS + c] += four * weights[(r * DOWN + down) * WEIGHT_PITCH + quad];
                }
            }
        }
    }

    OVER_ROW(weight, PLUS);
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint c = 0; c < COLUMNS; c++) {
        uint d = first_value + 4u * (c * ACROSS + across);
        finish(first_query + r * DOWN + down, d, sums[r * COLUMNS + c], top[r], weight[r]);
    }
}
