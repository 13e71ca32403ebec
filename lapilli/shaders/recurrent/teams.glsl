// The delta rule's kernels keep a row of a head's state in the registers of a team of invocations.
// ops/recurrent/teams.py chooses their sizes. The kernel defines Sum, the type of what a team adds up.
layout(constant_id = 9) const uint TEAM = 8;
layout(constant_id = 10) const uint KEY_QUADS = 4;  // the vec4s of a key that each member holds
const uint TEAMS = GROUP_SIZE / TEAM;

uint team, member;

#ifdef SUBGROUP_SHUFFLE
uint lane_in_group() { return gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID; }

Sum team_sum(Sum part) {
    UNROLL for (uint distance = 1u; distance < TEAM; distance *= 2u) part += subgroupShuffleXor(part, distance);
    return part;
}
#else
shared Sum parts[GROUP_SIZE];

uint lane_in_group() { return LANE; }

Sum team_sum(Sum part) {
    parts[LANE] = part;
    barrier();
    Sum sum = Sum(0);
    UNROLL for (uint i = 0u; i < TEAM; i++) sum += parts[team * TEAM + i];
    barrier();
    return sum;
}
#endif

void join_team() {
    team = lane_in_group() / TEAM;
    member = lane_in_group() % TEAM;
}

// The first element of a key that a member's i-th vec4 holds. Neighbours hold neighbouring ones.
uint element_of(uint i) { return 4u * (i * TEAM + member); }
