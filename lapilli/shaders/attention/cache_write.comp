// Stores tokens' keys and values in their slots of a paged cache, whose rows ops/attention/pages.py
// describes. An invocation takes one part of a token, of both its keys and its values: four
// elements of a head, or in q8_0 a block of 32.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tokens, parts, kv_heads, head_dim, slot_count, row;
    uint k_offset, k_token, k_head, k_step;
    uint v_offset, v_token, v_head, v_step;
    uint slots_offset, slots_step, cache_offset;
} push;

#include "include/elements.glsl"
INPUT(0, k)
INPUT(1, v)
INPUT(2, slots)
OUTPUT(3, cache)

const uint BLOCK_VEC4S = 8, SMALLEST_SCALE = 0x0400u, FLOAT16_INFINITY = 0x7C00u, FLOAT16_NAN = 0x7E00u;

vec4 load_vec4(bool values, uint token, uint head, uint d, uint n) {
    if (values) return v_load4(token * push.v_token + head * push.v_head + d * push.v_step, push.v_step, n);
    return k_load4(token * push.k_token + head * push.k_head + d * push.k_step, push.k_step, n);
}

// Rounds x / scale to bytes, with halves away from zero. A device's division is inexact, so its
// result is only a guess, which exact products then correct.
uint rounded_bytes(vec4 x, float scale) {
    vec4 size = abs(x), guess = min(floor(size / scale + 0.5), 127.0);
    guess += vec4(greaterThanEqual(size, (guess + 0.5) * scale)) - vec4(lessThan(size, (guess - 0.5) * scale));
    ivec4 codes = ivec4(min(guess, 127.0));
    uvec4 bytes = uvec4(mix(codes, -codes, lessThan(x, vec4(0)))) & 0xFFu;
    return bytes.x | (bytes.y << 8) | (bytes.z << 16) | (bytes.w << 24);
}

// Stores a block's bytes from the word `start` on, and returns its scale as float16 bits.
// A block that is not finite, or whose scale would not be, gets zeros and the scale NaN.
uint store_block(bool values, uint token, uint block, uint start) {
    uint elements = push.kv_heads * push.head_dim;
    vec4 loaded[BLOCK_VEC4S];
    uvec4 sizes = uvec4(0);
    UNROLL for (uint i = 0; i < BLOCK_VEC4S; i++) {
        uint element = 4u * (block * BLOCK_VEC4S + i);
        loaded[i] = load_vec4(values, token, element / push.head_dim, element % push.head_dim, left(elements, element));
        sizes = max(sizes, magnitude_bits(loaded[i]));
    }
    uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    float bounded = uintBitsToFloat(min(largest, floatBitsToUint(1e9)));
    uint scale = max(float16_bits(vec4(bounded * (1.0 / 127.0))).x, SMALLEST_SCALE);
    bool finite = scale < FLOAT16_INFINITY;
    UNROLL for (uint i = 0; i < BLOCK_VEC4S; i++) {
        uint word = block * BLOCK_VEC4S + i;
        if (4u * word < elements) cache_put(start + word, finite ? rounded_bytes(loaded[i], unpackHalf2x16(scale).x) : 0u);
    }
    return finite ? scale : FLOAT16_NAN;
}

void main() {
    uint token = INVOCATION / push.parts, part = INVOCATION % push.parts;
    if (token >= push.tokens) return;
    uint slot = slots_bits(token * push.slots_step);
    if (slot >= push.slot_count) return;
    uint start = slot * push.row, elements = push.kv_heads * push.head_dim;
    if (cache_type == INT32) {
        uint key_scale = store_block(false, token, part, start);
        uint value_scale = store_block(true, token, part, start + elements / 4u);
        uint word = elements / 2u + part;
        cache_put(start + word, key_scale | (value_scale << 16));
        if (part + 1u == push.parts && word + 1u < push.row) cache_put(start + word + 1u, 0u);  // the row's padding
    } else {
        uint vec4s = ceil_div(push.head_dim, 4u), head = part / vec4s, d = part % vec4s * 4u;
        uint place = start + head * push.head_dim + d, n = push.head_dim - d;
        cache_store4(place, 1u, n, load_vec4(false, token, head, d, n));
        cache_store4(place + elements, 1u, n, load_vec4(true, token, head, d, n));
    }
}
