// What a mask does to each block of a tile of queries by a run of keys, so that the attention
// kernels can skip the blocks that it hides, and need not load it for those that it leaves alone.
// A workgroup looks at one block. The mask's axes that only repeat have a length of 1.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, heads, queries, keys, tile_queries, block_keys;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step, blocks_offset;
} push;

#include "include/elements.glsl"
#include "attention/effects.glsl"
INPUT(0, mask)
OUTPUT(1, blocks)
shared uint effects;

void main() {
    uint across = ceil_div(push.keys, push.block_keys), down = ceil_div(push.queries, push.tile_queries);
    uint first_key = GROUP % across * push.block_keys, first_query = GROUP / across % down * push.tile_queries;
    uint plane = GROUP / across / down;
    uint base = plane / push.heads * push.mask_batch + plane % push.heads * push.mask_head;
    uint keys = min(push.block_keys, push.keys - first_key), mine = 0u;
    if (LANE == 0u) effects = 0u;
    barrier();
    for (uint i = LANE; i < keys * min(push.tile_queries, push.queries - first_query); i += GROUP_SIZE) {
        uint bits = mask_bits(base + (first_query + i / keys) * push.mask_row + (first_key + i % keys) * push.mask_step);
        vec4 added = as_floats(uvec4(bits), mask_type);
        bool hidden = mask_type == BOOL ? bits == 0u : is_minus_infinity(added).x;
        bool untouched = mask_type == BOOL ? !hidden : magnitude_bits(added).x == 0u;
        mine |= (hidden ? 0u : SHOWS) | (untouched ? 0u : CHANGES);
    }
    atomicOr(effects, mine);
    barrier();
    if (LANE == 0u) blocks_put(GROUP, effects);
}
