// A GEMM of at most 8 rows (TILE_M) whose operands both lie along k, in aligned octets.
// A workgroup reads four rows of b once, 16 bytes at a time, and each load of a serves them all.
#version 450
#define SUBGROUP_ARITHMETIC
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 23) const uint MOST_SUBGROUPS = 1;
shared vec4 shares[TILE_M * MOST_SUBGROUPS];

void main() {
    if (!locate_tile()) return;
    uint columns[4], rows[TILE_M];
    vec4 sums[TILE_M];
    UNROLL for (uint j = 0; j < 4u; j++) columns[j] = b_line(tile_column + j).x;
    UNROLL for (uint i = 0; i < TILE_M; i++) { rows[i] = a_line(i); sums[i] = vec4(0); }

    const uint PIECE = b_narrow ? 8u : 4u;
    [[dont_unroll]] for (uint k = k_begin + PIECE * LANE; k < k_end; k += PIECE * GROUP_SIZE) {
        mat2x4 right[4];
        UNROLL for (uint j = 0; j < 4u; j++) {
            if (b_narrow) right[j] = VEC8_FLOATS(b, columns[j] + k);
            else right[j][0] = b_load4(columns[j] + k, 1u, 4u);
        }
        UNROLL for (uint i = 0; i < TILE_M; i++) {
            mat2x4 row;
            if (b_narrow) row = VEC8_FLOATS(a, rows[i] + k);
            else row[0] = a_load4(rows[i] + k, 1u, 4u);
            UNROLL for (uint j = 0; j < 4u; j++) {
                UNROLL for (uint h = 0; h < PIECE / 4u; h++) sums[i][j] = accumulate(sums[i][j], row[h], right[j][h]);
            }
        }
    }

    UNROLL for (uint i = 0; i < TILE_M; i++) {
        vec4 share = subgroupAdd(sums[i]);
        if (subgroupElect()) shares[gl_SubgroupID * TILE_M + i] = share;
    }
    barrier();
    if (LANE < TILE_M) {
        vec4 whole = shares[LANE];
        for (uint s = 1u; s < gl_NumSubgroups; s++) whole += shares[s * TILE_M + LANE];
        finish(LANE, tile_column, whole);
    }
}
