// A GEMM of float16 operands on the device's matrix hardware, summed in float32.
// Four full subgroups each own a quarter of the tile, as a grid of MATRIX_M x MATRIX_N
// accumulators. Operands are staged in shared memory, 32 steps of k at a time.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 25) const uint MATRIX_M = 2;
layout(constant_id = 26) const uint MATRIX_N = 2;
layout(constant_id = 27) const uint MATRIX_K = 16;
const uint DEPTH = 8;
#include "linear/staging.glsl"

#define SUMS coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
const uint DOWN = TILE_M / 2u / MATRIX_M, ACROSS = TILE_N / 2u / MATRIX_N;
const uint PITCH = 4u * DEPTH + 8u;  // keeps rows on 16-byte boundaries and in different banks
const uint AREA = MATRIX_M * MATRIX_N;
shared float16_t a_tile[TILE_M * PITCH];
shared float16_t b_tile[TILE_N * PITCH];
shared float results[4u * AREA];

void stage() {
    UNROLL for (uint s = 0; s < A_SHARE * 4u; s++) {
        uvec2 at = a_spot(s / 4u);
        a_tile[at.x * PITCH + at.y * 4u + s % 4u] = float16_t(a_fetched[s / 4u][s % 4u]);
    }
    UNROLL for (uint s = 0; s < B_SHARE * 4u; s++) {
        uvec2 at = b_spot(s / 4u);
        b_tile[at.x * PITCH + at.y * 4u + s % 4u] = float16_t(b_fetched[s / 4u][s % 4u]);
    }
}

void main() {
    locate_tile();
    find_lines();
    uint top = gl_SubgroupID / 2u * (TILE_M / 2u), side = gl_SubgroupID % 2u * (TILE_N / 2u);
    SUMS sums[DOWN * ACROSS];
    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = SUMS(0.0);

    fetch(k_begin);
    for (uint k = k_begin; k < k_end; k += 4u * DEPTH) {
        stage();
        barrier();
        fetch(k + 4u * DEPTH);
        [[dont_unroll]] for (uint d = 0; d < 4u * DEPTH; d += MATRIX_K) {
            coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB> columns[ACROSS];
            UNROLL for (uint j = 0; j < ACROSS; j++) {
                uint start = (side + j * MATRIX_N) * PITCH + d;
                coopMatLoad(columns[j], b_tile, start, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            }
            UNROLL for (uint i = 0; i < DOWN; i++) {
                coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA> rows;
                uint start = (top + i * MATRIX_M) * PITCH + d;
                coopMatLoad(rows, a_tile, start, PITCH, gl_CooperativeMatrixLayoutRowMajor);
                UNROLL for (uint j = 0; j < ACROSS; j++) {
                    sums[i * ACROSS + j] = coopMatMulAdd(rows, columns[j], sums[i * ACROSS + j]);
                }
            }
        }
        barrier();
    }

    // Which lane holds which element is the device's secret, so results pass through memory.
    uint mine = gl_SubgroupID * AREA;
    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) {
        coopMatStore(sums[i], results, mine, MATRIX_N, gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        for (uint e = 4u * gl_SubgroupInvocationID; e < AREA; e += GROUP_SIZE) {
            uint at = mine + e;
            finish(tile_row + top + i / ACROSS * MATRIX_M + e / MATRIX_N,
                   tile_column + side + i % ACROSS * MATRIX_N + e % MATRIX_N,
                   vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]));
        }
        barrier();
    }
}
