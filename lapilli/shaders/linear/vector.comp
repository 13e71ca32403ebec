// A matrix-vector product for up to 8 rows of a (TILE_M), in any layout and with no subgroup
// operations: the general form of matvec.comp. A team of TEAM neighbouring invocations computes four
// columns, each of its members over every TEAM-th vec4 of k.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 23) const uint TEAM = 1;  // a power of two
shared vec4 partial_sums[GROUP_SIZE];

// Adds up a value over each team, as a tree. Only a team's first invocation gets the whole sum.
vec4 team_sum(vec4 value) {
    if (TEAM == 1u) return value;
    partial_sums[LANE] = value;
    barrier();
    UNROLL for (uint distance = TEAM / 2u; distance > 0u; distance /= 2u) {
        if (LANE % TEAM < distance) partial_sums[LANE] += partial_sums[LANE + distance];
        barrier();
    }
    return partial_sums[LANE];
}

void main() {
    if (!locate_tile()) return;
    uint column = tile_column + LANE / TEAM * 4u, member = LANE % TEAM;
    uvec2 b_starts[4];
    UNROLL for (uint j = 0; j < 4u; j++) b_starts[j] = b_row_start(column + j);
    uint a_starts[TILE_M];
    vec4 sums[TILE_M];
    UNROLL for (uint i = 0; i < TILE_M; i++) { a_starts[i] = a_row_start(tile_row + i); sums[i] = vec4(0); }

    for (uint k = k_begin + 4u * member; k < k_end; k += 4u * TEAM) {
        vec4 b_values[4];
        UNROLL for (uint j = 0; j < 4u; j++) b_values[j] = load_b4(b_starts[j], k);
        UNROLL for (uint i = 0; i < TILE_M; i++) {
            vec4 a_values = load_a4(a_starts[i], k);
            UNROLL for (uint j = 0; j < 4u; j++) sums[i][j] = add_dot(sums[i][j], a_values, b_values[j]);
        }
    }
    UNROLL for (uint i = 0; i < TILE_M; i++) {
        vec4 sum = team_sum(sums[i]);
        if (member == 0u) store_result(tile_row + i, column, sum);
    }
}
