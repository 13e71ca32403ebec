// The limit of the matrix hardware: products of matrices that never leave their registers.
#version 450
#include "include/matrices.glsl"
#include "include/common.glsl"

layout(push_constant) uniform Push { uint first_group, rounds, x_offset, y_offset; } push;
#include "include/elements.glsl"
INPUT(0, x)
OUTPUT(1, y)

const uint CHAINS = 4, AREA = MATRIX_M * MATRIX_N;  // independent ones hide each other's latency
shared float results[GROUP_SIZE / LANES * AREA];

void main() {
    MATRIX_A rows = MATRIX_A(x_load(CHAINS));
    MATRIX_B columns = MATRIX_B(x_load(CHAINS + 1u));
    ACCUMULATOR sums[CHAINS];
    UNROLL for (uint i = 0; i < CHAINS; i++) sums[i] = coopMatMulAdd(rows, columns, ACCUMULATOR(x_load(i)));
    for (uint step = 1u; step < push.rounds; step++) {
        UNROLL for (uint i = 0; i < CHAINS; i++) sums[i] = coopMatMulAdd(rows, columns, sums[i]);
    }
    coopMatStore(sums[0] + sums[1] + sums[2] + sums[3], results, gl_SubgroupID * AREA, MATRIX_N, BY_ROWS);
    barrier();
    y_store(INVOCATION, results[LANE * (AREA / LANES)]);
}
