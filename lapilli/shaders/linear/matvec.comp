// A matrix-vector product for up to 8 rows of a (TILE_M), where both operands lie along k and are
// aligned to 16 bytes. A workgroup reads four rows of b once, 16 bytes to an invocation at a time,
// and each load of a serves all four. The sums are added within subgroups, and then across them.
#version 450
#define SUBGROUP_ARITHMETIC
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 23) const uint MOST_SUBGROUPS = 1;
shared vec4 subgroup_sums[TILE_M * MOST_SUBGROUPS];

void main() {
    if (!locate_tile()) return;
    uint b_starts[4], a_starts[TILE_M];
    vec4 sums[TILE_M];
    UNROLL for (uint j = 0; j < 4u; j++) b_starts[j] = b_row_start(tile_column + j).x;
    UNROLL for (uint i = 0; i < TILE_M; i++) { a_starts[i] = a_row_start(i); sums[i] = vec4(0); }

    const uint PER_LOAD = b_narrow ? 8u : 4u;  // elements of b in 16 bytes
    [[dont_unroll]] for (uint k = k_begin + PER_LOAD * LANE; k < k_end; k += PER_LOAD * GROUP_SIZE) {
        mat2x4 b_values[4];
        UNROLL for (uint j = 0; j < 4u; j++) {
            if (b_narrow) b_values[j] = VEC8_FLOATS(b, b_starts[j] + k);
            else b_values[j][0] = b_load4(b_starts[j] + k, 1u, 4u);
        }
        UNROLL for (uint i = 0; i < TILE_M; i++) {
            mat2x4 a_values;
            if (b_narrow) a_values = VEC8_FLOATS(a, a_starts[i] + k);
            else a_values[0] = a_load4(a_starts[i] + k, 1u, 4u);
            UNROLL for (uint j = 0; j < 4u; j++) {
                UNROLL for (uint v = 0; v < PER_LOAD / 4u; v++) sums[i][j] = add_dot(sums[i][j], a_values[v], b_values[j][v]);
            }
        }
    }

    UNROLL for (uint i = 0; i < TILE_M; i++) {
        vec4 sum = subgroupAdd(sums[i]);
        if (subgroupElect()) subgroup_sums[gl_SubgroupID * TILE_M + i] = sum;
    }
    barrier();
    if (LANE < TILE_M) {
        vec4 sum = subgroup_sums[LANE];
        for (uint s = 1u; s < gl_NumSubgroups; s++) sum += subgroup_sums[s * TILE_M + LANE];
        store_result(LANE, tile_column, sum);
    }
}
