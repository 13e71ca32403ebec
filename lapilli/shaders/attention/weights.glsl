// The arithmetic of a running softmax.
#include "include/activations.glsl"

// exp(score - top) for scores no higher than top.
vec4 weights_of(vec4 scores, float top) { return keep_nan(scores - top, decay(scores - top)); }
float weight_of(float score, float top) { return weights_of(vec4(score), top).x; }

// A query that may see no key has no weight. It gives zeros, or NaN as a plain softmax would.
layout(constant_id = 48) const bool EMPTY_IS_NAN = false;
vec4 averaged(vec4 sums, float weight) {
    return floatBitsToUint(weight) == 0u ? vec4(EMPTY_IS_NAN ? NAN : 0.0) : sums / weight;
}

// Adds a sink: one more score, which takes its share of the softmax and has no value.
void add_sink(inout vec4 sums, float top, inout float weight, float sink) {
    float highest = max(top, sink), rescale = weight_of(top, highest);
    sums *= rescale;
    if (floatBitsToUint(weight) != 0u) weight = weight * rescale + weight_of(sink, highest);
}

// A split's partial result is a row of whole vec4s: its output, then its highest score and its weight.
uint statistics_start(uint width) { return 4u * ceil_div(width, 4u); }
uint partial_length(uint width) { return statistics_start(width) + 4u; }
