// The exact sum or product of each segment of each row of integers. A team takes a segment
// (teams.glsl). A second dispatch of this kernel reduces the results of a row's segments.
//
// Numbers are 64 bits wide, as a low and a high word. The last dispatch has no y_high: it stores
// the low word, and reports a result that needs more.
#version 450
#undef SUBGROUP_ARITHMETIC  // no subgroup operation carries between words; a wheel builds both forms
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint x_offset, x_step0, x_step1, x_step;
    uint x_high_offset, x_high_step0, x_high_step1, x_high_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint y_high_offset, y_high_step0, y_high_step1, y_high_step;
    uint fault_offset, fault_code;
} push;
layout(constant_id = 13) const bool PRODUCT = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, x_high)
OUTPUT(2, y)
OUTPUT(3, y_high)
INOUT(4, fault)
#include "index/faults.glsl"

// The high word of a product whose magnitude is past 2^31. Only a factor of zero brings it back.
const uint TOO_LARGE = 0x40000000u;

uint sign_word(uint low) { return uint(int(low) >> 31); }
uint magnitude(uvec2 a) { return a.y == 0u ? a.x : 0u - a.x; }

// Fewer than 2^30 terms of 32 bits cannot overflow this.
uvec2 plus(uvec2 a, uvec2 b) {
    uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 times(uvec2 a, uvec2 b) {
    uint high, low;
    umulExtended(magnitude(a), magnitude(b), high, low);
    bool is_zero = (a.x | a.y) == 0u || (b.x | b.y) == 0u;
    bool too_large = a.y == TOO_LARGE || b.y == TOO_LARGE || high != 0u || low > 0x80000000u;
    return uvec2(a.x * b.x, is_zero ? 0u : too_large ? TOO_LARGE : a.y ^ b.y);
}

uvec2 combined(uvec2 a, uvec2 b) { return PRODUCT ? times(a, b) : plus(a, b); }
TEAM_REDUCTION(uvec2, team_total, unused, combined)

void main() {
    take(TEAM_INDEX);
    uvec2 total = uvec2(PRODUCT, 0);
    EACH_QUAD(at, begin, end) {
        uvec4 low = x_bits4(AT(x, at), push.x_step, end - at);
        uvec4 high = uvec4(ivec4(low) >> 31);
        if (x_high_present) high = x_high_bits4(AT(x_high, at), push.x_high_step, end - at);
        low = mix(uvec4(PRODUCT), low, first(end - at));
        UNROLL for (uint j = 0u; j < 4u; j++) total = combined(total, uvec2(low[j], high[j]));
    }
    total = team_total(total);
    if (!leader) return;
    y_put(AT(y, part), total.x);
    if (y_high_present) y_high_put(AT(y_high, part), total.y);
    if (fault_present && total.y != sign_word(total.x)) report_index(int(total.y), total.x);
}
