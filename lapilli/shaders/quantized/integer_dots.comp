// A GEMM of a quantised weight b and of rows that to_bytes.comp has rounded to 8 bits, by integer dot
// products, as ggml's mul_mmq. A step is two groups of 32 elements of each row of the tile. Four
// neighbouring invocations stage a row, a run of 16 each, and fetch the next step before they multiply.
// An invocation accumulates ROWS neighbouring rows by four neighbouring columns.
// The matrix-vector form, for up to 8 rows, is in rounded_dots.glsl.
#version 450
#define INTEGER_DOTS
#include "include/integer_dot.glsl"
#include "include/common.glsl"
#include "include/ordered_loads.glsl"
#include "linear/operands.glsl"
#define VECTOR_HEADERS
#include "quantized/blocks.glsl"

const uint TILE_K = 64, RUN = 16, ROW_RUNS = TILE_K / RUN;
const uint THREADS_N = TILE_N / 4u, ROWS = TILE_M * THREADS_N / GROUP_SIZE;
const uint STAGED_ROWS = GROUP_SIZE / ROW_RUNS;  // that the workgroup stages at once
const uint A_RUNS = TILE_M / STAGED_ROWS, B_RUNS = TILE_N / STAGED_ROWS;
const uint GROUP_WORDS = 12, SCALE_WORD = 8;  // a group of a, as to_bytes.comp lays it out
#define B_ROW_GROUPS (push.k / 32u)
#include "quantized/prefetch.glsl"

// Both are [run][row], with a's rows and then b's. Their padding puts the 128 bytes that neighbouring
// invocations write together into different banks.
const uint QUANTS_PITCH = TILE_M + TILE_N + 2u, FACTORS_PITCH = TILE_M + TILE_N + 4u;
shared uvec4 quants[ROW_RUNS * QUANTS_PITCH];
shared vec2 factors[ROW_RUNS * FACTORS_PITCH];  // for a, the scale and the sum of x; for b, the scale and the offset

uint a_starts[A_RUNS], b_starts[B_RUNS];
uvec4 a_quants[A_RUNS];
vec4 a_factors[A_RUNS];
vec4 sums[ROWS];

uint staged_row(uint f) { return f * STAGED_ROWS + LANE / ROW_RUNS; }

// Returns the group of this invocation's runs in the step from k on. Past the end it repeats the last
// group, which is then not multiplied.
uint staged_group(uint k) { return min(k / 32u + LANE / 2u % 2u, k_end / 32u - 1u); }

void fetch(uint k) {
    UNROLL for (uint f = 0; f < B_RUNS; f++) fetch_run(f, b_starts[f], staged_group(k), LANE % 2u * RUN);
    UNROLL for (uint f = 0; f < A_RUNS; f++) {
        uint group = a_starts[f] + staged_group(k) * GROUP_WORDS;
        a_quants[f] = a_bits4(group + LANE % 2u * 4u, 1u, 4u);
        a_factors[f] = uintBitsToFloat(a_bits4(group + SCALE_WORD, 1u, 4u));
    }
}

void stage_run(uint row, uvec4 run_quants, vec2 run_factors) {
    quants[LANE % ROW_RUNS * QUANTS_PITCH + row] = run_quants;
    factors[LANE % ROW_RUNS * FACTORS_PITCH + row] = run_factors;
}

// Moves the fetched step, which begins at k, from registers into shared memory.
void stage(uint k) {
    UNROLL for (uint f = 0; f < B_RUNS; f++) {
        Run run = decode_run(f, staged_group(k), LANE % 2u * RUN);
        stage_run(TILE_M + staged_row(f), run.quants, run.scale_and_offset);
    }
    UNROLL for (uint f = 0; f < A_RUNS; f++) {
        float sum = TWO_SCALES ? mix(a_factors[f].z, a_factors[f].w, LANE % 2u == 1u) : a_factors[f].y;
        stage_run(staged_row(f), a_quants[f], vec2(a_factors[f].x, sum));
    }
}

// So many runs share their scales, and are summed as integers.
const uint SCALED_RUNS = TWO_SCALES ? 1u : 2u;

// Adds the products of SCALED_RUNS staged runs, from `run` on, to the sums of the rows from first_row on.
void multiply(uint run, uint first_row) {
    uint first_column = TILE_M + LANE % THREADS_N;
    ivec4 dots[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) dots[i] = ivec4(0);
    UNROLL for (uint r = 0; r < SCALED_RUNS; r++) {
        uvec4 columns[4];
        UNROLL for (uint j = 0; j < 4u; j++) columns[j] = quants[(run + r) * QUANTS_PITCH + first_column + j * THREADS_N];
        UNROLL for (uint i = 0; i < ROWS; i++) {
            uvec4 row = quants[(run + r) * QUANTS_PITCH + first_row + i];
            UNROLL for (uint j = 0; j < 4u; j++) dots[i][j] = add_dot16(dots[i][j], row, columns[j]);
        }
    }
    vec4 b_scales, b_offsets;
    UNROLL for (uint j = 0; j < 4u; j++) {
        vec2 scale_and_offset = factors[run * FACTORS_PITCH + first_column + j * THREADS_N];
        b_scales[j] = scale_and_offset.x;
        b_offsets[j] = scale_and_offset.y;
    }
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec2 scale_and_sum = factors[run * FACTORS_PITCH + first_row + i];
        if (!has_signed_quants(FORMAT)) sums[i] = fma(scale_and_sum.yyyy, b_offsets, sums[i]);
        sums[i] = fma(vec4(dots[i]) * scale_and_sum.x, b_scales, sums[i]);
    }
}

void main() {
    load_code_books();
    if (!locate_tile()) return;
    UNROLL for (uint f = 0; f < A_RUNS; f++) a_starts[f] = a_row_start(tile_row + staged_row(f));
    UNROLL for (uint f = 0; f < B_RUNS; f++) {
        // An invocation's four columns are staged THREADS_N apart, so that neighbours read neighbours.
        uint column = staged_row(f) % THREADS_N * 4u + staged_row(f) / THREADS_N;
        b_starts[f] = b_row_start(tile_column + column).x;
    }
    // The rows in use come first in a tile. An invocation that has none of them only stages.
    uint first_row = LANE / THREADS_N * ROWS;
    bool has_rows = table_present ? y_row_of(first_row) != UNUSED : tile_row + first_row < push.m;
    UNROLL for (uint i = 0; i < ROWS; i++) sums[i] = vec4(0);

    fetch(k_begin);
    for (uint k = k_begin; k < k_end; k += TILE_K) {
        stage(k);
        barrier();
        fetch(k + TILE_K);
        if (has_rows) {
            uint runs = min(ROW_RUNS, (k_end - k) / RUN);
            [[dont_unroll]] for (uint run = 0; run < runs; run += SCALED_RUNS) multiply(run, first_row);
        }
        barrier();
    }
    UNROLL for (uint i = 0; i < ROWS; i++) store_result(tile_row + first_row + i, tile_column + LANE % THREADS_N * 4u, sums[i]);
}
