// A GEMM for large products on lavapipe. The workgroup is exactly one subgroup.
//
// That driver loads a vector lane by lane, and blends every value that a loop carries. A value that
// a loop only reads is free: it lies on the stack, as an operand of the multiply-add. So each lane
// holds a panel of 8 lines by 4 * DEPTH steps of one operand, and the other's lines stream past it.
// Their sums wait in shared memory for the next panel; no lane reads another's.
//
// The held operand is b or, with HOLD_A, a. Its lines are contiguous and end on a whole quad.
#version 450
#define SUBGROUP_SHUFFLE
#include "include/common.glsl"
#include "linear/operands.glsl"

layout(constant_id = 23) const bool HOLD_A = false;  // y is then bound transposed
const uint DEPTH = 16;
const uint LOADS = (DEPTH + GROUP_SIZE - 1u) / GROUP_SIZE;
const uint STREAMED = HOLD_A ? TILE_N : TILE_M;
shared QUAD waiting[STREAMED * 2u * GROUP_SIZE];

vec4 held_quad(uint line, uint k) {
    uint at = line + min(k, (k_end - 1u) & ~3u);
    return mix(vec4(0), HOLD_A ? a_load4(at, 1u, 4u) : b_load4(at, 1u, 4u), bvec4(k < k_end));
}

void main() {
    locate_tile();
    uint lane = gl_SubgroupInvocationID;
    // The driver deals out workgroups in equal runs, so the tiles are made equally long.
    uint length = HOLD_A ? push.n : push.m, even = ceil_div(length, ceil_div(length, STREAMED));
    uint begin = (HOLD_A ? tile_column : tile_row) / STREAMED * even, end = min(begin + even, length);
    uint own[2], counts[2], lines[8];
    vec4 scales[2], biases[2];
    UNROLL for (uint q = 0; q < 2u; q++) {
        own[q] = (HOLD_A ? tile_row : tile_column) + (q * GROUP_SIZE + lane) * 4u;
        counts[q] = left(HOLD_A ? push.m : push.n, own[q]);
        uint feature = own[q] + (HOLD_A ? first_channel : 0u);
        if (scale_present) scales[q] = scale_load4(feature, 1u, counts[q]);
        if (bias_present) biases[q] = bias_load4(feature, 1u, counts[q]);
        UNROLL for (uint j = 0; j < 4u; j++) {
            lines[4u * q + j] = HOLD_A ? a_row_start(own[q] + j) : b_row_start(own[q] + j).x;
        }
    }

    uint k = k_begin;
    do {
        vec4 panel[DEPTH * 8u];
        UNROLL for (uint i = 0; i < DEPTH * 8u; i++) panel[i] = held_quad(lines[i / DEPTH], k + i % DEPTH * 4u);
        uint steps[LOADS];
        Tap taps[LOADS];
        UNROLL for (uint l = 0; l < LOADS; l++) {
            steps[l] = k + 4u * (l * GROUP_SIZE + lane);
            taps[l] = b_tap(steps[l]);
        }
        bool last = k + 4u * DEPTH >= k_end;

        uint at = begin;
        [[dont_unroll]] do {
            vec4 loaded[LOADS];
            UNROLL for (uint l = 0; l < LOADS; l++) {
                loaded[l] = vec4(0);
                if (steps[l] < k_end) loaded[l] = HOLD_A ? load_b4(b_row_start(at), taps[l]) : load_a4(a_row_start(at), steps[l]);
            }
            uint slot = (at - begin) * 2u * GROUP_SIZE + lane;
            vec4 sums[2] = vec4[](vec4(0), vec4(0));
            if (k != k_begin) {
                UNROLL for (uint q = 0; q < 2u; q++) sums[q] = uintBitsToFloat(words_of(waiting[slot + q * GROUP_SIZE]));
            }
            UNROLL for (uint l = 0; l < LOADS; l++) {
                // The branch also keeps the compiler from running the 8 chains one after another.
                if (k + 4u * l * GROUP_SIZE < k_end) {
                    UNROLL for (uint d = l * GROUP_SIZE; d < min((l + 1u) * GROUP_SIZE, DEPTH); d++) {
                        vec4 passed = subgroupShuffle(loaded[l], d % GROUP_SIZE);
                        UNROLL for (uint j = 0; j < 8u; j++) {
                            sums[j / 4u][j % 4u] = add_dot(sums[j / 4u][j % 4u], passed, panel[j * DEPTH + d]);
                        }
                    }
                }
            }
            if (last) {
                uint across = HOLD_A ? push.y_row : push.y_step, down = HOLD_A ? push.y_step : push.y_row;
                UNROLL for (uint q = 0; q < 2u; q++) {
                    store_with_epilogue(sums[q], y_base + at * down + own[q] * across, across, counts[q], scales[q], biases[q]);
                }
            } else {
                UNROLL for (uint q = 0; q < 2u; q++) waiting[slot + q * GROUP_SIZE] = joined(floatBitsToUint(sums[q]));
            }
        } while (++at < end);
        k += 4u * DEPTH;
    } while (k < k_end);
}
