// A GEMM through shared memory, which is the default on GPUs without matrix hardware.
// A workgroup stages TILE_K elements of each row of its tile, and an invocation accumulates ROWS rows
// by COLUMN_VEC4S vec4s of results in registers. Each 64 invocations form an 8 x 8 block, so a
// subgroup of any size reads few distinct words, and those from distinct banks.
// With QUANTIZED, b is dequantised as it is fetched. Unless it is then B_ALONG_K, it has a row for each
// k, b_row apart, and each block of 4 x 4 is staged transposed: fragment (j, k) holds the four columns
// around j of row k + j % 4.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 25) const uint ROWS = 4;
layout(constant_id = 26) const uint COLUMN_VEC4S = 1;
const uint TILE_K = 16, FRAGMENT = 4, K_VEC4S = TILE_K / FRAGMENT;
#define Fragment vec4
uint staged_row(uint i) { return i; }
uvec2 transposed_coordinates(uint index, uint rows) { return uvec2(index % rows, index / rows * FRAGMENT); }
vec4 load_a_fragment(uint start, uint k) { return load_a4(start, k); }
#ifdef QUANTIZED
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)
vec4 load_b_fragment(uint start, uint k);
#else
vec4 load_b_fragment(uint start, uint k) { return load_matrix_b4(start, k); }
#endif
vec4 load_image_fragment(uint offset) { return a_load4(offset, 1u, 4u); }
#include "linear/staging.glsl"

#ifdef QUANTIZED
const bool B_TRANSPOSED = !B_ALONG_K;

// Past k_end the last row is repeated, and meets zeros of a.
vec4 load_b_fragment(uint start, uint k) {
    if (!B_TRANSPOSED) return dequantize_run(Row(0u, FORMAT, start, push.k / 32u), k)[0];
    uint j = LANE % TILE_N, row = min(k + j % 4u, k_end - 1u), column = min(tile_column + j, push.n - 1u) & ~3u;
    return dequantize_run(Row(0u, FORMAT, b_base + row * push.b_row, push.n / 32u), column)[0];
}
#else
const bool B_TRANSPOSED = false;
#endif

const uint THREADS_M = TILE_M / ROWS, THREADS_N = TILE_N / (4u * COLUMN_VEC4S);
// The tiles are [k / 4][row]. Padding puts the 8 vec4s that are written or read together into 8
// different groups of banks. b's row j lies in strip j % 4, so that neighbours read neighbours.
const uint A_PITCH = TILE_M + 2u, B_PITCH = TILE_N + 10u;
const uint STRIP = TILE_N / 4u + (B_ALONG_K ? 1u : 2u);
shared vec4 a_tile[K_VEC4S * A_PITCH];
shared vec4 b_tile[K_VEC4S * B_PITCH];

// Moves the fetched step from registers into shared memory.
void stage() {
    UNROLL for (uint f = 0; f < A_FRAGMENTS; f++) {
        uvec2 at = a_coordinates(f);
        a_tile[at.y / 4u * A_PITCH + at.x] = a_fragment(f);
    }
    UNROLL for (uint f = 0; f < B_FRAGMENTS; f++) {
        uvec2 at = b_coordinates(f);
        b_tile[at.y / 4u * B_PITCH + at.x % 4u * STRIP + at.x / 4u] = b_fragment(f);
    }
}

void main() {
#ifdef QUANTIZED
    load_code_books();
#endif
    if (!locate_tile()) return;
    locate_fragments(1u, 1u);
    uint block = LANE / 64u, blocks_n = max(THREADS_N / 8u, 1u);
    uint thread_n = block % blocks_n * 8u + LANE % 8u;
    uint thread_m = block / blocks_n * 8u + LANE / 8u % 8u;
    vec4 sums[ROWS * COLUMN_VEC4S];
    UNROLL for (uint i = 0; i < ROWS * COLUMN_VEC4S; i++) sums[i] = vec4(0);

    fetch(k_begin);
    for (uint k = k_begin; k < k_end; k += TILE_K) {
        stage();
        barrier();
        fetch(k + TILE_K);
        // If this were unrolled, a compiler would hoist all of its loads, and run out of registers.
        [[dont_unroll]] for (uint d = 0; d < K_VEC4S; d++) {
            vec4 rows[ROWS];
            UNROLL for (uint i = 0; i < ROWS; i++) rows[i] = a_tile[d * A_PITCH + i * THREADS_M + thread_m];
            mat4 fragments;
            UNROLL for (uint j = 0; j < 4u * COLUMN_VEC4S; j++) {
                uint start = d * B_PITCH + j / 4u * THREADS_N + thread_n;
                if (B_TRANSPOSED && j % 4u == 0u) {
                    fragments = transpose(mat4(b_tile[start], b_tile[start + STRIP], b_tile[start + 2u * STRIP], b_tile[start + 3u * STRIP]));
                }
                vec4 column = B_TRANSPOSED ? fragments[j % 4u] : b_tile[start + j % 4u * STRIP];
                UNROLL for (uint i = 0; i < ROWS; i++) {
                    uint s = i * COLUMN_VEC4S + j / 4u;
                    sums[s][j % 4u] = add_dot(sums[s][j % 4u], rows[i], column);
                }
            }
        }
        barrier();
    }
    UNROLL for (uint s = 0; s < ROWS * COLUMN_VEC4S; s++) {
        uint column = (s % COLUMN_VEC4S * THREADS_N + thread_n) * 4u;
        store_result(tile_row + s / COLUMN_VEC4S * THREADS_M + thread_m, tile_column + column, sums[s]);
    }
}
