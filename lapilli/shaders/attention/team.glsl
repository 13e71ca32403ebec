// Teams of 8 invocations, which share ROWS rows of scores. An invocation's team is PLACE / TEAM.
const uint TEAM = 8, TEAMS = GROUP_SIZE / TEAM;

#ifdef SUBGROUP_SHUFFLE
#define PLACE (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#else
#define PLACE LANE
shared float exchanged[ROWS * GROUP_SIZE];
#endif

const bool MAXIMUM = false, SUM = true;
float combined(float a, float b, bool reduction) { return reduction == SUM ? a + b : max(a, b); }

// Gives every member the maximum or the sum of its team's values, for each row.
void reduce_over_team(inout float values[ROWS], bool reduction) {
#ifdef SUBGROUP_SHUFFLE
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint reach = 1u; reach < TEAM; reach *= 2u) {
        values[r] = combined(values[r], subgroupShuffleXor(values[r], reach), reduction);
    }
#else
    UNROLL for (uint r = 0; r < ROWS; r++) exchanged[r * GROUP_SIZE + LANE] = values[r];
    barrier();
    UNROLL for (uint r = 0; r < ROWS; r++) UNROLL for (uint j = 1u; j < TEAM; j++) {
        values[r] = combined(values[r], exchanged[r * GROUP_SIZE + (LANE ^ j)], reduction);
    }
#endif
}
