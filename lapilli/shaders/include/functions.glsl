// The elementwise functions, on vec4s and ivec4s. Each is op_<its contract's name>.
// PRECISE keeps a fused chain's roundings where its separate ops would have had them.
#include "include/activations.glsl"

bvec4 ordered(vec4 a, vec4 b) { return not(either(is_nan(a), is_nan(b))); }
bvec4 is_zero(vec4 x) { return equal(magnitude_bits(x), uvec4(0)); }

vec4 op_add(vec4 a, vec4 b) { PRECISE vec4 r = pin(pin(a) + pin(b)); return r; }
vec4 op_subtract(vec4 a, vec4 b) { PRECISE vec4 r = pin(pin(a) - pin(b)); return r; }
vec4 op_multiply(vec4 a, vec4 b) { PRECISE vec4 r = pin(pin(a) * pin(b)); return r; }
vec4 op_negative(vec4 x) { return uintBitsToFloat(floatBitsToUint(x) ^ 0x80000000u); }
ivec4 op_add(ivec4 a, ivec4 b) { return a + b; }
ivec4 op_subtract(ivec4 a, ivec4 b) { return a - b; }
ivec4 op_multiply(ivec4 a, ivec4 b) { return a * b; }
ivec4 op_negative(ivec4 x) { return -x; }
ivec4 op_relu(ivec4 x) { return max(x, 0); }

// Vulkan defines a quotient only for divisors from 2^-126 to 2^126.
vec4 op_divide(vec4 a, vec4 b) {
    vec4 scale = mix(vec4(1), vec4(0.25), greaterThan(magnitude_bits(b), uvec4(0x7E800000u)));
    PRECISE vec4 r = pin(pin(a * scale) / pin(b * scale));
    vec4 by_zero = mix(with_sign_of(b, vec4(INFINITY)) * a, vec4(NAN), is_zero(a));
    return mix(r, by_zero, is_zero(b));
}

vec4 op_sqrt(vec4 x) {
    vec4 r = mix(sqrt(abs(x)), vec4(NAN), sign_bit(x));
    return mix(r, x, either(is_zero(x), equal(floatBitsToUint(x), uvec4(0x7F800000u))));
}

// The logarithm of |x| as exponent * ln 2 + a series in the mantissa. A GPU's own log has only an
// absolute bound near 1, where the result is small.
vec4 log_of_size(vec4 x) {
    ivec4 exponent = (ivec4(magnitude_bits(x)) - 0x3F3504F3) >> 23;
    vec4 m = intBitsToFloat(ivec4(magnitude_bits(x)) - (exponent << 23));
    vec4 t = (m - 1.0) / (m + 1.0), s = t * t;
    vec4 r = vec4(exponent) * 0.69314718 + t * (2.0 + s * (2.0 / 3.0 + s * (0.4 + s * (2.0 / 7.0 + s * (2.0 / 9.0)))));
    return keep_nan(x, mix(mix(r, vec4(INFINITY), is_infinite(x)), vec4(MINUS_INFINITY), is_zero(x)));
}

vec4 op_log(vec4 x) { return mix(log_of_size(x), vec4(NAN), both(sign_bit(x), not(is_zero(x)))); }

// GLSL's pow is undefined for a negative base, and inexact for the small powers that models use.
vec4 op_power(vec4 a, vec4 b) {
    bvec4 whole = equal(floor(b), b);
    bvec4 odd = both(whole, notEqual(floor(0.5 * b), 0.5 * b));
    vec4 r = mix(op_exp(b * log_of_size(a)), vec4(1), both(equal(abs(a), vec4(1)), not(is_nan(a))));
    r = mix(r, with_sign_of(a, r), odd);
    r = mix(r, vec4(NAN), both(both(sign_bit(a), not(whole)), not(either(is_zero(a), is_infinite(a)))));
    uvec4 exponent = floatBitsToUint(b);
    r = mix(r, a, equal(exponent, uvec4(0x3F800000u)));
    r = mix(r, a * a, equal(exponent, uvec4(0x40000000u)));
    r = mix(r, a * a * a, equal(exponent, uvec4(0x40400000u)));
    return mix(r, vec4(1), is_zero(b));
}

ivec4 op_power(ivec4 a, ivec4 b) {
    ivec4 r = ivec4(1), square = a;
    UNROLL for (int bit = 0; bit < 31; bit++) {
        r = mix(r, r * square, notEqual(b >> bit & 1, ivec4(0)));
        square *= square;
    }
    return mix(r, ivec4(0), both(lessThan(b, ivec4(0)), notEqual(abs(a), ivec4(1))));
}

bvec4 op_less(vec4 a, vec4 b) { return both(lessThan(a, b), ordered(a, b)); }
bvec4 op_less_equal(vec4 a, vec4 b) { return both(lessThanEqual(a, b), ordered(a, b)); }
bvec4 op_equal(vec4 a, vec4 b) { return both(equal(a, b), ordered(a, b)); }
bvec4 op_less(ivec4 a, ivec4 b) { return lessThan(a, b); }
bvec4 op_less_equal(ivec4 a, ivec4 b) { return lessThanEqual(a, b); }
bvec4 op_equal(ivec4 a, ivec4 b) { return equal(a, b); }
#define op_greater(a, b) op_less(b, a)
#define op_greater_equal(a, b) op_less_equal(b, a)
#define op_not_equal(a, b) not(op_equal(a, b))
#define op_where(condition, a, b) mix(b, a, bvec4(condition))
