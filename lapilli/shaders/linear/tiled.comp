// A GEMM through shared memory: the default on GPUs.
// A workgroup stages 16 steps of k for its TILE_M x TILE_N tile, and an invocation keeps ROWS rows
// by COLUMN_QUADS quads of it in registers. Each 64 invocations cover an 8 x 8 block of such
// shares, so a subgroup of any size reads few distinct words, and those from distinct banks.
#version 450
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 25) const uint ROWS = 4;
layout(constant_id = 26) const uint COLUMN_QUADS = 1;
const uint STEP = 16, PIECE = 4, DEPTH = STEP / PIECE;
#define Piece vec4
uvec2 spot_across(uint index, uint rows) { return uvec2(index % rows, index / rows * PIECE); }
vec4 a_piece(uint line, uint k) { STEPS(a, line, k); }
#ifdef QUANTIZED
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)
vec4 b_piece(uint line, uint k) { return dequantize_run(Row(0u, FORMAT, line, push.k / 32u), k)[0]; }
#else
vec4 b_piece(uint line, uint k) { STEPS(b, line, k); }
#endif
vec4 image_piece(uint place) { return a_load4(place, 1u, 4u); }
#include "linear/staging.glsl"

const uint DOWN = TILE_M / ROWS, ACROSS = TILE_N / (4u * COLUMN_QUADS);
// Padding puts the 8 vec4s that are written or read together into 8 different groups of banks.
// Column j lies in strip j % 4, so that the invocations' quads of columns interleave.
const uint A_PITCH = TILE_M + 2u, B_PITCH = TILE_N + 10u;
const uint STRIP = TILE_N / 4u + (B_ALONG_K ? 1u : 2u);
shared vec4 a_tile[DEPTH * A_PITCH];
shared vec4 b_tile[DEPTH * B_PITCH];

void stage() {
    UNROLL for (uint s = 0; s < A_SHARE; s++) a_tile[a_spot(s).y / 4u * A_PITCH + a_spot(s).x] = a_staged(s);
    UNROLL for (uint s = 0; s < B_SHARE; s++) {
        uvec2 at = b_spot(s);
        b_tile[at.y / 4u * B_PITCH + at.x % 4u * STRIP + at.x / 4u] = b_staged(s);
    }
}

void main() {
#ifdef QUANTIZED
    load_code_books();
#endif
    if (!locate_tile()) return;
    find_lines(1u, 1u);
    uint block = LANE / 64u, blocks_across = max(ACROSS / 8u, 1u);
    uint across = block % blocks_across * 8u + LANE % 8u;
    uint down = block / blocks_across * 8u + LANE / 8u % 8u;
    vec4 sums[ROWS * COLUMN_QUADS];
    UNROLL for (uint i = 0; i < ROWS * COLUMN_QUADS; i++) sums[i] = vec4(0);

    fetch(k_begin);
    for (uint k = k_begin; k < k_end; k += STEP) {
        stage();
        barrier();
        fetch(k + STEP);
        // Unrolled, a compiler hoists all four steps' loads, and runs out of registers.
        [[dont_unroll]] for (uint d = 0; d < DEPTH; d++) {
            vec4 rows[ROWS];
            UNROLL for (uint i = 0; i < ROWS; i++) rows[i] = a_tile[d * A_PITCH + i * DOWN + down];
            UNROLL for (uint j = 0; j < 4u * COLUMN_QUADS; j++) {
                vec4 column = b_tile[d * B_PITCH + j % 4u * STRIP + j / 4u * ACROSS + across];
                UNROLL for (uint i = 0; i < ROWS; i++) {
                    uint at = i * COLUMN_QUADS + j / 4u;
                    sums[at][j % 4u] = accumulate(sums[at][j % 4u], rows[i], column);
                }
            }
        }
        barrier();
    }
    UNROLL for (uint i = 0; i < ROWS * COLUMN_QUADS; i++) {
        uint column = (i % COLUMN_QUADS * ACROSS + across) * 4u;
        finish(tile_row + i / COLUMN_QUADS * DOWN + down, tile_column + column, sums[i]);
    }
}
