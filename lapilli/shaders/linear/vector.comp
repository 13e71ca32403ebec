// A GEMM of at most 8 rows (TILE_M), which is bound by reading b once.
// A team of neighbouring invocations computes one quad of columns, each member a share of k.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 23) const uint TEAM = 1;  // a power of two
shared vec4 shares[GROUP_SIZE];

vec4 team_total(vec4 mine) {
    if (TEAM == 1u) return mine;
    shares[LANE] = mine;
    barrier();
    UNROLL for (uint reach = TEAM / 2u; reach > 0u; reach /= 2u) {
        if (LANE % TEAM < reach) shares[LANE] += shares[LANE + reach];
        barrier();
    }
    return shares[LANE];
}

void main() {
    if (!locate_tile()) return;
    uint column = tile_column + LANE / TEAM * 4u, member = LANE % TEAM;
    uvec2 columns[4];
    UNROLL for (uint j = 0; j < 4u; j++) columns[j] = b_line(column + j);
    uint rows[TILE_M];
    vec4 sums[TILE_M];
    UNROLL for (uint i = 0; i < TILE_M; i++) { rows[i] = a_line(tile_row + i); sums[i] = vec4(0); }

    for (uint k = k_begin + 4u * member; k < k_end; k += 4u * TEAM) {
        vec4 right[4];
        UNROLL for (uint j = 0; j < 4u; j++) right[j] = b_quad(columns[j], k);
        UNROLL for (uint i = 0; i < TILE_M; i++) {
            vec4 row = a_quad(rows[i], k);
            UNROLL for (uint j = 0; j < 4u; j++) sums[i][j] = accumulate(sums[i][j], row, right[j]);
        }
    }
    UNROLL for (uint i = 0; i < TILE_M; i++) {
        vec4 whole = team_total(sums[i]);
        if (member == 0u) finish(tile_row + i, column, whole);
    }
}
