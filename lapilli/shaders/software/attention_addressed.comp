// Flash attention for lavapipe, where every lane reads each key and value at the same address.
// An invocation holds one whole query and its result, and a block has as many keys as there are lanes.
// Rows of k and v are contiguous float32: KEY_VEC4S long, and a multiple of VALUE_VEC4S.
#version 450
#define ADDRESSES
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "software/attention_step.glsl"
#include "software/addresses.glsl"

layout(constant_id = 16) const bool RAGGED = false;  // the keys may end inside a block
const uint CHAIN = 4;  // vec4s; LLVM runs chains of multiply-adds one by one, and short ones overlap

vec4 vec4_at(Words row, uint d) {
    return vec4(float_at(row, 4u * d), float_at(row, 4u * d + 1u), float_at(row, 4u * d + 2u), float_at(row, 4u * d + 3u));
}

// Past the last key, that key is read again.
uint clamped(uint key) { return RAGGED ? min(key, push.keys - 1u) : key; }

// Those readings share its probability, since one of zero would turn an infinite value to NaN.
void share_last(inout vec4 probabilities[BLOCK_VEC4S], uint last) {
    float each = 0.0;
    UNROLL for (uint j = 0; j < GROUP_SIZE; j++) each = mix(each, probabilities[j / 4u][j % 4u], j == last);
    each /= float(max(left(GROUP_SIZE, last), 1u));
    UNROLL for (uint j = 0; j < BLOCK_VEC4S; j++) probabilities[j] = mix(vec4(each), probabilities[j], first(left(last, 4u * j)));
}

void main() {
    locate_tile();
    vec4 query[KEY_VEC4S], accumulator[VALUE_VEC4S];
    UNROLL for (uint d = 0; d < KEY_VEC4S; d++) query[d] = load_query(first_query + lane, 4u * d);
    UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) accumulator[d] = vec4(0);
    float running_max = LOWEST, running_sum = 0.0;

    uint key = key_begin;
    [[dont_unroll]] do {  // with no key to see, one pass changes nothing
        vec4 scores[BLOCK_VEC4S];
        UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
            Words row = Words(ADDRESS(1, k, k_base + clamped(key + j) * push.k_row));
            float product = 0.0, part = 0.0;
            UNROLL for (uint d = 0; d < KEY_VEC4S; d++) {
                vec4 u = query[d], w = vec4_at(row, d);
                part = fma(u.w, w.w, fma(u.z, w.z, fma(u.y, w.y, d % CHAIN == 0u ? u.x * w.x : fma(u.x, w.x, part))));
                if (d % CHAIN == CHAIN - 1u || d == KEY_VEC4S - 1u) product += part;
            }
            scores[j / 4u][j % 4u] = product;
        }

        float rescale = softmax_step(scores, first_query + lane, key, running_max, running_sum);
        if (RAGGED) share_last(scores, push.keys - 1u - key);

        UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) {
            accumulator[d] *= rescale;
            UNROLL for (uint j = 0; j < GROUP_SIZE; j++) {
                Words row = Words(ADDRESS(2, v, v_base + clamped(key + j) * push.v_row + first_column));
                accumulator[d] = fma(vec4(scores[j / 4u][j % 4u]), vec4_at(row, d), accumulator[d]);
            }
        }
        key += GROUP_SIZE;
    } while (key < key_end);

    UNROLL for (uint d = 0; d < VALUE_VEC4S; d++) store_output(first_query + lane, first_column + 4u * d, accumulator[d], running_max, running_sum);
}
