// What the expert kernels do with a pair's products before they store them.
// The kernel binds `fault` besides what pairs.glsl needs, and pushes fault_code.
#include "experts/pairs.glsl"
#include "include/activations.glsl"
#include "index/faults.glsl"

layout(constant_id = 9) const uint ACTIVATION = 0;
layout(constant_id = 10) const bool CLAMPED = false;  // gpt-oss's SwiGLU takes the activation's place
layout(constant_id = 11) const bool SIGMOID_SCORES = false;

// As expert_of, but an index out of range is reported.
uint checked_expert_of(uint pair) {
    uint index = index_of(pair);
    if (index >= push.num_experts) report_index(int(index), push.num_experts);
    return expert_of(pair);
}

// The gated linear unit. Only the clamped form uses `limit` and `alpha`.
vec4 glu(vec4 gate, vec4 up, float limit, float alpha) {
    if (!CLAMPED) return activate(gate, ACTIVATION) * up;
    gate = mix(with_sign_of(gate, size_up_to(gate, limit)), gate, either(sign_bit(gate), is_nan(gate)));
    up = keep_nan(up, with_sign_of(up, size_up_to(up, limit)));
    return gate * op_sigmoid(alpha * gate) * (up + 1.0);
}

// The factor that a stored score stands for.
float as_factor(float score) { return SIGMOID_SCORES ? op_sigmoid(vec4(score)).x : score; }
