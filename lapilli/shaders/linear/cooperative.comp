// A GEMM of 16-bit operands on the device's matrix hardware, summed in float32.
// Each subgroup owns SHARE_M x SHARE_N of the tile, as a grid of accumulators. Operands move as
// 16-byte pieces and are staged as they are: one that is not along k stays transposed.
#version 450
#include "include/matrices.glsl"
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 32) const uint SHARE_M = 2;
layout(constant_id = 33) const uint SHARE_N = 2;
const uint STEP = 32, PIECE = 8;
#define Piece uvec4
uvec2 spot_across(uint index, uint rows) { return uvec2(index % (rows / PIECE) * PIECE, index / (rows / PIECE)); }
uvec4 a_piece(uint line, uint k);
uvec4 b_piece(uint line, uint k);
uvec4 image_piece(uint place) { return VEC8_BITS(a, place); }
#include "linear/staging.glsl"
uvec4 a_piece(uint line, uint k) { return VEC8_BITS(a, line + (A_ALONG_K ? k : k * push.a_step)); }
#ifdef QUANTIZED
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)
uvec4 b_piece(uint line, uint k) {
    mat4 run = dequantize_run(Row(0u, FORMAT, line, push.k / 32u), k);
    return uvec4(halves(run[0]), halves(run[1]));
}
#else
uvec4 b_piece(uint line, uint k) { return VEC8_BITS(b, line + (B_ALONG_K ? k : k * push.b_step)); }
#endif

const uint DOWN = SHARE_M / MATRIX_M, ACROSS = SHARE_N / MATRIX_N;
// Odd pitches, counted in pieces, put the rows that are read together in different banks.
const uint A_PITCH = (A_ALONG_K ? STEP : TILE_M) / PIECE + 1u, B_PITCH = (B_ALONG_K ? STEP : TILE_N) / PIECE + 1u;
const uint B_START = TILE_M * (STEP / PIECE + 1u), STAGED = B_START + TILE_N * (STEP / PIECE + 1u);
const uint QUADS_ACROSS = SHARE_N / 4u, RESULT_PITCH = QUADS_ACROSS + 1u;
const uint RESULTS = GROUP_SIZE / LANES * MATRIX_M * RESULT_PITCH;
shared uvec4 tiles[STAGED > RESULTS ? STAGED : RESULTS];  // a's and b's, and at last the results

uint a_at(uvec2 at) { return A_ALONG_K ? at.x * A_PITCH + at.y / PIECE : at.y * A_PITCH + at.x / PIECE; }
uint b_at(uvec2 at) { return B_START + (B_ALONG_K ? at.x * B_PITCH + at.y / PIECE : at.y * B_PITCH + at.x / PIECE); }

uint my_rows, my_columns;  // where this subgroup's share starts in the two tiles
ACCUMULATOR sums[DOWN * ACROSS];

void multiply(uint d) {
    MATRIX_B columns[ACROSS];
    UNROLL for (uint j = 0; j < ACROSS; j++) {
        uint start = my_columns + b_at(uvec2(j * MATRIX_N, d));
        if (B_ALONG_K) coopMatLoad(columns[j], tiles, start, B_PITCH, BY_COLUMNS);
        else coopMatLoad(columns[j], tiles, start, B_PITCH, BY_ROWS);
    }
    UNROLL for (uint i = 0; i < DOWN; i++) {
        MATRIX_A rows;
        uint start = my_rows + a_at(uvec2(i * MATRIX_M, d));
        if (A_ALONG_K) coopMatLoad(rows, tiles, start, A_PITCH, BY_ROWS);
        else coopMatLoad(rows, tiles, start, A_PITCH, BY_COLUMNS);
        UNROLL for (uint j = 0; j < ACROSS; j++) {
            sums[i * ACROSS + j] = coopMatMulAdd(rows, columns[j], sums[i * ACROSS + j]);
        }
    }
}

void main() {
#ifdef QUANTIZED
    load_code_books();
#endif
    if (!locate_tile()) return;
    find_lines(A_ALONG_K ? 1u : PIECE, B_ALONG_K ? 1u : PIECE);
    uint top = gl_SubgroupID / (TILE_N / SHARE_N) * SHARE_M, side = gl_SubgroupID % (TILE_N / SHARE_N) * SHARE_N;
    my_rows = a_at(uvec2(top, 0));
    my_columns = b_at(uvec2(side, 0)) - B_START;
    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = ZERO_ACCUMULATOR;

    if (!FEW_REGISTERS) fetch(k_begin);
    uint k = k_begin;
    do {
        if (FEW_REGISTERS) fetch(k);
        UNROLL for (uint s = 0; s < A_SHARE; s++) tiles[a_at(a_spot(s))] = a_staged(s);
        UNROLL for (uint s = 0; s < B_SHARE; s++) tiles[b_at(b_spot(s))] = b_staged(s);
        barrier();
        if (FEW_REGISTERS) {
            [[dont_unroll]] for (uint d = 0; d < STEP; d += MATRIX_K) multiply(d);
        } else {
            fetch(k + STEP);
            UNROLL for (uint d = 0; d < STEP; d += MATRIX_K) multiply(d);
        }
        barrier();
        k += STEP;
    } while (k < k_end);

    uint mine = gl_SubgroupID * MATRIX_M * RESULT_PITCH;
    for (uint i = 0; i < DOWN; i++) {
        // Mesa unrolls no loop that holds another, and `sums` indexed by i would live in memory.
        UNROLL for (uint j = 0; j < DOWN * ACROSS; j++) {
            if (j / ACROSS == i) coopMatStore(sums[j], tiles, mine + j % ACROSS * MATRIX_N / 4u, RESULT_PITCH, BY_ROWS);
        }
        subgroup_barrier();
        [[dont_unroll]] for (uint e = gl_SubgroupInvocationID; e < MATRIX_M * QUADS_ACROSS; e += LANES) {
            // Where y's columns lie apart, its rows are the neighbours.
            uvec2 at = push.y_step == 1u ? uvec2(e / QUADS_ACROSS, e % QUADS_ACROSS) : uvec2(e % MATRIX_M, e / MATRIX_M);
            vec4 quad = uintBitsToFloat(tiles[mine + at.x * RESULT_PITCH + at.y]);
            finish(tile_row + top + i * MATRIX_M + at.x, tile_column + side + 4u * at.y, quad);
        }
        subgroup_barrier();
    }
}
