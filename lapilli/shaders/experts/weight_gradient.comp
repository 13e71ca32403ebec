// The gradient of a stack of weights: y[expert] is the sum of outer(grad, x) over that expert's pairs.
// A workgroup takes a tile of one expert's matrix. It first marks which of the dispatch's pairs are that
// expert's, and then each invocation adds them up in their order, for 8 rows by 4 columns. An expert has
// few pairs, so storing y takes longer than the products, and no operand is staged.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, first_pair, pairs, top_k, num_experts, first_expert, rows, columns;
    uint grad_offset, grad_token, grad_slot, grad_step, x_offset, x_token, x_slot, x_step;
    uint indices_offset, indices_row, indices_step, y_offset, fault_offset, fault_code;
} push;
layout(constant_id = 9) const bool ACCUMULATE = false;  // y holds the sums of the pairs before first_pair

#include "include/elements.glsl"
INPUT(0, grad)
INPUT(1, x)
INPUT(2, indices)
INOUT(3, y)
INOUT(4, fault)
#include "experts/pairs.glsl"
#include "index/faults.glsl"

const uint MOST_PAIRS = 8192, ROWS = 8, ACROSS = 16;  // ACROSS invocations lie side by side
shared uint marks[MOST_PAIRS / 32u];                  // a bit for each pair

void mark_pairs(uint expert) {
    for (uint word = LANE; 32u * word < push.pairs; word += GROUP_SIZE) {
        uint bits = 0u;
        for (uint bit = 0u; bit < min(32u, push.pairs - 32u * word); bit++) {
            uint pair = push.first_pair + 32u * word + bit, index = index_of(pair);
            if (index >= push.num_experts) report_index(int(index), push.num_experts);
            bits |= uint(expert_of(pair) == expert) << bit;
        }
        marks[word] = bits;
    }
}

void main() {
    uint tile_rows = GROUP_SIZE / ACROSS * ROWS;
    uint across = ceil_div(push.columns, 4u * ACROSS), down = ceil_div(push.rows, tile_rows);
    uint expert = GROUP / across / down;
    uint row = GROUP / across % down * tile_rows + LANE / ACROSS * ROWS;
    uint column = (GROUP % across * ACROSS + LANE % ACROSS) * 4u;
    mark_pairs(push.first_expert + expert);
    barrier();
    if (row >= push.rows || column >= push.columns) return;

    uint rows = push.rows - row, columns = push.columns - column;
    vec4 sums[ROWS];
    UNROLL for (uint i = 0u; i < ROWS; i++) sums[i] = vec4(0);
    for (uint word = 0u; 32u * word < push.pairs; word++) {
        for (uint bits = marks[word]; bits != 0u; bits &= bits - 1u) {
            uint pair = push.first_pair + 32u * word + uint(findLSB(bits));
            uint token = pair / push.top_k, slot = pair - token * push.top_k;
            vec4 inputs = x_load4(token * push.x_token + slot * push.x_slot + column * push.x_step, push.x_step, columns);
            uint at = token * push.grad_token + slot * push.grad_slot + row * push.grad_step;
            mat2x4 grads = mat2x4(grad_load4(at, push.grad_step, rows),
                                  grad_load4(at + 4u * push.grad_step, push.grad_step, left(rows, 4u)));
            UNROLL for (uint i = 0u; i < ROWS; i++) sums[i] = fma(vec4(grads[i / 4u][i % 4u]), inputs, sums[i]);
        }
    }
    UNROLL for (uint i = 0u; i < ROWS; i++) {
        uint at = (expert * push.rows + row + i) * push.columns + column, count = i < rows ? columns : 0u;
        y_store4(at, 1u, count, ACCUMULATE ? y_load4(at, 1u, count) + sums[i] : sums[i]);
    }
}
