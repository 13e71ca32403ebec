// What the GEMM kernels share: y[batch, i, j] = the sum over k of a[batch, i, k] * b[batch, j, k].
//
// The batch has an outer and an inner axis. The sum may be cut into `splits`, each with its own y,
// which linear/merge.comp adds up. In a convolution one operand is an image, whose rows are output
// pixels, and k runs over the window's taps and, inside each, the padded channels. On a GPU that
// is a (windows.glsl). With WINDOW_WIDTH it is b, which a software driver gathers from any layout.
//
// With a `table` the GEMM is grouped, for a mixture of experts. Each inner batch is then one tile of
// TILE_M rows. Its entry in the table is an expert, which picks the batch of b, and TILE_M rows of y.
// Row i of y is computed from row i / PAIRS_PER_ROW of a. Unused tiles and rows are marked UNUSED.
layout(push_constant) uniform Push {
    uint first_group, m, n, k, k_per_split, inner_batches;
    uint a_offset, a_outer, a_inner, a_row, a_step;
    uint b_offset, b_outer, b_inner, b_row, b_step;
    uint y_offset, y_outer, y_inner, y_row, y_step, y_split;
    uint bias_offset, scale_offset, residual_offset, table_offset;
    uint channels, height, width, out_width, out_pixels, image_line;
    ADDRESS_FIELDS
} push;
layout(constant_id = 11) const bool WHOLE_QUADS = false;  // k (or channels) is a multiple of 4
layout(constant_id = 12) const uint WINDOW_WIDTH = 0;
layout(constant_id = 13) const uint STRIDE_Y = 1;
layout(constant_id = 14) const uint STRIDE_X = 1;
layout(constant_id = 15) const uint DILATION_Y = 1;
layout(constant_id = 16) const uint DILATION_X = 1;
layout(constant_id = 17) const uint PAD_TOP = 0;
layout(constant_id = 18) const uint PAD_LEFT = 0;
layout(constant_id = 19) const uint SPREAD_Y = 1;  // a transposed convolution spaces pixels out
layout(constant_id = 20) const uint SPREAD_X = 1;
layout(constant_id = 21) const uint TILE_M = 4;  // what one workgroup computes
layout(constant_id = 22) const uint TILE_N = 4;
layout(constant_id = 28) const bool BY_GROUP = false;  // each inner batch has its own bias and scale
layout(constant_id = 35) const uint PAIRS_PER_ROW = 1;

#include "include/elements.glsl"
INPUT(0, a)
INPUT(1, b)
INPUT(2, bias)
INPUT(3, scale)
INPUT(4, residual)
OUTPUT(5, y)
INPUT(6, table)
#include "linear/epilogue.glsl"

// This workgroup's share, set by locate_tile().
uint tile_row, tile_column, k_begin, k_end;
uint a_base, b_base, y_base, first_channel, table_entry;
const uint UNUSED = 0xFFFFFFFFu;

// Returns false for an unused tile of a grouped GEMM, which its whole workgroup then leaves.
bool locate_tile() {
    uint down = ceil_div(push.m, TILE_M), across = ceil_div(push.n, TILE_N);
    uint tile = GROUP % (down * across), rest = GROUP / (down * across);
    // Bands of 8 tile rows go column by column, so that neighbours in time share their operands.
    uint band = tile / (8u * across), inside = tile % (8u * across);
    uint band_rows = min(8u, down - band * 8u);
    tile_row = (band * 8u + inside % band_rows) * TILE_M;
    tile_column = inside / band_rows * TILE_N;
    uint splits = ceil_div(push.k, push.k_per_split), split = rest % splits, batch = rest / splits;
    uint outer = batch / push.inner_batches, inner = batch % push.inner_batches;
    bool is_used = true;
    if (table_present) {
        table_entry = inner * (1u + TILE_M);
        uint expert = table_bits(table_entry);
        is_used = expert != UNUSED;
        inner = is_used ? expert : 0u;
    }
    k_begin = split * push.k_per_split;
    k_end = k_begin + min(push.k_per_split, push.k - k_begin);
    a_base = outer * push.a_outer + inner * push.a_inner;
    b_base = outer * push.b_outer + inner * push.b_inner;
    y_base = outer * push.y_outer + inner * push.y_inner + split * push.y_split;
    first_channel = inner * (BY_GROUP ? push.n : push.m);
    return is_used;
}

// The row of y that holds the tile's row i.
uint y_row_of(uint i) { return table_present ? table_bits(table_entry + 1u + i) : i; }

// Where a row of a or b starts. Rows past the edge repeat the last one, and are never stored.
uint a_line(uint i) {
    uint row = y_row_of(min(i, push.m - 1u));
    if (table_present) row = row == UNUSED ? 0u : row / PAIRS_PER_ROW;
    return a_base + row * push.a_row;
}

uvec2 b_line(uint j) {
    j = min(j, push.n - 1u);
    if (WINDOW_WIDTH == 0u) return uvec2(b_base + j * push.b_row, 0);
    uint down = j / push.out_width;
    return uvec2((j - down * push.out_width) * STRIDE_X - PAD_LEFT, down * STRIDE_Y - PAD_TOP);
}

// Four steps of a row from k, which is a multiple of 4 below k_end. Steps past the end load the
// last one and drop it, since a branch around each load would halve a software driver's rate.
#define STEPS(NAME, line, k)                                                                       \
    vec4 steps;                                                                                    \
    if (WHOLE_QUADS || NAME##_pattern == QUADS) {                                                  \
        steps = NAME##_load4(line + k * push.NAME##_step, push.NAME##_step, 4u);                   \
    } else {                                                                                       \
        UNROLL for (uint i = 0; i < 4u; i++) steps[i] = NAME##_load(line + min(k + i, k_end - 1u) * push.NAME##_step); \
        steps = mix(vec4(0), steps, first(k_end - k));                                             \
    }                                                                                              \
    return steps

vec4 a_quad(uint line, uint k) { STEPS(a, line, k); }

// What k means in every row of b: a channel, and how far into the window it lies.
struct Tap { uint channel; uvec2 shift; };

Tap b_tap(uint k) {
    if (WINDOW_WIDTH == 0u) return Tap(k, uvec2(0));
    uint padded = (push.channels + 3u) & ~3u, tap = k / padded, window = max(WINDOW_WIDTH, 1u);
    return Tap(k - tap * padded, uvec2(tap % window * DILATION_X, tap / window * DILATION_Y));
}

vec4 b_quad(uvec2 line, Tap tap) {
    if (WINDOW_WIDTH == 0u) { STEPS(b, line.x, tap.channel); }
    uvec2 spread = uvec2(SPREAD_X, SPREAD_Y), at = line + tap.shift;
    uvec2 pixel = at / spread;  // left of or above the image, `at` has wrapped to a huge number
    vec4 values = vec4(0);
    if (pixel.x < push.width && pixel.y < push.height && pixel * spread == at) {
        uint place = b_base + tap.channel * push.b_step + pixel.y * push.image_line + pixel.x * push.b_row;
        values = b_load4(place, push.b_step, WHOLE_QUADS ? 4u : push.channels - tap.channel);
    }
    return values;
}

vec4 b_quad(uvec2 line, uint k) { return b_quad(line, b_tap(k)); }

// Stores y[i, j..j+3], as far as they exist.
void finish(uint i, uint j, vec4 sums) {
    if (i < push.m && j < push.n) {
        uint row = y_row_of(i), place = y_base + row * push.y_row + j * push.y_step;
        if (table_present && row == UNUSED) return;
        store_finished(sums, place, push.y_step, push.n - j, first_channel + i, BY_GROUP ? first_channel + j : j);
    }
}

float accumulate(float sum, vec4 u, vec4 v) {
    return fma(u.w, v.w, fma(u.z, v.z, fma(u.y, v.y, fma(u.x, v.x, sum))));
}
