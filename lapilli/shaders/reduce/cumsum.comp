// Running sums along each row, in float32 or in integers. A team walks one segment (teams.glsl),
// a quad for each member at a time. It starts from `carry`, the sum of the segments before it, and
// writes each running sum to y, or else only the segment's own sum to `totals`.
// Integers wrap. The first running sum that does so follows an exact one, so it is always reported.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint carry_offset, carry_step0, carry_step1, carry_step;
    uint totals_offset, totals_step0, totals_step1, totals_step;
    uint fault_offset, fault_code;
} push;
layout(constant_id = 13) const bool EXCLUSIVE = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, carry)
OUTPUT(2, y)
OUTPUT(3, totals)
INOUT(4, fault)
#include "index/faults.glsl"

// Sums travel as bits, so that one loop serves both types.
const bool INTEGERS = x_type >= INT32;
uvec4 plus(uvec4 a, uvec4 b) { return INTEGERS ? a + b : floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b)); }
uint plus(uint a, uint b) { return plus(uvec4(a), uvec4(b)).x; }

const uint RUN = 16;  // a team is one invocation, or a workgroup of whole runs
shared uint own[GROUP_SIZE], runs[GROUP_SIZE / RUN + 1u];

// The sum of `mine` over the members before this one, and over all.
uvec2 scanned(uint mine) {
    if (TEAM == 1u) return uvec2(0u, mine);
    own[LANE] = mine;
    barrier();
    uvec2 sums = uvec2(0);
    UNROLL for (uint i = 0; i < RUN - 1u; i++) sums.x = plus(sums.x, i < LANE % RUN ? own[LANE / RUN * RUN + i] : 0u);
    if (LANE % RUN == RUN - 1u) runs[LANE / RUN] = plus(sums.x, mine);
    barrier();
    UNROLL for (uint i = 0; i < TEAM / RUN; i++) sums = plus(sums.xyxy, uvec4(i < LANE / RUN ? runs[i] : 0u, runs[i], 0, 0)).xy;
    return sums;
}

// Reports a term that overflows the sum before it. An exclusive sum never adds the row's last term.
void check_overflow(uvec4 before, uvec4 terms, uint at, uint n) {
    uvec4 after = before + terms;
    bvec4 wraps = lessThan(ivec4((before ^ after) & (terms ^ after)), ivec4(0));
    uint added = EXCLUSIVE ? min(n, left(push.width - 1u, at)) : n;
    if (any(mix(bvec4(false), wraps, first(added)))) report_index(0, push.width);
}

void main() {
    take(TEAM_INDEX);
    uint sum = carry_present ? carry_bits(AT(carry, part)) : 0u;
    for (uint start = begin; start < end; start += 4u * TEAM) {
        uint at = start + 4u * MEMBER, n = left(end, at);
        uvec4 terms = INTEGERS ? x_bits4(AT(x, at), push.x_step, n) : floatBitsToUint(LOAD(x, at, n));
        uvec4 v = plus(terms, uvec4(0, terms.xyz));
        v = plus(v, uvec4(0, 0, v.xy));
        uvec2 others = scanned(v.w);
        v = plus(EXCLUSIVE ? uvec4(0, v.xyz) : v, uvec4(plus(sum, others.x)));
        if (fault_present) check_overflow(EXCLUSIVE ? v : v - terms, terms, at, n);
        if (y_present) y_put4(AT(y, at), push.y_step, n, INTEGERS ? v : as_bits(uintBitsToFloat(v), y_type));
        sum = plus(sum, others.y);
    }
    if (totals_present && leader) totals_put(AT(totals, part), sum);
}
