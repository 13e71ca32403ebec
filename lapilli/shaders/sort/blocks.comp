// Sorts each run of SPAN elements with a bitonic network. A workgroup holds BLOCK entries, which
// may be several runs, in shared memory; or with ALONE, each invocation holds one run in registers.
#version 450
#include "include/common.glsl"
#include "sort/entries.glsl"

layout(constant_id = 10) const uint SPAN = 2;
layout(constant_id = 11) const uint BLOCK = 128;
layout(constant_id = 12) const uint STEPS = 1;  // of the network
layout(constant_id = 13) const bool ALONE = false;
shared ivec2 block[ALONE ? 1u : BLOCK];
ivec2 held[ALONE ? SPAN : 1u];

ivec2 entry_at(uint task, uint i) {
    uint row = task / push.runs, index = task % push.runs * SPAN + i;
    if (row >= push.rows || index >= push.width) return LAST;
    uint place = place_in(row, push.x_step0, push.x_step1) + index * push.x_step;
    int key = x_type >= INT32 ? x_int(place) : rank_of(x_load(place));
    return ivec2(DESCENDING ? ~key : key, index);
}

void write(uint task, uint i, ivec2 entry) {
    if (i < push.kept && entry.y != LAST.y) emit(task / push.runs, task % push.runs, i, entry);
}

// The two places that a pair compares in a step. A merge begins with a mirrored step.
uvec2 places(uint pair, uint size, uint reach) {
    uint low = pair + (pair & ~(reach - 1u));
    return uvec2(low, low ^ (2u * reach == size ? size - 1u : reach));
}

#define ORDER(entries, pair) { \
    uvec2 at = places(pair, size, reach); \
    ivec2 a = entries[at.x], b = entries[at.y]; \
    bvec2 swapped = bvec2(precedes(b, a)); \
    entries[at.x] = mix(a, b, swapped); \
    entries[at.y] = mix(b, a, swapped); }
#define NEXT_STEP reach = reach > 1u ? reach / 2u : (size *= 2u) / 2u

void main() {
    uint size = 2u, reach = 1u;
    if (ALONE) {
        UNROLL for (uint i = 0; i < SPAN; i++) held[i] = entry_at(INVOCATION, i);
        UNROLL for (uint i = 0; i < STEPS * SPAN / 2u; i++) {
            ORDER(held, i % (SPAN / 2u))
            if (i % (SPAN / 2u) == SPAN / 2u - 1u) NEXT_STEP;
        }
        UNROLL for (uint i = 0; i < SPAN; i++) write(INVOCATION, i, held[i]);
        return;
    }
    uint first_task = GROUP * (BLOCK / SPAN);
    for (uint i = LANE; i < BLOCK; i += GROUP_SIZE) block[i] = entry_at(first_task + i / SPAN, i % SPAN);
    [[dont_unroll]] for (uint done = 0; done < STEPS; done++, NEXT_STEP) {
        barrier();
        UNROLL for (uint i = 0; i < BLOCK / 2u; i += GROUP_SIZE) ORDER(block, i + LANE)
    }
    barrier();
    for (uint i = LANE; i < BLOCK; i += GROUP_SIZE) write(first_task + i / SPAN, i % SPAN, block[i]);
}
