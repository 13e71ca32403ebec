// The bindings, addressing and stores that all GEMM kernels share. They compute
//   y[batch, i, j] = the sum over k of a[batch, i, k] * b[batch, j, k],
// and a workgroup takes a tile of TILE_M x TILE_N. The batch has an outer and an inner axis. Each
// operand's strides are pushed as _outer, _inner, _row and _step, which is that of its last axis.
//
// Split-K: if k_per_split < k, each split of the sum has its own y, and merge.comp adds those up.
//
// Implicit convolution: one operand is an image. Its rows are the output pixels, and k runs over the
// filter's taps and, within each tap, over the padded channels. On a GPU the image is a (see
// staging.glsl). With WINDOW_WIDTH it is b, which a software driver gathers from any layout.
//
// Grouped GEMM, as in ggml's mul_mat_id: with a `table`, each inner batch is one tile of TILE_M rows.
// Its entry in the table holds an expert, which picks the batch of b, and then TILE_M rows of y.
// Row i of y is computed from row i / PAIRS_PER_ROW of a, and has that row's scale.
// Spare tiles and rows are marked UNUSED.
layout(push_constant) uniform Push {
    uint first_group, m, n, k, k_per_split, inner_batches;
    uint a_offset, a_outer, a_inner, a_row, a_step;
    uint b_offset, b_outer, b_inner, b_row, b_step;
    uint y_offset, y_outer, y_inner, y_row, y_step, y_split;
    uint bias_offset, scale_offset, residual_offset, table_offset;
    uint channels, height, width, out_width, out_pixels, image_line;  // the last is a stride
    ADDRESS_FIELDS
} push;
layout(constant_id = 11) const bool WHOLE_VEC4S = false;  // k, or the channels, are a multiple of 4
layout(constant_id = 12) const uint WINDOW_WIDTH = 0;
layout(constant_id = 13) const uint STRIDE_Y = 1;
layout(constant_id = 14) const uint STRIDE_X = 1;
layout(constant_id = 15) const uint DILATION_Y = 1;
layout(constant_id = 16) const uint DILATION_X = 1;
layout(constant_id = 17) const uint PAD_TOP = 0;
layout(constant_id = 18) const uint PAD_LEFT = 0;
layout(constant_id = 19) const uint SPREAD_Y = 1;  // the input dilation of a transposed convolution
layout(constant_id = 20) const uint SPREAD_X = 1;
layout(constant_id = 21) const uint TILE_M = 4;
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

// locate_tile() sets these: the tile's corner, its split of k, and where its batch starts.
uint tile_row, tile_column, k_begin, k_end;
uint a_base, b_base, y_base, first_channel, table_entry;
const uint UNUSED = 0xFFFFFFFFu;

// Finds this workgroup's tile. It returns false for an unused one, which the whole workgroup then leaves.
bool locate_tile() {
    uint tiles_m = ceil_div(push.m, TILE_M), tiles_n = ceil_div(push.n, TILE_N);
    uint tile = GROUP % (tiles_m * tiles_n), rest = GROUP / (tiles_m * tiles_n);
    // Bands of 8 rows of tiles go column by column, so that neighbours in time share their operands.
    uint band = tile / (8u * tiles_n), in_band = tile % (8u * tiles_n);
    uint band_rows = min(8u, tiles_m - band * 8u);
    tile_row = (band * 8u + in_band % band_rows) * TILE_M;
    tile_column = in_band / band_rows * TILE_N;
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

// Returns the row of y that receives the batch's row i.
uint y_row_of(uint i) { return table_present ? table_bits(table_entry + 1u + i) : i; }

// Returns the offset of a's row i. Rows past the edge repeat the last one, and are never stored.
uint a_row_start(uint i) {
    uint row = y_row_of(min(i, push.m - 1u));
    if (table_present) row = row == UNUSED ? 0u : row / PAIRS_PER_ROW;
    return a_base + row * push.a_row;
}

// Returns the offset of b's row j in .x, or, if b is an image, the corner of pixel j's window.
uvec2 b_row_start(uint j) {
    j = min(j, push.n - 1u);
    if (WINDOW_WIDTH == 0u) return uvec2(b_base + j * push.b_row, 0);
    uint out_y = j / push.out_width;
    return uvec2((j - out_y * push.out_width) * STRIDE_X - PAD_LEFT, out_y * STRIDE_Y - PAD_TOP);
}

// Defines a function that loads four elements of a row from k on, a multiple of 4 below k_end.
// Elements past k_end load the last one and become zero, since a branch around each load would
// halve a software driver's rate.
#define DEFINE_LOAD4(FUNCTION, NAME)                                                     \
    vec4 FUNCTION(uint start, uint k) {                                                  \
        uint step = push.NAME##_step;                                                    \
        if (WHOLE_VEC4S || NAME##_pattern == QUADS) return NAME##_load4(start + k * step, step, 4u); \
        vec4 values = vec4(NAME##_load(start + k * step),                                \
                           NAME##_load(start + min(k + 1u, k_end - 1u) * step),          \
                           NAME##_load(start + min(k + 2u, k_end - 1u) * step),          \
                           NAME##_load(start + min(k + 3u, k_end - 1u) * step));         \
        return mix(vec4(0), values, first(k_end - k));                                   \
    }
DEFINE_LOAD4(load_a4, a)
DEFINE_LOAD4(load_matrix_b4, b)

// A k as a position in the filter: its channel, and its tap's distance from the window's corner.
// Where b is no image, the channel is k itself.
struct Tap { uint channel; uvec2 shift; };

Tap b_tap(uint k) {
    if (WINDOW_WIDTH == 0u) return Tap(k, uvec2(0));
    uint padded = (push.channels + 3u) & ~3u, tap = k / padded, window = max(WINDOW_WIDTH, 1u);
    return Tap(k - tap * padded, uvec2(tap % window * DILATION_X, tap / window * DILATION_Y));
}

// Loads four elements of b, be it a matrix or an image. `start` is from b_row_start().
vec4 load_b4(uvec2 start, Tap tap) {
    if (WINDOW_WIDTH == 0u) return load_matrix_b4(start.x, tap.channel);
    uvec2 spread = uvec2(SPREAD_X, SPREAD_Y), position = start + tap.shift;
    uvec2 pixel = position / spread;  // left of or above the image, `position` has wrapped to a huge number
    vec4 values = vec4(0);
    if (pixel.x < push.width && pixel.y < push.height && pixel * spread == position) {
        uint offset = b_base + tap.channel * push.b_step + pixel.y * push.image_line + pixel.x * push.b_row;
        values = b_load4(offset, push.b_step, WHOLE_VEC4S ? 4u : push.channels - tap.channel);
    }
    return values;
}

vec4 load_b4(uvec2 start, uint k) { return load_b4(start, b_tap(k)); }

// Applies the epilogue to the sums for y[i, j] to y[i, j + 3], and stores those that exist.
void store_result(uint i, uint j, vec4 sums) {
    if (i < push.m && j < push.n) {
        uint row = y_row_of(i), offset = y_base + row * push.y_row + j * push.y_step;
        if (table_present && row == UNUSED) return;
        uint channel = table_present ? row / PAIRS_PER_ROW : first_channel + i;
        store_with_epilogue(sums, offset, push.y_step, push.n - j, channel, BY_GROUP ? first_channel + j : j);
    }
}

// Returns sum + dot(u, v), as a chain of four multiply-adds.
float add_dot(float sum, vec4 u, vec4 v) {
    return fma(u.w, v.w, fma(u.z, v.z, fma(u.y, v.y, fma(u.x, v.x, sum))));
}
