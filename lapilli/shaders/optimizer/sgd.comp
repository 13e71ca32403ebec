// One step of stochastic gradient descent. `average` is the momentum's buffer, if there is one.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, size;
    uint parameter_offset, grad_offset, schedule_offset, average_offset;
    uint new_parameter_offset, new_average_offset;
    float direction, weight_decay, momentum, gain;
} push;

layout(constant_id = 9) const bool NESTEROV = false;

#include "optimizer/operands.glsl"

void main() {
    vec4 p = LOAD(parameter), g = push.direction * LOAD(grad);
    if (push.weight_decay != 0.0) g += push.weight_decay * p;
    if (average_present) {
        vec4 velocity = schedule_load(1u) > 1.0 ? push.momentum * LOAD(average) + push.gain * g : g;
        STORE(new_average, velocity);
        g = NESTEROV ? g + push.momentum * velocity : velocity;
    }
    STORE(new_parameter, p - schedule_load(0u) * g);
}
