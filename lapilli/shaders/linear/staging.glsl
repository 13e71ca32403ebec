// The loads of the shared-memory GEMMs. For each step of TILE_K, a workgroup fetches its tiles of a
// and b into registers, a fragment of FRAGMENT elements at a time, while it computes the last step.
// Neighbouring invocations go along whichever axis is contiguous, so that their loads coalesce.
// No load is behind a branch: one past the edge repeats an earlier one, and is later made zero.
//
// The kernel defines TILE_K, FRAGMENT, the type Fragment, and these functions:
//   staged_row(i)                             the row of the i-th few invocations, where k is contiguous
//   transposed_coordinates(index, rows)       the row and k of a fragment, where k is not contiguous
//   load_a_fragment(row start, k), load_b_fragment(row start, k), load_image_fragment(offset)
// A kernel that fetches b by itself defines A_ONLY, and no load_b_fragment.
layout(constant_id = 23) const bool A_ALONG_K = true;  // whether a's contiguous axis is k
layout(constant_id = 24) const bool B_ALONG_K = true;
layout(constant_id = 31) const bool PARTIAL_K_TILE = true;  // k is no multiple of TILE_K
// Unless this is 0, a is an image with its channels last, under a filter of this width. Row i is an
// output pixel; where y allows it, the rows run on from one image to the next.
layout(constant_id = 29) const uint A_WINDOW = 0;

// This invocation's k as a position in the filter: (channel, x, y). It advances as a number with
// those three digits does, so that the main loop has no division.
uvec3 tap, tap_step;

uvec3 tap_of(uint k) {
    uint taps = k / push.channels, width = max(A_WINDOW, 1u);
    return uvec3(k - taps * push.channels, taps % width, taps / width);
}

void advance_tap() {
    tap += tap_step;
    if (tap.x >= push.channels) tap.xy += uvec2(-push.channels, 1);
    if (tap.y >= A_WINDOW) tap.yz += uvec2(-A_WINDOW, 1);
}

// Returns the corner of row i's window in .xy, and the offset of its image in .z.
uvec3 window_of(uint i) {
    i = min(i, push.m - 1u);
    uint image = i / push.out_pixels, pixel = i - image * push.out_pixels, out_y = pixel / push.out_width;
    uvec2 corner = uvec2((pixel - out_y * push.out_width) * STRIDE_X - PAD_LEFT, out_y * STRIDE_Y - PAD_TOP);
    return uvec3(corner, a_base + image * push.a_outer);
}

// Returns whether the tap lies on a pixel, and not on padding. `offset` is always safe to load from.
bool locate_tap(uvec3 window, out uint offset) {
    uvec2 spread = uvec2(SPREAD_X, SPREAD_Y), position = window.xy + tap.yz * uvec2(DILATION_X, DILATION_Y);
    uvec2 pixel = position / spread;  // left of or above the image, `position` has wrapped to a huge number
    bool inside = all(bvec3(lessThan(pixel, uvec2(push.width, push.height)), pixel * spread == position));
    uint within_image = pixel.y * push.image_line + pixel.x * push.a_row + tap.x;
    offset = window.z + (inside ? within_image : 0u);
    return inside;
}

// Each invocation fetches so many fragments of a step, and keeps the following for each of them.
const uint A_FRAGMENTS = (TILE_M * TILE_K / FRAGMENT + GROUP_SIZE - 1u) / GROUP_SIZE;
const uint B_FRAGMENTS = (TILE_N * TILE_K / FRAGMENT + GROUP_SIZE - 1u) / GROUP_SIZE;
uint a_starts[A_FRAGMENTS], b_starts[B_FRAGMENTS];
uvec3 a_windows[A_FRAGMENTS];
Fragment a_fetched[A_FRAGMENTS], b_fetched[B_FRAGMENTS];
bool a_in_range[A_FRAGMENTS], b_in_range[B_FRAGMENTS];

// Returns the (row, k) within the tile of this invocation's fragment f.
uvec2 coordinates(uint f, uint rows, bool along_k) {
    const uint PER_ROW = TILE_K / FRAGMENT;
    if (along_k) return uvec2(f * (GROUP_SIZE / PER_ROW) + staged_row(LANE / PER_ROW), LANE % PER_ROW * FRAGMENT);
    return transposed_coordinates(f * GROUP_SIZE + LANE, rows);
}
uvec2 a_coordinates(uint f) { return coordinates(f, TILE_M, A_ALONG_K); }
uvec2 b_coordinates(uint f) { return coordinates(f, TILE_N, B_ALONG_K); }

// Finds where each fragment's row starts. A fragment covers a_rows rows of a, or b_rows of b. One
// past the edge repeats the last rows, whose results are never stored.
void locate_fragments(uint a_rows, uint b_rows) {
    UNROLL for (uint f = 0; f < A_FRAGMENTS; f++) {
        uint row = tile_row + a_coordinates(f).x;
        if (A_WINDOW > 0u) a_windows[f] = window_of(row);
        else a_starts[f] = a_row_start(min(row, push.m - a_rows));
    }
    UNROLL for (uint f = 0; f < B_FRAGMENTS; f++) {
        b_starts[f] = b_base + min(tile_column + b_coordinates(f).x, push.n - b_rows) * push.b_row;
    }
    if (A_WINDOW > 0u) {
        tap = tap_of(k_begin + a_coordinates(0u).y);
        tap_step = tap_of(TILE_K);
    }
}

// Loads the step that begins at k into registers. k may lie past the end.
void fetch(uint k) {
    if (!PARTIAL_K_TILE) k = min(k, k_end - TILE_K);
    UNROLL for (uint f = 0; f < A_FRAGMENTS; f++) {
        uint own_k = k + a_coordinates(f).y, offset;
        a_in_range[f] = !PARTIAL_K_TILE || own_k < k_end;
        if (A_WINDOW > 0u) {
            bool inside = locate_tap(a_windows[f], offset);
            a_in_range[f] = a_in_range[f] && inside;
            a_fetched[f] = load_image_fragment(offset);
        } else {
            a_fetched[f] = load_a_fragment(a_starts[f], a_in_range[f] ? own_k : k_begin);
        }
    }
#if !defined(A_ONLY)
    UNROLL for (uint f = 0; f < B_FRAGMENTS; f++) {
        uint own_k = k + b_coordinates(f).y;
        b_in_range[f] = !PARTIAL_K_TILE || own_k < k_end;
        b_fetched[f] = load_b_fragment(b_starts[f], b_in_range[f] ? own_k : k_begin);
    }
#endif
    if (A_WINDOW > 0u) advance_tap();
}

// These return what goes into shared memory: the fetched fragment, or zeros if it was out of range.
Fragment a_fragment(uint f) { return mix(Fragment(0), a_fetched[f], bvec4(a_in_range[f])); }
Fragment b_fragment(uint f) { return mix(Fragment(0), b_fetched[f], bvec4(b_in_range[f])); }
