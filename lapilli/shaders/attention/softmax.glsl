// The running softmax of the kernels for GPUs. Scores are made finite once, so that the steps
// after that are the hardware's own max and exp2.
#include "attention/effects.glsl"

const float FLOOR = -1e38, DROPPED = -3e38;  // a kept score is no lower than the first
const float LOG2_E = 1.44269504;

// blocks.comp's summary of the mask, for this tile and the block of `keys` from `key` on.
uint mask_effects(uint key, uint keys) {
    if (!blocks_present) return mask_present ? SHOWS | CHANGES : SHOWS;
    uint row = push.mask_batch != 0u ? plane / push.heads : 0u;
    if (push.mask_head != 0u) row = row * push.heads + plane % push.heads;
    if (push.mask_row != 0u) row = row * ceil_div(push.queries, TILE_QUERIES) + first_query / TILE_QUERIES;
    return blocks_bits(row * ceil_div(push.keys, keys) + key / keys);
}

// Whether all queries from `query` on see all keys of the step from `key` on, with nothing added.
bool is_plain(uint effects, uint query, uint key) {
    return effects == SHOWS && key + STEP_KEYS <= min(key_end, past_seen(query)) && key >= first_seen(first_query + TILE_QUERIES - 1u);
}

bool is_finite(float v) { return (floatBitsToUint(v) & 0x7F800000u) != 0x7F800000u; }

// A kept score that is NaN or infinite makes its query's weight, and so its result, NaN.
vec4 settled(vec4 scores, bvec4 kept, inout float weight) {
    bvec4 odd = greaterThanEqual(magnitude_bits(scores), uvec4(0x7F800000u));
    if (any(both(kept, odd))) weight = NAN;
    return mix(vec4(DROPPED), max(mix(scores, vec4(FLOOR), odd), FLOOR), kept);
}

vec4 masked_scores(vec4 products, uint query, uint key, inout float weight) {
    bvec4 kept = score(products, query, key);
    return settled(products, kept, weight);
}

// The weights of scores no higher than `top`, times 2 to the power of `boost`.
vec4 boosted_weights(vec4 scores, float top, float boost) { return exp2((scores - top) * LOG2_E + boost); }
float rescaling(float old, float top) { return exp2((old - top) * LOG2_E); }
