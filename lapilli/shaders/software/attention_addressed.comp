// Attention for lavapipe, where every lane reads each key and value at the same address.
// An invocation holds one whole query and its result, and a step takes as many keys as there are lanes.
// Rows of k and v are contiguous float32: KEY_QUADS long, and a multiple of VALUE_QUADS.
#version 450
#define ADDRESSES
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "software/attention_step.glsl"
#include "software/addresses.glsl"

layout(constant_id = 16) const bool RAGGED = false;  // the keys may end inside a step
const uint CHAIN = 4;  // quads; LLVM runs chains of multiply-adds one by one, and short ones overlap

vec4 quad_of(Words row, uint d) {
    return vec4(float_at(row, 4u * d), float_at(row, 4u * d + 1u), float_at(row, 4u * d + 2u), float_at(row, 4u * d + 3u));
}

// The last key stands in for those past it.
uint stand_in(uint key) { return RAGGED ? min(key, push.keys - 1u) : key; }

// It shares its weight with them, since a weight of zero would turn an infinite value to NaN.
void share_last(inout vec4 weights[STEP_QUADS], uint last) {
    float weight = 0.0;
    UNROLL for (uint j = 0; j < GROUP_SIZE; j++) weight = mix(weight, weights[j / 4u][j % 4u], j == last);
    weight /= float(max(left(GROUP_SIZE, last), 1u));
    UNROLL for (uint j = 0; j < STEP_QUADS; j++) weights[j] = mix(vec4(weight), weights[j], first(left(last, 4u * j)));
}

void main() {
    locate_tile();
    vec4 query[KEY_QUADS], sums[VALUE_QUADS];
    UNROLL for (uint d = 0; d < KEY_QUADS; d++) query[d] = query_quad(first_query + lane, 4u * d);
    UNROLL for (uint d = 0; d < VALUE_QUADS; d++) sums[d] = vec4(0);
    float top = LOWEST, weight = 0.0;

    uint key = key_begin;
    [[dont_unroll]] do {  // with no key to see, one pass changes nothing
        vec4 scores[STEP_QUADS];
        UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
            Words row = Words(ADDRESS(1, k, k_base + stand_in(key + j) * push.k_row));
            float product = 0.0, part = 0.0;
            UNROLL for (uint d = 0; d < KEY_QUADS; d++) {
                vec4 u = query[d], w = quad_of(row, d);
                part = fma(u.w, w.w, fma(u.z, w.z, fma(u.y, w.y, d % CHAIN == 0u ? u.x * w.x : fma(u.x, w.x, part))));
                if (d % CHAIN == CHAIN - 1u || d == KEY_QUADS - 1u) product += part;
            }
            scores[j / 4u][j % 4u] = product;
        }

        float rescale = weigh_step(scores, first_query + lane, key, top, weight);
        if (RAGGED) share_last(scores, push.keys - 1u - key);

        UNROLL for (uint d = 0; d < VALUE_QUADS; d++) {
            sums[d] *= rescale;
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                Words row = Words(ADDRESS(2, v, v_base + stand_in(key + j) * push.v_row + first_value));
                sums[d] = fma(vec4(scores[j / 4u][j % 4u]), quad_of(row, d), sums[d]);
            }
        }
        key += GROUP_SIZE;
    } while (key < key_end);

    UNROLL for (uint d = 0; d < VALUE_QUADS; d++) finish(first_query + lane, first_value + 4u * d, sums[d], top, weight);
}
