// What the kernels of attention's backward pass share: the statistics of each query, and masking.
//
// With the probabilities P = softmax(S), the output O = P V and its gradient dO:
//   dP = dO V^T    dS = P * (dP - delta)    dQ = scale dS K    dK = scale dS^T Q    dV = P^T dO
// where delta is the dot product of dO and O in each row (Dao, 2023). The mask's gradient is dS.
// The kernel binds `mask` and `statistics`, and has `scale` and `mask_step` among its push constants.
#include "attention/softmax.glsl"
#include "attention/statistics.glsl"

// A kernel's rows are queries and its columns keys, or the other way round. The last row is aligned with
// the last column, and a row sees the columns from BEFORE its own to AFTER it.
layout(constant_id = 9) const uint BEFORE = 0;
layout(constant_id = 10) const uint AFTER = 0;
uint row_count, column_count;  // the kernel sets these; keys past a sequence's length do not count

uint visible_begin(uint row) { return left(row + column_count, row_count + BEFORE); }
uint visible_end(uint row) {
    return row < row_count ? min(left(row + column_count + AFTER + 1u, row_count), column_count) : 0u;
}

// Turns a row's dot products with four columns into finite scores. `mask_index` is that of the first.
vec4 masked_scores(vec4 products, uint row, uint column, uint mask_index, inout float running_sum) {
    uint n = left(visible_end(row), column);
    bvec4 visible = both(first(n), not(first(left(visible_begin(row), column))));
    vec4 scores = products * push.scale;
    if (mask_present) {
        uvec4 bits = mask_bits4(mask_index, push.mask_step, n);
        if (mask_type == BOOL) {
            visible = both(visible, bvec4(bits));
        } else {
            vec4 bias = as_floats(bits, mask_type);
            visible = both(visible, not(is_minus_infinity(bias)));
            scores += bias;
        }
    }
    return finite_scores(scores, both(visible, not(is_minus_infinity(scores))), running_sum);
}

// Returns the factor that turns exp(score - maximum) into a probability, and then the sink's probability.
// Both are zero for a query that sees no key.
vec2 normalizers(float maximum, float sum, float sink) {
    float joint_maximum = max(maximum, sink);
    vec2 weights = vec2(exp_below(maximum, joint_maximum), exp_below(sink, joint_maximum));
    return floatBitsToUint(sum) == 0u ? vec2(0) : weights / (sum * weights.x + weights.y);
}

// A score that is computed again may round to a little more than the maximum that was found.
vec4 probabilities(vec4 scores, vec4 maxima, vec4 factors) { return exp2(min(scores - maxima, 0.0) * LOG2_E) * factors; }
