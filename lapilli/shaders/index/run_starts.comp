// Finds where each entry's run begins among sorted indices, by a binary search. A column of the grid
// is an entry, and one more column gets the end of the last run. Bad indices sort before all runs.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column, count;
    uint sorted_offset, sorted_step0, sorted_step2, sorted_step;
    uint starts_offset, starts_step0, starts_step1, starts_step;
} push;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, sorted)
OUTPUT(1, starts)

void main() {
    take(TEAM_INDEX);
    int entry = int(push.first_column + cell.y);
    for (uint at = begin + MEMBER; at < end; at += TEAM) {
        uint row = cell.x * push.sorted_step0 + at * push.sorted_step;
        uint low = 0u, high = push.count;
        while (low < high) {
            uint middle = low + (high - low) / 2u;
            if (sorted_int(row + middle * push.sorted_step2) < entry) low = middle + 1u;
            else high = middle;
        }
        starts_put(AT(starts, at), low);
    }
}
