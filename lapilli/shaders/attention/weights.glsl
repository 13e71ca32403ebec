// The arithmetic of a running softmax.
#include "include/activations.glsl"

// exp(score - top) for scores no higher than top.
vec4 weights_of(vec4 scores, float top) { return keep_nan(scores - top, decay(scores - top)); }
float weight_of(float score, float top) { return weights_of(vec4(score), top).x; }

// A query that may see no key has no weight, and gives zeros.
vec4 averaged(vec4 sums, float weight) {
    return floatBitsToUint(weight) == 0u ? vec4(0) : sums / weight;
}
