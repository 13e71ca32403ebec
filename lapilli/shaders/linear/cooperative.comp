// A GEMM of 16-bit operands on cooperative matrices, accumulated in float32.
// Each subgroup owns SUBGROUP_M x SUBGROUP_N of the tile, as a grid of accumulators. Operands move in
// fragments of 16 bytes and keep their layout in shared memory, so one that is not along k stays
// transposed. With QUANTIZED, b is fetched as it is stored, and dequantised to float16 as it is staged.
// Unless it is then B_ALONG_K, it has a row for each k, b_row apart.
#version 450
#include "include/matrices.glsl"
#include "include/common.glsl"
#include "include/ordered_loads.glsl"
#include "linear/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 32) const uint SUBGROUP_M = 2;
layout(constant_id = 33) const uint SUBGROUP_N = 2;
const uint TILE_K = 32, FRAGMENT = 8;
#define Fragment uvec4

// Eight neighbouring invocations move their fragments through the banks together. Where a row has four
// fragments, and so a pitch of five, they must take rows that are four apart: 0, 4, 1, 5, 2, 6, 3, 7.
uint staged_row(uint i) { return (i & ~7u) | ((i & 1u) << 2) | ((i >> 1) & 3u); }

// Returns the row and the place in it of the i-th fragment, among rows of `length` fragments.
uvec2 row_and_place(uint i, uint length) { return uvec2(length == 4u ? staged_row(i / 4u) : i / length, i % length); }

uvec2 transposed_coordinates(uint index, uint rows) { return row_and_place(index, rows / FRAGMENT).yx * uvec2(FRAGMENT, 1); }
uvec4 load_a_fragment(uint start, uint k);
uvec4 load_image_fragment(uint offset) { return VEC8_BITS(a, offset); }
#ifdef QUANTIZED
#define A_ONLY
#else
uvec4 load_b_fragment(uint start, uint k);
#endif
#include "linear/staging.glsl"
uvec4 load_a_fragment(uint start, uint k) { return VEC8_BITS(a, start + (A_ALONG_K ? k : k * push.a_step)); }

const uint MATRICES_M = SUBGROUP_M / MATRIX_M, MATRICES_N = SUBGROUP_N / MATRIX_N;  // of a subgroup
// Odd pitches, counted in fragments, put the rows that are read together in different banks.
const uint A_PITCH = (A_ALONG_K ? TILE_K : TILE_M) / FRAGMENT + 1u, B_PITCH = (B_ALONG_K ? TILE_K : TILE_N) / FRAGMENT + 1u;
const uint B_START = TILE_M * (TILE_K / FRAGMENT + 1u), OPERANDS_SIZE = B_START + TILE_N * (TILE_K / FRAGMENT + 1u);
const uint RESULT_VEC4S = SUBGROUP_N / 4u, RESULT_PITCH = RESULT_VEC4S + 1u;
const uint RESULTS_SIZE = GROUP_SIZE / LANES * MATRIX_M * RESULT_PITCH;
// This holds a's tile and b's. At the end the results pass through it.
shared uvec4 tiles[OPERANDS_SIZE > RESULTS_SIZE ? OPERANDS_SIZE : RESULTS_SIZE];

// An invocation's fragments lie so far apart in `tiles`.
const uint A_APART = GROUP_SIZE / (A_PITCH - 1u) * A_PITCH, B_APART = GROUP_SIZE / (B_PITCH - 1u) * B_PITCH;

// These return the index in `tiles` of the fragment at (row, k).
uint a_index(uvec2 at) { return A_ALONG_K ? at.x * A_PITCH + at.y / FRAGMENT : at.y * A_PITCH + at.x / FRAGMENT; }
uint b_index(uvec2 at) { return B_START + (B_ALONG_K ? at.x * B_PITCH + at.y / FRAGMENT : at.y * B_PITCH + at.x / FRAGMENT); }

#ifdef QUANTIZED
#define VECTOR_HEADERS
#include "quantized/blocks.glsl"
// A run of b is one fragment or two. The staged part of a stored row has ROW_RUNS of them.
const uint RUN_FRAGMENTS = RUN_WORDS / 2u, ROW_RUNS = (B_PITCH - 1u) / RUN_FRAGMENTS;
#define B_ROW_GROUPS ((B_ALONG_K ? push.k : push.n) / 32u)
const uint B_RUNS = B_FRAGMENTS / RUN_FRAGMENTS;
#include "quantized/prefetch.glsl"

// Returns the stored row and the place in it of the i-th run. Runs of two fragments avoid bank conflicts
// if rows of two go in the order 0, 1, 4, 5, 2, 3, 6, 7, and rows of eight take turns by halves.
// Swapping two bits of i does both.
uvec2 row_and_run(uint i) {
    if (RUN_FRAGMENTS == 1u) return row_and_place(i, ROW_RUNS);
    if (ROW_RUNS != 4u) i = (i & ~12u) | ((i & 4u) << 1) | ((i >> 1) & 4u);
    return uvec2(i / ROW_RUNS, i % ROW_RUNS);
}

// Returns the (row, k) within the tile of this invocation's run f.
uvec2 run_coordinates(uint f) {
    uvec2 at = row_and_run(LANE) * uvec2(1, RUN_FRAGMENTS * FRAGMENT) + uvec2(f * (GROUP_SIZE / ROW_RUNS), 0);
    return B_ALONG_K ? at : at.yx;
}

// These return the start of the stored row that holds the run at `at` in the step from k on, and the run's
// group and place in that. Past k_end the last row is repeated, and meets zeros of a.
uint run_row(uvec2 at, uint k) {
    return B_ALONG_K ? b_row_start(tile_column + at.x).x : b_base + min(k + at.y, k_end - 1u) * push.b_row;
}
uint run_group(uvec2 at, uint k) { return (B_ALONG_K ? k : min(tile_column + at.x, push.n - 1u)) / 32u; }
uint run_within(uvec2 at) { return B_ALONG_K ? at.y : at.x % 32u; }

void fetch_step(uint k) {
    UNROLL for (uint f = 0; f < B_RUNS; f++) {
        uvec2 at = run_coordinates(f);
        fetch_run(f, run_row(at, k), run_group(at, min(k, k_end - TILE_K)), run_within(at));
    }
    fetch(k);
}

void stage_b(uint k) {
    UNROLL for (uint f = 0; f < B_RUNS; f++) {
        uvec2 at = run_coordinates(f);
        Run run = decode_run(f, run_group(at, k), run_within(at));
        mat4 weights = dequantize(run.quants, run.scale_and_offset, FORMAT);
        tiles[b_index(at)] = uvec4(halves(weights[0]), halves(weights[1]));
        if (RUN_FRAGMENTS == 2u) tiles[b_index(at) + 1u] = uvec4(halves(weights[2]), halves(weights[3]));
    }
}
#else
uvec4 load_b_fragment(uint start, uint k) { return VEC8_BITS(b, start + (B_ALONG_K ? k : k * push.b_step)); }
void fetch_step(uint k) { fetch(k); }

void stage_b(uint k) {
    UNROLL for (uint f = 0; f < B_FRAGMENTS; f++) tiles[b_index(b_coordinates(0u)) + f * B_APART] = b_fragment(f);
}
#endif

uint subgroup_a, subgroup_b;  // how far into each staged tile this subgroup's rows start
ACCUMULATOR sums[MATRICES_M * MATRICES_N];

// Adds the products over MATRIX_K of the staged step, from k on, to all of the subgroup's accumulators.
void multiply(uint k) {
    MATRIX_B columns[MATRICES_N];
    UNROLL for (uint j = 0; j < MATRICES_N; j++) {
        uint start = subgroup_b + b_index(uvec2(j * MATRIX_N, k));
        if (B_ALONG_K) coopMatLoad(columns[j], tiles, start, B_PITCH, BY_COLUMNS);
        else coopMatLoad(columns[j], tiles, start, B_PITCH, BY_ROWS);
    }
    UNROLL for (uint i = 0; i < MATRICES_M; i++) {
        MATRIX_A rows;
        uint start = subgroup_a + a_index(uvec2(i * MATRIX_M, k));
        if (A_ALONG_K) coopMatLoad(rows, tiles, start, A_PITCH, BY_ROWS);
        else coopMatLoad(rows, tiles, start, A_PITCH, BY_COLUMNS);
        UNROLL for (uint j = 0; j < MATRICES_N; j++) {
            sums[i * MATRICES_N + j] = coopMatMulAdd(rows, columns[j], sums[i * MATRICES_N + j]);
        }
    }
}

void main() {
#ifdef QUANTIZED
    load_code_books();
#endif
    if (!locate_tile()) return;
    locate_fragments(A_ALONG_K ? 1u : FRAGMENT, B_ALONG_K ? 1u : FRAGMENT);
    uint first_row = gl_SubgroupID / (TILE_N / SUBGROUP_N) * SUBGROUP_M;
    uint first_column = gl_SubgroupID % (TILE_N / SUBGROUP_N) * SUBGROUP_N;
    uint staged_a = a_index(a_coordinates(0u));
    subgroup_a = a_index(uvec2(first_row, 0));
    subgroup_b = b_index(uvec2(first_column, 0)) - B_START;
    UNROLL for (uint i = 0; i < MATRICES_M * MATRICES_N; i++) sums[i] = ZERO_ACCUMULATOR;

    if (!FEW_REGISTERS) fetch_step(k_begin);
    uint k = k_begin;
    do {
        if (FEW_REGISTERS) fetch_step(k);
        UNROLL for (uint f = 0; f < A_FRAGMENTS; f++) tiles[staged_a + f * A_APART] = a_fragment(f);
        stage_b(k);
        barrier();
        if (FEW_REGISTERS) {
            [[dont_unroll]] for (uint d = 0; d < TILE_K; d += MATRIX_K) multiply(d);
        } else {
            fetch_step(k + TILE_K);
            UNROLL for (uint d = 0; d < TILE_K; d += MATRIX_K) multiply(d);
        }
        barrier();
        k += TILE_K;
    } while (k < k_end);

    // One row of accumulators at a time goes through shared memory, from where lanes can apply the epilogue.
    uint results = gl_SubgroupID * MATRIX_M * RESULT_PITCH;
    for (uint i = 0; i < MATRICES_M; i++) {
        // Mesa unrolls no loop that holds another, and `sums` indexed by i would live in memory.
        UNROLL for (uint j = 0; j < MATRICES_M * MATRICES_N; j++) {
            if (j / MATRICES_N == i) coopMatStore(sums[j], tiles, results + j % MATRICES_N * MATRIX_N / 4u, RESULT_PITCH, BY_ROWS);
        }
        subgroup_barrier();
        [[dont_unroll]] for (uint e = gl_SubgroupInvocationID; e < MATRIX_M * RESULT_VEC4S; e += LANES) {
            // Neighbouring lanes go along whichever axis of y is contiguous.
            uvec2 at = push.y_step == 1u ? row_and_place(e, RESULT_VEC4S) : uvec2(e % MATRIX_M, e / MATRIX_M);
            vec4 result = uintBitsToFloat(tiles[results + at.x * RESULT_PITCH + at.y]);
            store_result(tile_row + first_row + i * MATRIX_M + at.x, tile_column + first_column + 4u * at.y, result);
        }
        subgroup_barrier();
    }
}
