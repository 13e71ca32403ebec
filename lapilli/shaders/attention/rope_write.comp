// Rotates the queries into y, and stores the rotated keys and the values in their tokens' slots of a
// paged cache of floats. An invocation finds the angles of four pairs of one token, and takes those
// elements through a run of heads, which are numbered on from q's to k's and then to v's.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tokens, heads, kv_heads, head_dim, pairs, run, slot_count;
    uint q_offset, q_token, q_head, k_offset, k_token, k_head, v_offset, v_token, v_head;
    uint positions_offset, positions_step, frequencies_offset, frequencies_step;
    uint slots_offset, slots_step, cache_offset, y_offset, y_token, y_head;
    float octaves, more_octaves;
} push;
layout(constant_id = 9) const bool INTERLEAVED = false;

#include "include/elements.glsl"
#include "include/mathematics.glsl"
INPUT(0, q)
INPUT(1, k)
INPUT(2, v)
INPUT(3, positions)
INPUT(4, frequencies)
INPUT(5, slots)
OUTPUT(6, cache)
OUTPUT(7, y)
#include "attention/frequencies.glsl"

uint token, slot;

vec4 load_vec4(uint head, uint d) {
    if (head < push.heads) return q_load4(token * push.q_token + head * push.q_head + d, 1u, 4u);
    head -= push.heads;
    if (head < push.kv_heads) return k_load4(token * push.k_token + head * push.k_head + d, 1u, 4u);
    return v_load4(token * push.v_token + (head - push.kv_heads) * push.v_head + d, 1u, 4u);
}

// A row of the cache has the keys of all heads and then their values.
void store_vec4(uint head, uint d, vec4 value) {
    if (head < push.heads) y_store4(token * push.y_token + head * push.y_head + d, 1u, 4u, value);
    else if (slot < push.slot_count) cache_store4((2u * push.kv_heads * slot + head - push.heads) * push.head_dim + d, 1u, 4u, value);
}

void main() {
    uint vec4s = push.pairs / 4u, all_heads = push.heads + 2u * push.kv_heads, runs = ceil_div(all_heads, push.run);
    uint pair = INVOCATION % vec4s * 4u, first_head = INVOCATION / vec4s % runs * push.run;
    token = INVOCATION / vec4s / runs;
    if (token >= push.tokens) return;
    slot = slots_bits(token * push.slots_step);
    vec4 angles = angles_of(positions_load(token * push.positions_step), pair);
    vec4 sine = op_sin(angles), cosine = op_cos(angles);

    uvec2 at = INTERLEAVED ? 2u * pair + uvec2(0, 4) : pair + uvec2(0, push.pairs);
    for (uint head = first_head; head < min(first_head + push.run, all_heads); head++) {
        vec4 one = load_vec4(head, at.x), other = load_vec4(head, at.y);
        if (head < push.heads + push.kv_heads) {
            vec4 a = INTERLEAVED ? vec4(one.xz, other.xz) : one, b = INTERLEAVED ? vec4(one.yw, other.yw) : other;
            vec4 u = a * cosine - b * sine, w = b * cosine + a * sine;
            one = INTERLEAVED ? vec4(u.x, w.x, u.y, w.y) : u;
            other = INTERLEAVED ? vec4(u.z, w.z, u.w, w.w) : w;
        }
        store_vec4(head, at.x, one);
        store_vec4(head, at.y, other);
        for (uint d = 2u * push.pairs + pair; d < push.head_dim; d += push.pairs) store_vec4(head, d, load_vec4(head, d));
    }
}
