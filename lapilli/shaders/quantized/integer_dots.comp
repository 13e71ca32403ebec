// A GEMM of a quantised weight and of rows that to_bytes.comp has rounded, by dot products of bytes.
// A workgroup of 256 stages one group of 32 steps for a tile of 64 x 64, and an invocation keeps
// four rows by a quad of columns.
#version 450
#define INTEGER_DOTS
#extension GL_EXT_spirv_intrinsics : require
#include "include/common.glsl"
#include "linear/operands.glsl"
#include "quantized/blocks.glsl"
WEIGHT_WORDS(b)

// OpSDot on packed words, which GLSL itself has only from glslang 15.2 on.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int dot_of_bytes(uint a, uint b, spirv_literal int packing);

const uint SIDE = 64;
// For each row of a, then of b: its two halves and its floats. b's column j lies at j % 4 * 16 + j / 4.
shared uvec4 halves[2u * 2u * SIDE];
shared vec2 scalings[2u * 2u * SIDE];

int dots(uvec4 u, uvec4 v) {
    return dot_of_bytes(u.x, v.x, 0) + dot_of_bytes(u.y, v.y, 0) + dot_of_bytes(u.z, v.z, 0) + dot_of_bytes(u.w, v.w, 0);
}

void main() {
    load_code_books();
    if (!locate_tile()) return;
    uint across = LANE % 16u, down = LANE / 16u, own = LANE % (2u * SIDE) / 2u, side = LANE % 2u;
    bool of_a = LANE < 2u * SIDE;
    uint line = of_a ? a_line(tile_row + own) : b_line(tile_column + own).x;
    uint slot = side * SIDE + (of_a ? own : 2u * SIDE + own % 4u * 16u + own / 4u);
    vec4 sums[4] = {vec4(0), vec4(0), vec4(0), vec4(0)};

    for (uint group = k_begin / 32u; group < k_end / 32u; group++) {
        if (of_a) {
            halves[slot] = a_bits4(line + 12u * group + 4u * side, 1u, 4u);
            vec4 floats = uintBitsToFloat(a_bits4(line + 12u * group + 8u, 1u, 4u));
            scalings[slot] = vec2(floats.x, !TWO_SCALES ? floats.y + floats.z : side == 0u ? floats.y : floats.z);
        } else {
            Row row = Row(0u, FORMAT, line, push.k / 32u);
            halves[slot] = load_quants(row, group, 16u * side);
            scalings[slot] = load_scale_and_offset(row, group, 16u * side);
        }
        barrier();
        ivec4 wholes[4] = {ivec4(0), ivec4(0), ivec4(0), ivec4(0)};
        UNROLL for (uint h = 0; h < 2u; h++) {
            UNROLL for (uint e = 0; e < 16u; e++) {
                uint i = e / 4u, j = e % 4u, a_at = h * SIDE + 16u * i + down, b_at = (2u + h) * SIDE + 16u * j + across;
                wholes[i][j] += dots(halves[a_at], halves[b_at]);
                if (h == 0u && !TWO_SCALES) continue;
                vec2 u = scalings[a_at], v = scalings[b_at];
                sums[i][j] = fma(float(wholes[i][j]) * u.x, v.x, has_signed_quants(FORMAT) ? sums[i][j] : fma(u.y, v.y, sums[i][j]));
                wholes[i][j] = 0;
            }
        }
        barrier();
    }
    UNROLL for (uint i = 0; i < 4u; i++) finish(tile_row + 16u * i + down, tile_column + 4u * across, sums[i]);
}
