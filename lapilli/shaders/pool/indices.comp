// For each window of a max pool, finds the index in its plane of the element that the pool chose, or -1
// if the window holds only padding. As in PyTorch, that is the first greatest element, or the last NaN.
// The grid of teams.glsl is planes by output rows. A team takes a strip of outputs, one after another,
// and its members share out each window's taps. Most teams are of one.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column;
    uint x_offset, x_step0, x_step2, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    int size_y, taps_y, stride_y, dilation_y, before_y, counted_from_y, counted_to_y;
    int size_x, taps_x, stride_x, dilation_x, before_x, counted_from_x, counted_to_x;
} push;
layout(constant_id = 15) const uint SMALL = 0;  // if not 0, neither side of a window has more taps

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
#include "pool/windows.glsl"

int best, chosen;

void meet(Window down, Window across, ivec2 tap) {
    tap += ivec2(down.from, across.from);
    bool inside = all(lessThan(tap, ivec2(down.to, across.to)));
    int line = down.start + tap.x * push.dilation_y, column = across.start + tap.y * push.dilation_x;
    uint place = cell.x * push.x_step0 + uint(line) * push.x_step2 + uint(column) * push.x_step;
    int rank = mix(LEAST_RANK, rank_of(x_load(mix(0u, place, inside))), inside);
    chosen = mix(chosen, line * push.size_x + column, rank > best || rank == NAN_RANK);
    best = max(best, rank);
}

void find(Window down, uint at, bool wanted) {
    Window across = window_x(at);
    best = LEAST_RANK;
    chosen = -1;
    if (SMALL > 0u) {
        int side = int(max(SMALL, 1u));
        UNROLL for (int tap = 0; tap < int(SMALL * SMALL); tap++) meet(down, across, ivec2(tap / side, tap % side));
    } else {
        int columns = across.to - across.from, taps = (down.to - down.from) * columns;
        for (int tap = int(MEMBER); tap < taps; tap += int(TEAM)) meet(down, across, ivec2(tap / columns, tap % columns));
    }
    if (TEAM > 1u) {
        int top = team_max(best), direction = top == NAN_RANK ? 1 : -1;
        chosen = direction * team_max(best == top ? direction * chosen : LEAST_RANK);
    }
    if (wanted) y_put(AT(y, at), uint(chosen));
}

void main() {
    take(TEAM_INDEX);
    Window down = window_y(push.first_column + cell.y);
    if (TEAM > 1u) find(down, begin, leader);  // idle teams too, for the barriers
    else for (uint at = begin; at < end; at++) find(down, at, true);
}
