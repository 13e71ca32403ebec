// How a workgroup fetches DEPTH quads of k for all the rows of its tile. Neighbouring invocations
// go along whichever axis is contiguous in memory, so that their loads coalesce. The kernel
// defines DEPTH first; each invocation fetches the next step into registers while it computes.
layout(constant_id = 23) const bool A_ALONG_K = true;
layout(constant_id = 24) const bool B_ALONG_K = true;

const uint A_SHARE = (TILE_M * DEPTH + GROUP_SIZE - 1u) / GROUP_SIZE;
const uint B_SHARE = (TILE_N * DEPTH + GROUP_SIZE - 1u) / GROUP_SIZE;
uint a_lines[A_SHARE];
uvec2 b_lines[B_SHARE];
vec4 a_fetched[A_SHARE], b_fetched[B_SHARE];

// The row of the tile, and the quad of the step, that this invocation fetches in its iteration s.
uvec2 spot(uint s, uint rows, bool along_k) {
    uint index = s * GROUP_SIZE + LANE;
    return along_k ? uvec2(index / DEPTH, index % DEPTH) : uvec2(index % rows, index / rows);
}
uvec2 a_spot(uint s) { return spot(s, TILE_M, A_ALONG_K); }
uvec2 b_spot(uint s) { return spot(s, TILE_N, B_ALONG_K); }

void find_lines() {
    UNROLL for (uint s = 0; s < A_SHARE; s++) a_lines[s] = a_line(tile_row + a_spot(s).x);
    UNROLL for (uint s = 0; s < B_SHARE; s++) b_lines[s] = b_line(tile_column + b_spot(s).x);
}

void fetch(uint k) {
    UNROLL for (uint s = 0; s < A_SHARE; s++) {
        uint at = k + 4u * a_spot(s).y;
        a_fetched[s] = vec4(0);
        if (at < k_end) a_fetched[s] = a_quad(a_lines[s], at);
    }
    UNROLL for (uint s = 0; s < B_SHARE; s++) {
        uint at = k + 4u * b_spot(s).y;
        b_fetched[s] = vec4(0);
        if (at < k_end) b_fetched[s] = b_quad(b_lines[s], at);
    }
}
