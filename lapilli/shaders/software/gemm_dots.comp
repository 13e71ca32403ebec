// A GEMM of one or two rows (TILE_M) for lavapipe, which reads both operands through their addresses.
// A workgroup computes one quad of columns, each lane a share of k. The rows of a and b are contiguous
// float32, and k is a multiple of DEPTH vectors.
#version 450
#define SUBGROUP_SHUFFLE
#define ADDRESSES
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "software/addresses.glsl"

layout(constant_id = 23) const uint DEPTH = 4;

void main() {
    if (!locate_tile()) return;
    uint rows[TILE_M];
    vec4 sums[TILE_M];
    UNROLL for (uint i = 0; i < TILE_M; i++) { rows[i] = a_row_start(i); sums[i] = vec4(0); }
    uint k = k_begin;
    [[dont_unroll]] do {
        UNROLL for (uint d = 0; d < DEPTH; d++) {
            vec4 right;
            UNROLL for (uint j = 0; j < 4u; j++) right[j] = dealt(Words(ADDRESS(1, b, b_row_start(tile_column + j).x + k)), d * GROUP_SIZE);
            UNROLL for (uint i = 0; i < TILE_M; i++) {
                sums[i] = fma(vec4(dealt(Words(ADDRESS(0, a, rows[i] + k)), d * GROUP_SIZE)), right, sums[i]);
            }
        }
        k += DEPTH * GROUP_SIZE;
    } while (k < k_end);

    UNROLL for (uint i = 0; i < TILE_M; i++) {
        UNROLL for (uint reach = 1u; reach < GROUP_SIZE; reach *= 2u) sums[i] += subgroupShuffleXor(sums[i], reach);
    }
    store_result(lane, tile_column, mix(sums[TILE_M - 1u], sums[0], bvec4(lane == 0u)));
}
