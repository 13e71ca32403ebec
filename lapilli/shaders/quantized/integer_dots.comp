// A GEMM of a quantised weight b and of rows that to_bytes.comp has rounded to 8 bits, by integer dot
// products, as ggml's mul_mmq. A workgroup of 256 computes a tile of 64 x 64, and stages one group of
// 32 elements of each row at a time. An invocation accumulates four rows by four columns.
#version 450
#define INTEGER_DOTS
#extension GL_EXT_spirv_intrinsics : require
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)

// This is OpSDot on packed words, which GLSL itself has only from glslang 15.2 on.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int dot4(uint a, uint b, spirv_literal int packing);

const uint TILE = 64;
const uint GROUP_WORDS = 12, SCALE_WORD = 8;  // a group of a, as to_bytes.comp lays it out
// Both are [a or b][half of the group][row], where b's row j lies at j % 4 * 16 + j / 4.
shared uvec4 quants[2u * 2u * TILE];
shared vec2 factors[2u * 2u * TILE];  // for a, the scale and the sum of x; for b, the scale and the offset

int dot16(uvec4 u, uvec4 v) { return dot4(u.x, v.x, 0) + dot4(u.y, v.y, 0) + dot4(u.z, v.z, 0) + dot4(u.w, v.w, 0); }

void main() {
    load_code_books();
    if (!locate_tile()) return;
    // Half of the invocations stage a and half stage b, each 16 elements of one row.
    uint thread_n = LANE % 16u, thread_m = LANE / 16u, staged_row = LANE % (2u * TILE) / 2u, staged_half = LANE % 2u;
    bool stages_a = LANE < 2u * TILE;
    uint start = stages_a ? a_row_start(tile_row + staged_row) : b_row_start(tile_column + staged_row).x;
    uint slot = staged_half * TILE + (stages_a ? staged_row : 2u * TILE + staged_row % 4u * 16u + staged_row / 4u);
    vec4 sums[4] = {vec4(0), vec4(0), vec4(0), vec4(0)};

    for (uint group = k_begin / 32u; group < k_end / 32u; group++) {
        if (stages_a) {
            quants[slot] = a_bits4(start + GROUP_WORDS * group + 4u * staged_half, 1u, 4u);
            vec4 floats = uintBitsToFloat(a_bits4(start + GROUP_WORDS * group + SCALE_WORD, 1u, 4u));
            factors[slot] = vec2(floats.x, !TWO_SCALES ? floats.y + floats.z : staged_half == 0u ? floats.y : floats.z);
        } else {
            Row row = Row(0u, FORMAT, start, push.k / 32u);
            quants[slot] = load_quants(row, group, 16u * staged_half);
            factors[slot] = load_scale_and_offset(row, group, 16u * staged_half);
        }
        barrier();
        ivec4 dots[4] = {ivec4(0), ivec4(0), ivec4(0), ivec4(0)};
        UNROLL for (uint h = 0; h < 2u; h++) {
            UNROLL for (uint e = 0; e < 16u; e++) {
                uint i = e / 4u, j = e % 4u, a_slot = h * TILE + 16u * i + thread_m, b_slot = (2u + h) * TILE + 16u * j + thread_n;
                dots[i][j] += dot16(quants[a_slot], quants[b_slot]);
                if (h == 0u && !TWO_SCALES) continue;  // both halves are scaled together
                // The sum gains dot * a's scale * b's scale, and the sum of x * b's offset.
                vec2 u = factors[a_slot], v = factors[b_slot];
                sums[i][j] = fma(float(dots[i][j]) * u.x, v.x, has_signed_quants(FORMAT) ? sums[i][j] : fma(u.y, v.y, sums[i][j]));
                dots[i][j] = 0;
            }
        }
        barrier();
    }
    UNROLL for (uint i = 0; i < 4u; i++) store_result(tile_row + 16u * i + thread_m, tile_column + 4u * thread_n, sums[i]);
}
