// The activations, and the exponentials that they are built from. Each gives PyTorch's result for
// NaN and infinity, whatever the driver's own functions would do with them.

vec4 keep_nan(vec4 x, vec4 result) { return mix(result, x, is_nan(x)); }
bvec4 sign_bit(vec4 x) { return lessThan(floatBitsToInt(x), ivec4(0)); }
vec4 with_sign_of(vec4 x, vec4 size) {
    return uintBitsToFloat(floatBitsToUint(x) & 0x80000000u | magnitude_bits(size));
}
// Returns |x|, but no more than `most`. NaN gives `most`.
vec4 size_up_to(vec4 x, float most) {
    return uintBitsToFloat(min(magnitude_bits(x), floatBitsToUint(most)));
}

// Returns exp(-|x|), and exactly 0 where that is below the normal floats.
vec4 decay(vec4 x) {
    vec4 size = size_up_to(x, 88.0);
    return mix(exp(-size), vec4(0), greaterThan(size, vec4(87.33)));
}

vec4 op_exp(vec4 x) {
    vec4 size = size_up_to(x, 89.0);
    vec4 grown = mix(exp(size), vec4(INFINITY), greaterThan(size, vec4(88.72283)));
    return keep_nan(x, mix(grown, decay(x), sign_bit(x)));
}

vec4 op_relu(vec4 x) { return keep_nan(x, mix(x, vec4(0), sign_bit(x))); }

vec4 op_sigmoid(vec4 x) {
    vec4 e = decay(x);
    return keep_nan(x, mix(vec4(1), e, sign_bit(x)) / (1.0 + e));
}

vec4 op_silu(vec4 x) { return x * op_sigmoid(x); }

vec4 op_tanh(vec4 x) {
    vec4 size = size_up_to(x, 10.0), s = size * size, e = exp(-2.0 * size);
    // Near zero 1 - e cancels, so the Taylor series stands in.
    vec4 series = size * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    return keep_nan(x, with_sign_of(x, mix((1.0 - e) / (1.0 + e), series, lessThan(size, vec4(0.25)))));
}

// Returns erfc(|x|) to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
vec4 erfc_of_size(vec4 x) {
    vec4 size = size_up_to(x, 10.0), t = 1.0 / (1.0 + 0.3275911 * size);
    return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
         * decay(size * size);
}

vec4 op_gelu(vec4 x) {
    vec4 tail = 0.5 * erfc_of_size(x * 0.70710678);
    return x * mix(1.0 - tail, tail, sign_bit(x));
}

// 0.5 (1 + tanh z) is sigmoid(2 z), which neither overflows nor cancels.
vec4 op_gelu_tanh(vec4 x) {
    vec4 z = with_sign_of(x, size_up_to(x, 16.0));
    return x * op_sigmoid(1.59576912 * z * (1.0 + 0.044715 * z * z));
}

// The numbers are the positions in ACTIVATIONS of ops/elementwise/activations.py.
vec4 activate(vec4 x, uint activation) {
    if (activation == 1u) return op_relu(x);
    if (activation == 2u) return op_gelu(x);
    if (activation == 3u) return op_silu(x);
    if (activation == 4u) return op_tanh(x);
    if (activation == 5u) return op_gelu_tanh(x);
    return x;
}
