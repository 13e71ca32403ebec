// Chooses each token's top_k experts from its router logits, and scores them by a softmax.
// A workgroup takes one token. Each invocation counts the logits that beat one expert's, which gives
// that expert's rank with no rounds of reduction. NaN beats every number, and a tie goes to the lower index.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, top_k, logits_offset, logits_row, logits_step, expert_scale_offset;
    uint scores_offset, indices_offset;
    float scale;
} push;
layout(constant_id = 9) const uint EXPERTS = 1;
layout(constant_id = 10) const bool NORMALIZE = true;  // the softmax is of the chosen logits, not of all

#include "include/elements.glsl"
#include "include/activations.glsl"
INPUT(0, logits)
INPUT(1, expert_scale)
OUTPUT(2, scores)
OUTPUT(3, indices)

shared int keys[EXPERTS];      // integers that order as the logits do
shared uint ranking[EXPERTS];  // the experts, the best first

float logit(uint expert) { return logits_load(GROUP * push.logits_row + expert * push.logits_step); }
float exp_below(float value, float maximum) { return decay(vec4(maximum - value)).x; }

void main() {
    for (uint expert = LANE; expert < EXPERTS; expert += GROUP_SIZE) keys[expert] = rank_of(logit(expert));
    barrier();
    for (uint expert = LANE; expert < EXPERTS; expert += GROUP_SIZE) {
        int key = keys[expert];
        uint rank = 0u;  // An earlier expert wins a tie. No key is the least int, so key - 1 cannot wrap.
        for (uint other = 0u; other < EXPERTS; other++) rank += uint(keys[other] > key - int(other < expert));
        ranking[rank] = expert;
    }
    barrier();
    for (uint slot = LANE; slot < push.top_k; slot += GROUP_SIZE) {
        uint expert = ranking[slot];
        float maximum = logit(ranking[0]), sum = 0.0;
        for (uint i = 0u; i < (NORMALIZE ? push.top_k : EXPERTS); i++) sum += exp_below(logit(ranking[i]), maximum);
        float score = exp_below(logit(expert), maximum) / sum * push.scale;
        if (expert_scale_present) score *= expert_scale_load(expert);
        bool is_finite = magnitude_bits(vec4(maximum)).x < 0x7F800000u;
        scores_store(GROUP * push.top_k + slot, is_finite ? score : NAN);
        indices_put(GROUP * push.top_k + slot, expert);
    }
}
