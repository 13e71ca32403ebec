// Sorts the pairs of a token and an expert into tiles of TILE_M pairs with one expert each, for a
// grouped GEMM. linear/operands.glsl describes the table. One workgroup does a counting sort.
//
// It takes the `experts` experts from first_expert on, and numbers them from 0. Atomics decide the
// order of an expert's pairs, but no result depends on which row of which tile computes it.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, pairs, top_k, num_experts, first_expert, experts, tiles;
    uint indices_offset, indices_row, indices_step, table_offset;
} push;
layout(constant_id = 9) const uint TILE_M = 1;

#include "include/elements.glsl"
INPUT(0, indices)
OUTPUT(1, table)
#include "experts/pairs.glsl"

const uint MOST_EXPERTS = 1024, NONE = 0xFFFFFFFFu;
shared uint counts[MOST_EXPERTS], first_tiles[MOST_EXPERTS], used_tiles;

// Where the table lists an expert's pair at this position.
uint entry(uint first_tile, uint position) {
    return (first_tile + position / TILE_M) * (1u + TILE_M) + 1u + position % TILE_M;
}

void main() {
    for (uint expert = LANE; expert < push.experts; expert += GROUP_SIZE) counts[expert] = 0u;
    barrier();
    for (uint pair = LANE; pair < push.pairs; pair += GROUP_SIZE) {
        uint expert = expert_of(pair) - push.first_expert;
        if (expert < push.experts) atomicAdd(counts[expert], 1u);
    }
    barrier();
    for (uint expert = LANE; expert < push.experts; expert += GROUP_SIZE) {
        uint first_tile = 0u, tiles = ceil_div(counts[expert], TILE_M);
        for (uint earlier = 0u; earlier < expert; earlier++) first_tile += ceil_div(counts[earlier], TILE_M);
        for (uint tile = 0u; tile < tiles; tile++) table_put((first_tile + tile) * (1u + TILE_M), expert);
        for (uint padding = counts[expert]; padding < tiles * TILE_M; padding++) table_put(entry(first_tile, padding), NONE);
        first_tiles[expert] = first_tile;
        if (expert == push.experts - 1u) used_tiles = first_tile + tiles;
    }
    barrier();
    for (uint pair = LANE; pair < push.pairs; pair += GROUP_SIZE) {
        uint expert = expert_of(pair) - push.first_expert;
        if (expert < push.experts) table_put(entry(first_tiles[expert], atomicAdd(counts[expert], -1u) - 1u), pair);
    }
    for (uint i = used_tiles * (1u + TILE_M) + LANE; i < push.tiles * (1u + TILE_M); i += GROUP_SIZE) table_put(i, NONE);
}
