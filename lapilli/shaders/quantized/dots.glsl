// The loop over k and the reduction of the quantised matrix-vector kernels on a GPU.
// software/dots.glsl offers the same names for lavapipe, so the kernels' bodies serve both.
//
// A team of TEAM invocations computes the dot products of ROWS rows of x with COLUMNS rows of a weight,
// which it reads once. An invocation takes a run from each half of a group of 32 at a time, since most
// formats keep those in the low and high nibbles of the same bytes. With INTEGER_DOTS, rounded_dots.glsl
// takes the place of the loop and of the reduction.
#include "quantized/runs.glsl"
layout(constant_id = 43) const uint TEAM = 1;  // for floats, one invocation or the whole workgroup

// These read from the binding NAME, whose number is SLOT: a word, a run of words, four floats, or eight
// if a run has so many.
#define READ_WORD(SLOT, NAME, i) NAME##_words[push.NAME##_offset + i]
#define READ_RUN(SLOT, NAME, i, word) RUN_OF(NAME, i + word)
#define READ_VEC4(SLOT, NAME, row, i, within) NAME##_load4(i + within, 1u, 4u)
#define READ_VEC8(SLOT, NAME, row, i, within) \
    (RUN_WORDS == 1u ? mat2x4(READ_VEC4(SLOT, NAME, row, i, within), vec4(0)) : VEC8_FLOATS(NAME, i + within))

vec2 run_scale_and_offset(Row row, uint group, uint within) { return load_scale_and_offset(row, group, within); }

#ifdef INTEGER_DOTS
#include "quantized/rounded_dots.glsl"
#else
const uint LANES_PER_GROUP = 4u / RUN_WORDS;
#define TEAM_INDEX (LANE / TEAM)

// Gives each invocation its part of the dot products over a range of groups. `row` says which weight
// they are of, and in what format.
void dot_products(out vec4 sums[SUMS], Row row, WeightRows rows, uint first_group, uint end_group) {
    UNROLL for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
    uint member = LANE % TEAM, lanes = TEAM > 1u ? LANES_PER_GROUP : 1u, within = member % lanes * 4u * RUN_WORDS;
    [[dont_unroll]] for (uint group = first_group + member / lanes; group < end_group; group += TEAM / lanes) {
        accumulate_run(sums, row, rows, group, within);
        accumulate_run(sums, row, rows, group, within + 16u);
    }
}

shared vec4 partial_sums[TEAM * SUMS];

// The whole team calls this for each of STORE_ROUNDS rounds. An invocation that gets a finished sum to
// store gets its number in s, and the others get an s of SUMS or more.
const uint STORE_ROUNDS = TEAM == 1u ? SUMS : 1u;
vec4 reduce_for_store(vec4 sums[SUMS], uint round, out uint s) {
    s = TEAM == 1u ? round : LANE;
    if (TEAM == 1u) return sums[round];
#ifdef SUBGROUP_ARITHMETIC
    uint count = gl_NumSubgroups;
    UNROLL for (uint i = 0; i < SUMS; i++) {
        vec4 sum = subgroupAdd(sums[i]);
        if (subgroupElect()) partial_sums[gl_SubgroupID * SUMS + i] = sum;
    }
#else
    uint count = TEAM;
    UNROLL for (uint i = 0; i < SUMS; i++) partial_sums[LANE * SUMS + i] = sums[i];
#endif
    barrier();
    vec4 sum = vec4(0);
    for (uint i = 0; s < SUMS && i < count; i++) sum += partial_sums[i * SUMS + s];
    barrier();
    return sum;
}
#endif
