// A GEMM as a processor does it, for lavapipe: y[i, j] = the sum over k of a[i, k] * b[j, k].
//
// b lies in strips that are VECTORS wide, [strip, k, j], and a's rows are contiguous float32.
// A workgroup takes one strip and `tile_rows` rows, ROWS at a time, whose sums fill the registers.
// The driver blends each sum once a round, so a round has DEPTH steps; k is a multiple of that.
//
// With WINDOW, a is a padded image with its channels last and this is a convolution: i is an output
// pixel, and k runs over the window in contiguous runs, `runs_across` to a line.
#version 450
#define SUBGROUP_SHUFFLE
#define ADDRESSES
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, m, n, k, k_per_split, splits, inner_batches, tile_rows;
    uint a_offset, a_outer, a_inner, a_row;
    uint b_offset, b_outer, b_inner, b_strip;
    uint y_offset, y_outer, y_inner, y_row, y_step, y_split;
    uint bias_offset, scale_offset, residual_offset, inner_features;
    uint out_width, a_line, run, runs_across, run_down, run_across;
    ADDRESS_FIELDS
} push;
layout(constant_id = 11) const uint ROWS = 6;  // even
layout(constant_id = 12) const uint DEPTH = 32;
layout(constant_id = 13) const bool WINDOW = false;
layout(constant_id = 14) const uint VECTORS = 2;  // or 4
const uint WIDTH = VECTORS * GROUP_SIZE, SUMS = ROWS * VECTORS;

#include "include/elements.glsl"
INPUT(0, a)
INPUT(1, b)
INPUT(2, bias)
INPUT(3, scale)
INPUT(4, residual)
OUTPUT(5, y)
#include "linear/epilogue.glsl"
#include "software/addresses.glsl"

const uint STEP_WORDS = b_narrow ? WIDTH / 2u : WIDTH;

// Rows past the edge repeat the last one, and are never stored.
uint row_place(uint i) {
    i = min(i, push.m - 1u);
    uint line = WINDOW ? i / push.out_width : 0u;
    return line * push.a_line + (i - line * push.out_width) * push.a_row;
}

uint step_place(uint k) {
    if (!WINDOW) return k;
    uint run = k / push.run, line = run / push.runs_across;
    return line * push.run_down + (run - line * push.runs_across) * push.run_across + k - run * push.run;
}

// Two vectors of a 16-bit strip come from the same words: their even columns, then their odd ones.
float strip_vector(Words steps, uint from, uint j) {
    if (!b_narrow) return dealt(steps, from + j * GROUP_SIZE);
    uint pair = dealt_word(steps, from + j / 2u * GROUP_SIZE);
    if (b_type == FLOAT16) return unpackHalf2x16(pair)[j % 2u];
    return uintBitsToFloat(j % 2u == 0u ? pair << 16 : pair & 0xFFFF0000u);
}

// Four such vectors in a row, as a quad of neighbouring columns for each lane.
vec4 as_quads(vec4 vectors) {
    vec4 own;
    UNROLL for (uint c = 0; c < 4u; c++) {
        uint word = b_narrow ? 2u * lane + c / 2u : 4u * lane + c;
        uint which = b_narrow ? word / GROUP_SIZE * 2u + c % 2u : word / GROUP_SIZE;
        vec4 found = subgroupShuffle(vectors, word % GROUP_SIZE);
        own[c] = mix(mix(found.x, found.y, which == 1u), mix(found.z, found.w, which == 3u), which > 1u);
    }
    return own;
}

void main() {
    uint strips = ceil_div(push.n, WIDTH), tiles = ceil_div(push.m, push.tile_rows);
    uint strip = GROUP % strips, tile = GROUP / strips % tiles, rest = GROUP / strips / tiles;
    uint split = rest % push.splits, batch = rest / push.splits;
    uint outer = batch / push.inner_batches, inner = batch % push.inner_batches;
    uint k_begin = split * push.k_per_split, k_end = min(k_begin + push.k_per_split, push.k);
    uint row = tile * push.tile_rows, end = min(row + push.tile_rows, push.m);
    uint a_base = outer * push.a_outer + inner * push.a_inner;
    uint64_t b_base = ADDRESS(1, b, outer * push.b_outer + inner * push.b_inner + strip * push.b_strip);

    // Four vectors are stored at once, a quad from each lane.
    uint own_row = 4u * lane / WIDTH, column = strip * WIDTH + 4u * lane % WIDTH;
    uint count = left(push.n, column), feature = inner * push.inner_features;
    uint y_base = outer * push.y_outer + inner * push.y_inner + split * push.y_split + column * push.y_step;
    vec4 scales = vec4(1), biases = vec4(0);
    if (!BY_ROW && scale_present) scales = scale_load4(feature + column, 1u, count);
    if (!BY_ROW && bias_present) biases = bias_load4(feature + column, 1u, count);

    [[dont_unroll]] do {
        uint64_t rows[ROWS];
        UNROLL for (uint i = 0; i < ROWS; i++) rows[i] = ADDRESS(0, a, a_base + row_place(row + i));
        float sums[SUMS];
        UNROLL for (uint s = 0; s < SUMS; s++) sums[s] = 0.0;
        uint k = k_begin;
        [[dont_unroll]] do {
            Words steps = words(b_base, k * STEP_WORDS);
            uint further = step_place(k);
            k += DEPTH;
            // Added to `sums` directly, LLVM would run the round's last steps one sum after another.
            float parts[SUMS];
            UNROLL for (uint d = 0; d < DEPTH; d++) {
                float right[VECTORS];
                UNROLL for (uint j = 0; j < VECTORS; j++) right[j] = strip_vector(steps, d * STEP_WORDS, j);
                UNROLL for (uint s = 0; s < SUMS; s++) {
                    float element = float_at(words(rows[s / VECTORS], further), d);
                    parts[s] = d == 0u ? element * right[s % VECTORS] : fma(element, right[s % VECTORS], parts[s]);
                }
            }
            UNROLL for (uint s = 0; s < SUMS; s++) sums[s] += parts[s];
        } while (k < k_end);

        UNROLL for (uint s = 0; s < SUMS; s += 4u) {
            vec4 quad = as_quads(vec4(sums[s], sums[s + 1u], sums[s + 2u], sums[s + 3u]));
            uint i = s / VECTORS, at = min(row + i + own_row, end - 1u);
            if (BY_ROW && scale_present) scales = vec4(scale_load(feature + at));
            if (BY_ROW && bias_present) biases = vec4(bias_load(feature + at));
            store_with_epilogue(quad, y_base + at * push.y_row, push.y_step, row + i + own_row < end ? count : 0u, scales, biases);
        }
        row += ROWS;
    } while (row < end);
}
