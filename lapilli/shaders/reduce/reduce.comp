// Reduces each segment of each row to its extreme, or to the sum or product of its floats, and
// gives where the first extreme lies. A team takes a segment (teams.glsl). A second dispatch of this
// kernel reduces the results of a row's segments; `places` then says where each of them came from.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_place;
    uint x_offset, x_step0, x_step1, x_step;
    uint places_offset, places_step0, places_step1, places_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint place_offset, place_step0, place_step1, place_step;
    float divisor;
} push;
const uint SUM = 0, PRODUCT = 1, MAXIMUM = 2, MINIMUM = 3;
layout(constant_id = 13) const uint KIND = 0;
layout(constant_id = 14) const bool TRUTH = false;  // an element counts as 1 unless it is zero

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, places)
OUTPUT(2, y)
OUTPUT(3, place)

const bool INTEGERS = (x_present ? x_type : y_type) >= INT32;  // rows of no elements have no x
#define TIMES(a, b) ((a) * (b))
#define COMBINE(a, b) (KIND == SUM ? PLUS(a, b) : TIMES(a, b))
#define INTS(at) x_int4(AT(x, at), push.x_step, end - at)
TEAM_REDUCTION(float, team_product, subgroupMul, TIMES)

void accumulate_floats() {
    vec4 neutral = vec4(KIND == PRODUCT), so_far = neutral;
    EACH_QUAD(at, begin, end) {
        vec4 v = mix(neutral, LOAD(x, at, end - at), first(end - at));
        so_far = COMBINE(so_far, v);
    }
    float own = COMBINE(COMBINE(so_far.x, so_far.y), COMBINE(so_far.z, so_far.w));
    float result = KIND == SUM ? team_sum(own) : team_product(own);
    if (push.divisor != 1.0) result = push.divisor == 0.0 ? NAN : result / push.divisor;
    if (leader) y_store(AT(y, part), result);
}

// Turns the order round for a minimum, in which NaN still wins. It is its own inverse.
ivec4 keyed(ivec4 ranks) {
    if (KIND == MAXIMUM) return ranks;
    return INTEGERS || TRUTH ? ~ranks : mix(-ranks, ranks, equal(ranks, ivec4(NAN_RANK)));
}

void find_extreme() {
    int best = LEAST_RANK;
    uint found = begin;
    EACH_QUAD(at, begin, end) {
        ivec4 keys = INTEGERS ? INTS(at) : ranks_of(LOAD(x, at, end - at));
        keys = keyed(TRUTH ? ivec4(bvec4(keys)) : keys);
        keys = mix(ivec4(LEAST_RANK), keys, first(end - at));
        UNROLL for (uint j = 0u; j < 4u; j++) {
            found = keys[j] > best ? at + j : found;
            best = max(best, keys[j]);
        }
    }
    int winner = team_max(best);
    if (place_present) {
        found = uint(-team_max(best == winner ? -int(found) : LEAST_RANK));
        found = places_present ? places_bits(AT(places, found)) : push.first_place + found;
        if (leader) place_put(AT(place, part), found);
    }
    if (y_present && leader) {
        int rank = keyed(ivec4(winner)).x;
        if (TRUTH) y_put(AT(y, part), uint(rank > 0));
        else if (INTEGERS) y_put(AT(y, part), uint(rank));
        else y_store(AT(y, part), ranked(rank));
    }
}

void main() {
    take(TEAM_INDEX);
    if (KIND >= MAXIMUM) find_extreme();
    else accumulate_floats();
}
