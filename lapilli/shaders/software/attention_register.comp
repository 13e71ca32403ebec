// Flash attention with no barrier and no shared memory: the default on software drivers.
// The workgroup is exactly one subgroup. An invocation holds ROWS whole queries and their results
// in registers; for each block it loads one key and one value, and passes them to the other lanes.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "software/attention_step.glsl"

void main() {
    locate_tile();
    uint lane = gl_SubgroupInvocationID;
    vec4 queries[ROWS * KEY_VEC4S], accumulator[ROWS * VALUE_VEC4S];
    float running_max[ROWS], running_sum[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) {
        running_max[r] = LOWEST;
        running_sum[r] = 0.0;
        UNROLL for (uint d = 0; d < KEY_VEC4S; d++) {
            queries[r * KEY_VEC4S + d] = load_query(first_query + r * GROUP_SIZE + lane, 4u * d);
        }
        UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) accumulator[r * VALUE_VEC4S + d] = vec4(0);
    }

    uint key = key_begin;
    do {  // with no key to see, one pass changes nothing
        vec4 scores[ROWS][BLOCK_VEC4S];
        UNROLL for (uint i = 0; i < ROWS * BLOCK_VEC4S; i++) scores[i / BLOCK_VEC4S][i % BLOCK_VEC4S] = vec4(0);
        Slot slot = slot_of(key + lane);
        vec4 loaded[KEY_VEC4S];
        UNROLL for (uint d = 0; d < KEY_VEC4S; d++) loaded[d] = load_key(slot, 4u * d);
        UNROLL for (uint d = 0; d < KEY_VEC4S; d++) {
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                vec4 w = subgroupShuffle(loaded[d], j);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    vec4 u = queries[r * KEY_VEC4S + d];
                    float sum = scores[r][j / 4u][j % 4u];
                    scores[r][j / 4u][j % 4u] = fma(u.w, w.w, fma(u.z, w.z, fma(u.y, w.y, fma(u.x, w.x, sum))));
                }
            }
        }
        float rescale[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) {
            rescale[r] = softmax_step(scores[r], first_query + r * GROUP_SIZE + lane, key, running_max[r], running_sum[r]);
        }
        UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) {
            vec4 value = load_value(slot, first_column + 4u * d);
            UNROLL for (uint r = 0; r < ROWS; r++) accumulator[r * VALUE_VEC4S + d] *= rescale[r];
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                vec4 w = subgroupShuffle(value, j);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    uint at = r * VALUE_VEC4S + d;
                    accumulator[at] = fma(vec4(scores[r][j / 4u][j % 4u]), w, accumulator[at]);
                }
            }
        }
        key += GROUP_SIZE;
    } while (key < key_end);

    UNROLL for (uint i = 0; i < ROWS * VALUE_VEC4S; i++) {
        uint r = i / VALUE_VEC4S;
        store_output(first_query + r * GROUP_SIZE + lane, first_column + 4u * (i % VALUE_VEC4S), accumulator[i], running_max[r], running_sum[r]);
    }
}
