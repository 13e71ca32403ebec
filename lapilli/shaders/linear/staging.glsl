// How a workgroup fetches one step of k for all the rows of its tile, in pieces of PIECE elements.
// Neighbouring invocations go along whichever axis is contiguous in memory, so that their loads
// coalesce. Each fetches the next step into registers while it computes.
//
// The loop has no branch: a load past the edge repeats an earlier one, and is dropped when it is
// staged. The kernel defines STEP, PIECE, the type Piece, and these:
//   uvec2 spot_across(index, rows)  the row and the k of a piece, in an operand not along k
//   Piece a_piece(line, k), b_piece(line, k), and image_piece(place)
#include "linear/windows.glsl"
layout(constant_id = 23) const bool A_ALONG_K = true;
layout(constant_id = 24) const bool B_ALONG_K = true;
layout(constant_id = 31) const bool RAGGED = true;  // k is no multiple of STEP

const uint A_SHARE = (TILE_M * STEP / PIECE + GROUP_SIZE - 1u) / GROUP_SIZE;
const uint B_SHARE = (TILE_N * STEP / PIECE + GROUP_SIZE - 1u) / GROUP_SIZE;
uint a_lines[A_SHARE], b_lines[B_SHARE];
uvec3 a_windows[A_SHARE];
Piece a_fetched[A_SHARE], b_fetched[B_SHARE];
bool a_kept[A_SHARE], b_kept[B_SHARE];

// The row of the tile, and the k of the step, that this invocation fetches in its iteration s.
uvec2 spot(uint s, uint rows, bool along_k) {
    const uint DEPTH = STEP / PIECE;
    if (along_k) return uvec2(s * (GROUP_SIZE / DEPTH) + LANE / DEPTH, LANE % DEPTH * PIECE);
    return spot_across(s * GROUP_SIZE + LANE, rows);
}
uvec2 a_spot(uint s) { return spot(s, TILE_M, A_ALONG_K); }
uvec2 b_spot(uint s) { return spot(s, TILE_N, B_ALONG_K); }

// Rows past the edge repeat the last `run` of them, and are never stored.
void find_lines(uint a_run, uint b_run) {
    UNROLL for (uint s = 0; s < A_SHARE; s++) {
        uint row = tile_row + a_spot(s).x;
        if (A_WINDOW > 0u) a_windows[s] = window_of(row);
        else a_lines[s] = a_line(min(row, push.m - a_run));
    }
    UNROLL for (uint s = 0; s < B_SHARE; s++) {
        b_lines[s] = b_base + min(tile_column + b_spot(s).x, push.n - b_run) * push.b_row;
    }
    if (A_WINDOW > 0u) {
        tap = digits_of(k_begin + a_spot(0u).y);
        tap_step = digits_of(STEP);
    }
}

void fetch(uint k) {
    if (!RAGGED) k = min(k, k_end - STEP);
    UNROLL for (uint s = 0; s < A_SHARE; s++) {
        uint at = k + a_spot(s).y, place;
        a_kept[s] = !RAGGED || at < k_end;
        if (A_WINDOW > 0u) {
            bool inside = under_tap(a_windows[s], place);
            a_kept[s] = a_kept[s] && inside;
            a_fetched[s] = image_piece(place);
        } else {
            a_fetched[s] = a_piece(a_lines[s], a_kept[s] ? at : k_begin);
        }
    }
    UNROLL for (uint s = 0; s < B_SHARE; s++) {
        uint at = k + b_spot(s).y;
        b_kept[s] = !RAGGED || at < k_end;
        b_fetched[s] = b_piece(b_lines[s], b_kept[s] ? at : k_begin);
    }
    if (A_WINDOW > 0u) next_tap();
}

Piece a_staged(uint s) { return mix(Piece(0), a_fetched[s], bvec4(a_kept[s])); }
Piece b_staged(uint s) { return mix(Piece(0), b_fetched[s], bvec4(b_kept[s])); }
