// Max and average pooling over the last two axes. A team computes a strip of neighbouring outputs,
// one after another, and its members share out each window's columns. Most teams are of one.
// The grid of teams.glsl is planes by output rows, and a segment is a strip.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column;
    uint x_offset, x_step0, x_step2, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    // For each axis. The divisor counts the taps from counted_from up to counted_to.
    int size_y, taps_y, stride_y, dilation_y, before_y, counted_from_y, counted_to_y;
    int size_x, taps_x, stride_x, dilation_x, before_x, counted_from_x, counted_to_x;
} push;
layout(constant_id = 13) const bool MAXIMUM = true;
layout(constant_id = 15) const uint SMALL = 0;  // if not 0, neither side of a window has more taps

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
#include "pool/windows.glsl"

const bool INTEGERS = x_type == INT32;

uint place_of(Window down, Window across, int i, int j) {
    uint line = cell.x * push.x_step0 + uint(down.start + i * push.dilation_y) * push.x_step2;
    return line + uint(across.start + j * push.dilation_x) * push.x_step;
}

void meet(uint place, bool counts, inout int best, inout float sum) {
    if (MAXIMUM) best = max(best, mix(LEAST_RANK, INTEGERS ? x_int(place) : rank_of(x_load(place)), counts));
    else sum += mix(0.0, x_load(place), counts);
}

void pool(Window down, uint at, bool wanted) {
    Window across = window_x(at);
    int best = INTEGERS ? LEAST_RANK : MINUS_INFINITY_RANK;
    float sum = 0.0;
    if (SMALL > 0u) {  // with no loop and no branch, either of which costs a software driver more than a load
        UNROLL for (int tap = 0; tap < int(SMALL * SMALL); tap++) {
            int i = down.from + tap / int(max(SMALL, 1u)), j = across.from + tap % int(max(SMALL, 1u));
            bool inside = all(lessThan(ivec2(i, j), ivec2(down.to, across.to)));
            meet(mix(0u, place_of(down, across, i, j), inside), inside, best, sum);
        }
    } else {
        for (int i = down.from; i < down.to; i++) {
            for (int j = across.from + int(MEMBER); j < across.to; j += int(TEAM)) {
                meet(place_of(down, across, i, j), true, best, sum);
            }
        }
    }
    if (MAXIMUM) best = team_max(best);
    else sum = team_sum(sum) / max(float(down.counted) * float(across.counted), 1.0);
    if (!wanted) return;
    if (INTEGERS) y_put(AT(y, at), uint(best));
    else y_store(AT(y, at), MAXIMUM ? ranked(best) : sum);
}

void main() {
    take(TEAM_INDEX);
    Window down = window_y(push.first_column + cell.y);
    if (TEAM > 1u) pool(down, begin, leader);  // idle teams too, for the barriers
    else for (uint at = begin; at < end; at++) pool(down, at, true);
}
