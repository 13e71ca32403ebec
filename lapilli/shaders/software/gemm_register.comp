// A GEMM with no barrier and no shared memory: the default on software drivers.
// An invocation holds TILE_M rows of its own few quads of columns in registers. With
// SUBGROUP_SHUFFLE the workgroup is exactly one subgroup, and each lane loads a share of a's rows
// for all; otherwise every lane loads them itself.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 23) const bool B_ALONG_N = false;  // b is then bound transposed, in quads
const uint QUADS_N = TILE_N / (4u * GROUP_SIZE) + uint(TILE_N < 4u * GROUP_SIZE);
const uint ROWS_AT_ONCE = 4;

void main() {
    if (!locate_tile()) return;
    uvec2 columns[QUADS_N * 4u];
    UNROLL for (uint j = 0; j < QUADS_N * 4u; j++) {
        columns[j] = b_row_start(tile_column + (j / 4u * GROUP_SIZE + LANE) * 4u + j % 4u);
    }
    vec4 sums[TILE_M * QUADS_N];
    UNROLL for (uint i = 0; i < TILE_M * QUADS_N; i++) sums[i] = vec4(0);

    uint k = k_begin;
    do {
        vec4 right[QUADS_N * 4u];
        UNROLL for (uint j = 0; j < QUADS_N * 4u; j++) {
            if (B_ALONG_N) {
                uint step = k + j % 4u;
                bool inside = WHOLE_VEC4S || step < k_end;
                vec4 across = b_load4(columns[j & ~3u].x + (inside ? step : k) * push.b_step, 1u, 4u);
                across = mix(vec4(0), across, bvec4(inside));
                UNROLL for (uint i = 0; i < 4u; i++) right[(j & ~3u) + i][j % 4u] = across[i];
            } else {
                right[j] = load_b4(columns[j], k);
            }
        }
        vec4 loaded;
        UNROLL for (uint i = 0; i < TILE_M; i++) {
#ifdef SUBGROUP_SHUFFLE
            if (i % GROUP_SIZE == 0u) loaded = load_a4(a_row_start(tile_row + i + gl_SubgroupInvocationID), k);
            vec4 row = subgroupShuffle(loaded, i % GROUP_SIZE);
#else
            vec4 row = load_a4(a_row_start(tile_row + i), k);
#endif
            UNROLL for (uint q = 0; q < QUADS_N; q++) {
                vec4 s = sums[i * QUADS_N + q];
                sums[i * QUADS_N + q] = vec4(
                    add_dot(s.x, row, right[4u * q]), add_dot(s.y, row, right[4u * q + 1u]),
                    add_dot(s.z, row, right[4u * q + 2u]), add_dot(s.w, row, right[4u * q + 3u]));
            }
        }
        k += 4u;
    } while (k < k_end);

    // Unrolling the whole epilogue takes a driver seconds to compile, and a variable index would
    // move the sums to memory. So a few rows are stored, and the rest shift down.
    uint row = tile_row, last = min(tile_row + TILE_M, push.m);
    [[dont_unroll]] do {
        UNROLL for (uint i = 0; i < ROWS_AT_ONCE * QUADS_N; i++) {
            store_result(row + i / QUADS_N, tile_column + (i % QUADS_N * GROUP_SIZE + LANE) * 4u, sums[i]);
        }
        UNROLL for (uint i = ROWS_AT_ONCE * QUADS_N; i < TILE_M * QUADS_N; i++) {
            sums[i - ROWS_AT_ONCE * QUADS_N] = sums[i];
        }
        row += ROWS_AT_ONCE;
    } while (row < last);
}
