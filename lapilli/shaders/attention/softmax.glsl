// The online softmax of flash attention (Dao et al., 2022). For each query a kernel keeps the running
// maximum m of the scores so far, the running sum l of exp(score - m), and an accumulator of the values
// weighted by those same exponentials. When m grows, l and the accumulator are rescaled.
#include "include/activations.glsl"

layout(constant_id = 48) const bool EMPTY_IS_NAN = false;
layout(constant_id = 49) const bool MASK_FILLS = false;

// Adds a mask's elements to scores. With MASK_FILLS, one of -1e30 or less replaces its score, even a NaN.
vec4 with_bias(vec4 scores, vec4 bias) {
    return MASK_FILLS ? mix(scores + bias, bias, lessThanEqual(bias, vec4(-1e30))) : scores + bias;
}

// Returns exp(score - maximum), for scores no higher than that. It is exact about NaN and infinity.
vec4 exp_below(vec4 scores, float maximum) { return keep_nan(scores - maximum, decay(scores - maximum)); }
float exp_below(float score, float maximum) { return exp_below(vec4(score), maximum).x; }

// The kernels for GPUs make their scores finite once, and then use the hardware's own max and exp2.
const float LEAST_SCORE = -1e38, MASKED_SCORE = -3e38, LOG2_E = 1.44269504;

// A visible score that is NaN or infinite makes the running sum, and so its query's result, NaN.
vec4 finite_scores(vec4 scores, bvec4 visible, inout float running_sum) {
    bvec4 not_finite = greaterThanEqual(magnitude_bits(scores), uvec4(0x7F800000u));
    if (any(both(visible, not_finite))) running_sum = NAN;
    return mix(vec4(MASKED_SCORE), max(mix(scores, vec4(LEAST_SCORE), not_finite), LEAST_SCORE), visible);
}

// These are exp_below for finite scores. The first is also multiplied by 2^exponent.
vec4 fast_exp_below(vec4 scores, float maximum, float exponent) { return exp2((scores - maximum) * LOG2_E + exponent); }
float fast_exp_below(float score, float maximum) { return exp2((score - maximum) * LOG2_E); }

bool is_finite(float v) { return (floatBitsToUint(v) & 0x7F800000u) != 0x7F800000u; }
float max_of(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

// Adds a sink: one more score, which takes its share of the softmax and has no value.
void add_sink(inout vec4 accumulator, float running_max, inout float running_sum, float sink) {
    float new_max = max(running_max, sink), rescale = exp_below(running_max, new_max);
    accumulator *= rescale;
    if (floatBitsToUint(running_sum) != 0u) running_sum = running_sum * rescale + exp_below(sink, new_max);
}

// Returns the output. A query that sees no key gives zeros, or NaN as a plain softmax would.
vec4 normalized(vec4 accumulator, float running_sum) {
    return floatBitsToUint(running_sum) == 0u ? vec4(EMPTY_IS_NAN ? NAN : 0.0) : accumulator / running_sum;
}

// Where the keys are split among workgroups, each leaves a row of whole vec4s for each query: its
// normalised output, and then its running maximum, its running sum, and the number of splits in use.
uint statistics_start(uint value_dim) { return 4u * ceil_div(value_dim, 4u); }
uint partial_length(uint value_dim) { return statistics_start(value_dim) + 4u; }

// A mask's summary has these flags for each block of scores: it lets some be seen, and it hides or shifts some.
const uint ANY_VISIBLE = 1, ANY_CHANGED = 2;
