// Attention with no barrier and no shared memory: the default on software drivers.
// The workgroup is exactly one subgroup. An invocation holds ROWS whole queries and their results
// in registers; for each step it loads one key and one value, and passes them to the other lanes.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "software/attention_step.glsl"

void main() {
    locate_tile();
    uint lane = gl_SubgroupInvocationID;
    vec4 queries[ROWS * KEY_QUADS], sums[ROWS * VALUE_QUADS];
    float top[ROWS], weight[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) {
        top[r] = LOWEST;
        weight[r] = 0.0;
        UNROLL for (uint d = 0; d < KEY_QUADS; d++) {
            queries[r * KEY_QUADS + d] = query_quad(first_query + r * GROUP_SIZE + lane, 4u * d);
        }
        UNROLL for (uint d = 0; d < VALUE_QUADS; d++) sums[r * VALUE_QUADS + d] = vec4(0);
    }

    uint key = key_begin;
    do {  // with no key to see, one pass changes nothing
        vec4 scores[ROWS][STEP_QUADS];
        UNROLL for (uint i = 0; i < ROWS * STEP_QUADS; i++) scores[i / STEP_QUADS][i % STEP_QUADS] = vec4(0);
        Slot slot = slot_of(key + lane);
        vec4 loaded[KEY_QUADS];
        UNROLL for (uint d = 0; d < KEY_QUADS; d++) loaded[d] = key_quad(slot, 4u * d);
        UNROLL for (uint d = 0; d < KEY_QUADS; d++) {
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                vec4 w = subgroupShuffle(loaded[d], j);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    vec4 u = queries[r * KEY_QUADS + d];
                    float sum = scores[r][j / 4u][j % 4u];
                    scores[r][j / 4u][j % 4u] = fma(u.w, w.w, fma(u.z, w.z, fma(u.y, w.y, fma(u.x, w.x, sum))));
                }
            }
        }
        float rescale[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) {
            rescale[r] = weigh_step(scores[r], first_query + r * GROUP_SIZE + lane, key, top[r], weight[r]);
        }
        UNROLL for (uint d = 0; d < VALUE_QUADS; d++) {
            vec4 value = value_quad(slot, first_value + 4u * d);
            UNROLL for (uint r = 0; r < ROWS; r++) sums[r * VALUE_QUADS + d] *= rescale[r];
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                vec4 w = subgroupShuffle(value, j);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    uint at = r * VALUE_QUADS + d;
                    sums[at] = fma(vec4(scores[r][j / 4u][j % 4u]), w, sums[at]);
                }
            }
        }
        key += GROUP_SIZE;
    } while (key < key_end);

    UNROLL for (uint i = 0; i < ROWS * VALUE_QUADS; i++) {
        uint r = i / VALUE_QUADS;
        finish(first_query + r * GROUP_SIZE + lane, first_value + 4u * (i % VALUE_QUADS), sums[i], top[r], weight[r]);
    }
}
