// The core of the products of few rows: ROWS rows of x with COLUMNS rows of a weight, which are read
// once. TEAM invocations share them. Each takes a run from both halves of a group at a time, since
// most formats keep those in the same bytes.
#include "quantized/runs.glsl"
layout(constant_id = 43) const uint TEAM = 1;  // one invocation, or the workgroup
const uint SHARERS = 4u / RUN_WORDS;           // of a group

#define TEAM_INDEX (LANE / TEAM)

// How a kernel reads the binding NAME, whose number is SLOT.
#define READ_WORD(SLOT, NAME, i) NAME##_words[push.NAME##_offset + i]
#define READ_RUN(SLOT, NAME, i, word) RUN_OF(NAME, i + word)
#define READ_QUAD(SLOT, NAME, row, i, within) NAME##_load4(i + within, 1u, 4u)
#define READ_VEC8(SLOT, NAME, row, i, within) VEC8_FLOATS(NAME, i + within)

vec2 run_scaling(Row row, uint group, uint within) { return load_scale_and_offset(row, group, within); }

shared vec4 shares[TEAM];

// The sum over the team, in its first invocation.
vec4 team_total(vec4 own) {
    if (TEAM == 1u) return own;
#ifdef SUBGROUP_ARITHMETIC
    own = subgroupAdd(own);
    uint count = gl_NumSubgroups;
    if (count == 1u) return own;
    if (subgroupElect()) shares[gl_SubgroupID] = own;
#else
    uint count = TEAM;
    shares[LANE] = own;
#endif
    barrier();
    own = shares[0];
    for (uint i = 1u; LANE == 0u && i < count; i++) own += shares[i];
    barrier();
    return own;
}

void dot_products(out vec4 sums[SUMS], Row row, Span span, uint first_group, uint end_group) {
    UNROLL for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
    uint member = LANE % TEAM, sharers = TEAM > 1u ? SHARERS : 1u, within = member % sharers * 4u * RUN_WORDS;
    [[dont_unroll]] for (uint group = first_group + member / sharers; group < end_group; group += TEAM / sharers) {
        add_run(sums, row, span, group, within);
        add_run(sums, row, span, group, within + 16u);
    }
}

// In TURNS calls each of the team's totals comes to one invocation, with its place. The others get one past the last.
const uint TURNS = SUMS;
vec4 own_total(vec4 sums[SUMS], uint turn, out uint s) {
    s = LANE % TEAM == 0u ? turn : SUMS;
    return team_total(sums[turn]);
}
