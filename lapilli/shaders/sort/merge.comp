// Merges each two sorted runs into one. An invocation makes STRETCH entries of it, from where a
// binary search along that diagonal of the merge says that they begin.
#version 450
#include "include/common.glsl"
#include "sort/entries.glsl"

layout(constant_id = 10) const uint STRETCH = 8;

ivec2 entry_of(uint start, uint count, uint i) {
    return i < count ? ivec2(words_of(sorted_pairs[push.sorted_offset / 2u + start + i])) : LAST;
}

void main() {
    uint stretches = ceil_div(push.kept, STRETCH), task = INVOCATION / stretches;
    uint row = task / push.runs, run = task % push.runs, from = INVOCATION % stretches * STRETCH;
    if (row >= push.rows) return;
    uint elements = push.width - run * push.span, span_before = push.span / 2u;
    uvec2 counts = min(uvec2(elements, left(elements, span_before)), push.kept_before);
    uint a = (row * ceil_div(push.width, span_before) + 2u * run) * push.kept_before, b = a + push.kept_before;
    uint to = min(min(from + STRETCH, push.kept), counts.x + counts.y);
    if (from >= to) return;

    uint i = left(from, counts.y), most = min(from, counts.x);  // how many of those before it are the first run's
    while (i < most) {
        uint middle = (i + most) / 2u;
        if (precedes(entry_of(a, counts.x, middle), entry_of(b, counts.y, from - 1u - middle))) i = middle + 1u;
        else most = middle;
    }
    uint j = from - i;
    ivec2 one = entry_of(a, counts.x, i), other = entry_of(b, counts.y, j);
    for (uint at = from; at < to; at++) {
        bool firsts = precedes(one, other);
        emit(row, run, at, firsts ? one : other);
        i += uint(firsts);
        j += uint(!firsts);
        ivec2 next = entry_of(firsts ? a : b, firsts ? counts.x : counts.y, firsts ? i : j);
        one = firsts ? next : one;
        other = firsts ? other : next;
    }
}
