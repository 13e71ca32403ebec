// Summarises a mask, with flags for each block of a tile of queries by `block_keys` keys. The attention
// kernels then skip the blocks that it hides, and do not load it for those that it leaves alone.
// A workgroup looks at one block. The axes along which the mask only repeats have a length of 1.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, heads, queries, keys, tile_queries, block_keys;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step, summary_offset;
} push;

#include "include/elements.glsl"
#include "attention/softmax.glsl"
INPUT(0, mask)
OUTPUT(1, summary)
shared uint block_flags;

void main() {
    uint blocks = ceil_div(push.keys, push.block_keys), tiles = ceil_div(push.queries, push.tile_queries);
    uint first_key = GROUP % blocks * push.block_keys, first_query = GROUP / blocks % tiles * push.tile_queries;
    uint flat_head = GROUP / blocks / tiles;
    uint base = flat_head / push.heads * push.mask_batch + flat_head % push.heads * push.mask_head;
    uint keys = min(push.block_keys, push.keys - first_key), flags = 0u;
    if (LANE == 0u) block_flags = 0u;
    barrier();
    for (uint i = LANE; i < keys * min(push.tile_queries, push.queries - first_query); i += GROUP_SIZE) {
        uint bits = mask_bits(base + (first_query + i / keys) * push.mask_row + (first_key + i % keys) * push.mask_step);
        vec4 bias = as_floats(uvec4(bits), mask_type);
        bool hidden = mask_type == BOOL ? bits == 0u : is_minus_infinity(bias).x;
        bool unchanged = mask_type == BOOL ? !hidden : magnitude_bits(bias).x == 0u;
        flags |= (hidden ? 0u : ANY_VISIBLE) | (unchanged ? 0u : ANY_CHANGED);
    }
    atomicOr(block_flags, flags);
    barrier();
    if (LANE == 0u) summary_put(GROUP, block_flags);
}
