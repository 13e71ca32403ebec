// This offers the names of quantized/dots.glsl for lavapipe, and reads through buffer addresses. The
// workgroup is one subgroup of 8 lanes. It takes a whole group at a time, a word of quants in each lane.
#include "software/addresses.glsl"
#include "quantized/runs.glsl"
const uint TEAM = GROUP_SIZE;

#define TEAM_INDEX 0u
#define READ_WORD(SLOT, NAME, i) word_at(Words(ADDRESS(SLOT, NAME, i)), 0u)
#define READ_RUN(SLOT, NAME, i, word) uvec4(chosen_word(Words(ADDRESS(SLOT, NAME, i)), word))
#define READ_VEC4(SLOT, NAME, row, i, within) dealt_vec4(Words(ADDRESS(SLOT, NAME, i)), NAME##_type, NEIGHBOURS(row))
#define READ_VEC8(SLOT, NAME, row, i, within) mat2x4(READ_VEC4(SLOT, NAME, row, i, within), vec4(0))
#if !defined(NEIGHBOURS)
#define NEIGHBOURS(row) 4u
#endif

// Returns source[word], for a word below 8, from loads whose addresses are the same in all lanes.
uint chosen_word(Words source, uint word) {
    uint own = word_at(source, 0u);
    UNROLL for (uint l = 1; l < TEAM; l++) own = mix(own, word_at(source, l), word == l);
    return own;
}

// Returns this lane's four of a group's 32 elements. They are dealt out to the lanes `neighbours` at a
// time, which is as many as one word of the weight holds.
vec4 dealt_vec4(Words source, uint type, uint neighbours) {
    uint narrow = uint(type != FLOAT32);
    uvec4 bits;
    UNROLL for (uint c = 0; c < 4u; c++) {
        uint first = c % neighbours + c / neighbours * neighbours * TEAM, own = word_at(source, first >> narrow);
        UNROLL for (uint l = 1; l < TEAM; l++) own = mix(own, word_at(source, first + neighbours * l >> narrow), lane == l);
        bits[c] = type == FLOAT32 ? own : own >> (neighbours == 1u ? lane : c) % 2u * 16u & 0xFFFFu;
    }
    return as_floats(bits, type);
}

vec2 run_scale_and_offset(Row row, uint group, uint within) {
    return mix(load_scale_and_offset(row, group, 0u), load_scale_and_offset(row, group, 16u), bvec2(within >= 16u));
}

void dot_products(out vec4 sums[SUMS], Row row, WeightRows rows, uint first_group, uint end_group) {
    UNROLL for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
    // The processor foresees one run through memory, but not many short ones side by side. So each
    // iteration also touches a word in each cache line of the next workgroup's rows, which come next.
    uint group = first_group, touched = 0u, last = rows.start + (rows.n - 1u) * rows.stride;
    uint ahead = rows.start + (rows.first + COLUMNS) * rows.stride, step = rows.stride * COLUMNS / row.groups;
    uint lines = ceil_div(COLUMNS * (row.format == DENSE ? 16u : row.format == Q8_0 || row.format == Q8_F32 ? 9u : 6u), 16u);  // in a step
    [[dont_unroll]] do {
        accumulate_run(sums, row, rows, group, 4u * lane);
        UNROLL for (uint line = 0; line < COLUMNS; line++) {
            if (line < lines) touched |= weight_word(row.weight, min(ahead + line * step / lines & ~1u, last));
        }
        ahead += step;
    } while (++group < end_group);
    sums[0].x += float(touched & push.k & 1u);  // nothing, since k is even
}

// This is one step of adding up two sums across the lanes, for the shuffles of one. Lanes whose bit `reach`
// is clear go on with `low`, and the others with `high`.
vec4 add_across(vec4 low, vec4 high, uint reach) {
    bvec4 is_high = bvec4((lane & reach) != 0u);
    return mix(low, high, is_high) + subgroupShuffleXor(mix(high, low, is_high), reach);
}

// Each round adds up eight of the sums, and gives each lane one total.
const uint STORE_ROUNDS = (SUMS + 7u) / 8u;
vec4 reduce_for_store(vec4 sums[SUMS], uint round, out uint s) {
    vec4 pairs[4];
    UNROLL for (uint i = 0; i < 4u; i++) {
        uint low = 8u * round + 2u * i;
        pairs[i] = add_across(sums[min(low, SUMS - 1u)], sums[min(low + 1u, SUMS - 1u)], 1u);
    }
    s = 8u * round + lane;
    return add_across(add_across(pairs[0], pairs[1], 2u), add_across(pairs[2], pairs[3], 2u), 4u);
}
