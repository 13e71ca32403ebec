// scatter_add over sorted indices, in which each entry's values form one run.
//
// A long run is summed through a tree. A block of level n is an aligned stretch of 32^n sorted
// positions, and any run is made of at most 62 blocks of each level, where a value is of level 0.
// With BLOCKS, a column of the grid is a block of the level above push.levels, and `runs` holds the
// sorted indices. Otherwise a column is an entry, and `runs` holds where each entry's run starts.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint first_column, count, levels;  // `blocks` holds the levels from 1 to push.levels
    uint x_offset, x_step0, x_step1, x_step;
    uint values_offset, values_step0, values_step2, values_step;
    uint order_offset, order_step0, order_step2, order_step;
    uint runs_offset, runs_step0, runs_step2, runs_step;
    uint blocks_offset, blocks_step0, blocks_step;
    uint y_offset, y_step0, y_step1, y_step;
} push;
layout(constant_id = 14) const bool BLOCKS = false;
const uint LEVEL_BITS = 5u;  // as in scatter_add.py

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, values)
INPUT(2, order)  // for each sorted position, the position of its value
INPUT(3, runs)
INPUT(4, blocks)
OUTPUT(5, y)
#include "index/terms.glsl"

uvec4 plus_block(uvec4 sum, uint level, uint position, uint at) {
    uint shift = level * LEVEL_BITS;
    uint row = 2u * (push.count >> shift >> LEVEL_BITS) + (position >> shift);
    uint i = cell.x * push.blocks_step0 + row * push.width + at;
    return plus(sum, SPAN_BITS(blocks, i, at), blocks_type);
}

// Adds the values at the sorted positions from `position` up to `stop`, in the largest blocks that fit.
uvec4 plus_run(uvec4 sum, uint position, uint stop, uint at) {
    while (position < stop) {
        int fitting_bits = min(findLSB(position | 0x80000000u), findMSB(stop - position));
        uint level = min(uint(fitting_bits) / LEVEL_BITS, push.levels);
        if (blocks_present && level > 0u) sum = plus_block(sum, level, position, at);
        else sum = plus_value(sum, order_bits(SHARED_AT(order, position, EACH ? at : 0u)), at);
        position += 1u << (level * LEVEL_BITS);
    }
    return sum;
}

uint run_at(uint position, uint at) { return runs_bits(SHARED_AT(runs, position, EACH ? at : 0u)); }

void main() {
    take(TEAM_INDEX);
    uint column = push.first_column + cell.y;
    for (uint at = begin + SPAN * MEMBER; at < end; at += SPAN * TEAM) {
        uint start, stop;
        if (BLOCKS) {
            uint size = 1u << ((push.levels + 1u) * LEVEL_BITS);
            start = column * size;
            // A block that holds two indices lies in no run, and is never read.
            stop = run_at(start, at) == run_at(start + size - 1u, at) ? start + size : start;
        } else {
            start = run_at(column, at);
            stop = run_at(column + 1u, at);
        }
        if (!BLOCKS || start < stop) store_sum(at, plus_run(first_term(at), start, stop, at));
    }
}
