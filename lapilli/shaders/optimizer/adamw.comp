// One step of AdamW. AMSGrad has more operands than a kernel has bindings, so it takes two passes:
// one that only AVERAGES, with the largest squares in the parameter's place, and one that only MOVES.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, size;
    uint parameter_offset, grad_offset, schedule_offset, average_offset, squares_offset;
    uint new_parameter_offset, new_average_offset, new_squares_offset;
    float beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps, weight_decay;
} push;

layout(constant_id = 9) const bool AVERAGES = true;
layout(constant_id = 10) const bool MOVES = true;

#include "optimizer/operands.glsl"
#include "include/mathematics.glsl"
INPUT(6, squares)
OUTPUT(7, new_squares)

void main() {
    vec4 p = LOAD(parameter), m = LOAD(average), v = LOAD(squares);
    if (AVERAGES) {
        vec4 g = LOAD(grad);
        m = push.beta1 * m + push.gain1 * g;
        v = push.beta2 * v + push.gain2 * g * g;
        STORE(new_average, m);
        STORE(new_squares, v);
    }
    if (MOVES) {
        float rate = schedule_load(0u);
        vec4 corrections = -op_expm1(schedule_load(1u) * vec4(push.log_beta1, push.log_beta2, 0, 0));
        vec4 move = (rate / corrections.x) * m / (sqrt(v / corrections.y) + push.eps);
        STORE(new_parameter, p * (1.0 - rate * push.weight_decay) - move);
    } else {
        STORE(new_parameter, op_maximum(p, v));
    }
}
