// Elementwise functions beyond arithmetic: signs, rounding, remainders, and special functions.
#include "include/functions.glsl"

bvec4 is_finite(vec4 x) { return lessThan(magnitude_bits(x), uvec4(0x7F800000u)); }
bvec4 size_below(vec4 x, float limit) { return lessThan(magnitude_bits(x), uvec4(floatBitsToUint(limit))); }

vec4 op_absolute(vec4 x) { return uintBitsToFloat(magnitude_bits(x)); }
vec4 op_sign(vec4 x) { return keep_nan(x, mix(with_sign_of(x, vec4(1)), vec4(0), is_zero(x))); }
vec4 op_minimum(vec4 a, vec4 b) { return mix(a, b, either(op_less(b, a), is_nan(b))); }
vec4 op_maximum(vec4 a, vec4 b) { return mix(a, b, either(op_less(a, b), is_nan(b))); }
ivec4 op_absolute(ivec4 x) { return abs(x); }
ivec4 op_sign(ivec4 x) { return sign(x); }
ivec4 op_minimum(ivec4 a, ivec4 b) { return min(a, b); }
ivec4 op_maximum(ivec4 a, ivec4 b) { return max(a, b); }

// From 2^23 on every float is whole, and infinity and NaN pass through with them.
vec4 op_floor(vec4 x) { return mix(x, floor(x), size_below(x, 8388608.0)); }
vec4 op_ceil(vec4 x) { return mix(x, ceil(x), size_below(x, 8388608.0)); }

// Halves go to the even side. roundEven takes them away from zero on lavapipe 22.3 with 16 lanes.
vec4 op_round(vec4 x) {
    vec4 size = size_up_to(x, 8388608.0), whole = floor(size), rest = size - whole;
    bvec4 odd = bvec4(ivec4(whole) & 1);
    bvec4 up = either(greaterThan(rest, vec4(0.5)), both(equal(rest, vec4(0.5)), odd));
    return mix(x, with_sign_of(x, whole + vec4(up)), size_below(x, 8388608.0));
}

// GLSL leaves negative operands and a zero divisor undefined. Here a zero divisor gives zero.
ivec4 op_quotient(ivec4 a, ivec4 b) {
    ivec4 size = ivec4(uvec4(abs(a)) / max(uvec4(abs(b)), 1u));
    return size * sign(a) * sign(b);
}

ivec4 op_fmod(ivec4 a, ivec4 b) { return ivec4(uvec4(abs(a)) % max(uvec4(abs(b)), 1u)) * sign(a); }

ivec4 op_remainder(ivec4 a, ivec4 b) {
    ivec4 r = op_fmod(a, b);
    return mix(r, r + b, lessThan(sign(r) * sign(b), ivec4(0)));
}

// A finite |x| is digits_of(x) * 2^(exponent_of(x) - 150).
uvec4 exponent_of(vec4 x) { return max(magnitude_bits(x) >> 23, 1u); }
uvec4 digits_of(vec4 x) { return magnitude_bits(x) - (exponent_of(x) - 1u << 23); }

// Long division of the digits, eight bits a step: a - b * trunc(a / b) loses them all for large a.
vec4 op_fmod(vec4 a, vec4 b) {
    uvec4 divisor = max(digits_of(b), 1u), rest = digits_of(a) % divisor;
    uvec4 places = exponent_of(a) - min(exponent_of(a), exponent_of(b));
    while (any(notEqual(places, uvec4(0)))) {
        uvec4 shift = min(places, 8u);
        rest = (rest << shift) % divisor;
        places -= shift;
    }
    PRECISE vec4 size = pin(vec4(rest) * (1.0 / 8388608.0)) * uintBitsToFloat(exponent_of(b) << 23);
    vec4 r = mix(with_sign_of(a, size), a, lessThan(magnitude_bits(a), magnitude_bits(b)));
    return mix(vec4(NAN), r, both(is_finite(a), not(either(is_zero(b), is_nan(b)))));
}

vec4 op_remainder(vec4 a, vec4 b) {
    vec4 r = op_fmod(a, b);
    bvec4 opposed = both(notEqual(sign_bit(r), sign_bit(b)), not(is_zero(r)));
    return keep_nan(r, with_sign_of(b, mix(r, op_add(r, b), opposed)));
}

vec4 op_erf(vec4 x) {
    vec4 size = size_up_to(x, 0.5), s = size * size;
    // Near zero 1 - erfc cancels, so the Taylor series stands in.
    vec4 series = 1.12837917 * size * (1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0 + s * (1.0 / 216.0 - s / 1320.0)))));
    return keep_nan(x, with_sign_of(x, mix(1.0 - erfc_of_size(x), series, size_below(x, 0.5))));
}

// The factor x / (u - 1) undoes the rounding of u = 1 + x.
vec4 op_log1p(vec4 x) {
    PRECISE vec4 u = pin(1.0 + x), back = pin(u - 1.0);
    vec4 factor = mix(vec4(1), op_divide(x, back), size_below(x, 16777216.0));
    return mix(op_log(u) * factor, x, is_zero(back));
}

vec4 op_expm1(vec4 x) {
    vec4 near = with_sign_of(x, size_up_to(x, 0.5)), series = vec4(1);
    UNROLL for (int n = 9; n > 1; n--) series = 1.0 + series * near * (1.0 / float(n));
    return mix(op_exp(x) - 1.0, near * series, size_below(x, 0.5));
}

vec4 op_softplus(vec4 x) { return op_relu(x) + op_log1p(decay(x)); }

// 32 bits of 1 / (2 pi), from the one worth 2^(31 - place) on.
uvec4 turn_bits(uvec4 place) {
    const uint WORDS[7] = {0u, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u, 0x4F10E410u};
    uvec4 high = uvec4(0), low = uvec4(0), shift = place & 31u;
    UNROLL for (uint word = 0; word < 6u; word++) {  // an array that is indexed would live in memory
        bvec4 here = equal(place >> 5, uvec4(word));
        high = mix(high, uvec4(WORDS[word]), here);
        low = mix(low, uvec4(WORDS[word + 1u]), here);
    }
    return high << shift | low >> 1 >> 31u - shift;
}

// sin(|x| + quarters * pi / 2). Vulkan holds its own sin only to 2^-11, and only within one turn,
// so the fraction of a turn is found in 64-bit fixed point (Payne and Hanek), and a series follows.
vec4 sine_of_size(vec4 x, uvec4 quarters) {
    uvec4 place = max(exponent_of(x), 126u) - 118u, high, low;
    umulExtended(digits_of(x), turn_bits(place + 32u), high, low);
    high += digits_of(x) * turn_bits(place);
    bvec4 small = size_below(x, 0.5);
    uvec4 quadrant = mix(high + 0x20000000u >> 30, uvec4(0), small);
    vec4 rest = vec4(ivec4(high - (quadrant << 30))) + vec4(low >> 8) * (1.0 / 16777216.0);
    vec4 r = mix(rest * (6.28318531 / 4294967296.0), size_up_to(x, 0.5), small), s = r * r;
    vec4 sine = r * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0)))));
    vec4 cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0))));
    quadrant += quarters;
    vec4 y = mix(sine, cosine, bvec4(quadrant & 1u));
    return mix(vec4(NAN), mix(y, -y, bvec4(quadrant & 2u)), is_finite(x));
}

vec4 op_sin(vec4 x) {
    vec4 y = sine_of_size(x, uvec4(0));
    return mix(y, op_negative(y), sign_bit(x));
}

vec4 op_cos(vec4 x) { return sine_of_size(x, uvec4(1)); }

vec4 op_tan(vec4 x) { return keep_nan(op_sin(x), op_divide(op_sin(x), op_cos(x))); }

vec4 op_arctan2(vec4 y, vec4 x) {
    uvec4 low = min(magnitude_bits(x), magnitude_bits(y)), high = max(magnitude_bits(x), magnitude_bits(y));
    // The bits of denormals, which a device may flush, are in the same ratio as their values.
    bvec4 tiny = lessThan(high, uvec4(0x00800000u)), endless = equal(high, uvec4(0x7F800000u));
    vec4 t = op_divide(mix(uintBitsToFloat(low), vec4(low), tiny), mix(uintBitsToFloat(high), vec4(max(high, 1u)), tiny));
    t = mix(t, vec4(equal(low, high)), endless);
    // Past tan(pi / 8) the angle is measured from pi / 4, which keeps the series short.
    bvec4 far = greaterThan(t, vec4(0.41421356));
    t = mix(t, (t - 1.0) / (t + 1.0), far);
    vec4 series = vec4(0);
    UNROLL for (int n = 19; n > 0; n -= 2) series = 1.0 / float(n) - series * (t * t);
    vec4 angle = t * series + mix(vec4(0), vec4(0.78539816), far);
    angle = mix(angle, 1.57079633 - angle, greaterThan(magnitude_bits(y), magnitude_bits(x)));
    return keep_nan(x, keep_nan(y, with_sign_of(y, mix(angle, 3.14159265 - angle, sign_bit(x)))));
}

// sqrt(1 - x^2), without the cancellation near 1.
vec4 other_leg(vec4 x) { return op_sqrt(op_multiply(op_subtract(vec4(1), x), op_add(vec4(1), x))); }
vec4 op_arctan(vec4 x) { return op_arctan2(x, vec4(1)); }
vec4 op_arcsin(vec4 x) { return op_arctan2(x, other_leg(x)); }
vec4 op_arccos(vec4 x) { return op_arctan2(other_leg(x), x); }

// exp(|x|) / 2, which is finite a little further than exp.
vec4 half_exp(vec4 x) {
    vec4 root = op_exp(0.5 * op_absolute(x));
    return op_multiply(op_multiply(vec4(0.5), root), root);
}

vec4 op_cosh(vec4 x) { return half_exp(x) + 0.5 * decay(x); }

vec4 op_sinh(vec4 x) {
    vec4 e = op_expm1(size_up_to(x, 16.0));
    return with_sign_of(x, mix(half_exp(x), 0.5 * (e + e / (e + 1.0)), size_below(x, 16.0)));
}

vec4 op_arcsinh(vec4 x) {
    vec4 s = size_up_to(x, 4096.0), near = op_log1p(s + s * s / (1.0 + sqrt(1.0 + s * s)));
    return with_sign_of(x, mix(log_of_size(x) + 0.69314718, near, size_below(x, 4096.0)));
}

vec4 op_arccosh(vec4 x) {
    vec4 t = op_subtract(size_up_to(x, 4096.0), vec4(1)), near = op_log1p(t + op_sqrt(t * (t + 2.0)));
    vec4 r = mix(log_of_size(x) + 0.69314718, near, size_below(x, 4096.0));
    return mix(r, vec4(NAN), either(sign_bit(x), size_below(x, 1.0)));
}

vec4 op_arctanh(vec4 x) {
    vec4 s = size_up_to(x, 2.0);
    return with_sign_of(x, 0.5 * op_log1p(op_divide(2.0 * s, op_subtract(vec4(1), s))));
}

vec4 op_rsqrt(vec4 x) { return op_divide(vec4(1), op_sqrt(x)); }
vec4 op_log10(vec4 x) { return op_log(x) * 0.43429448; }

// A power of two gives its exponent exactly.
vec4 op_log2(vec4 x) {
    ivec4 exponent = (ivec4(magnitude_bits(x)) - 0x3F3504F3) >> 23;
    vec4 r = vec4(exponent) + 1.44269504 * log_of_size(intBitsToFloat(ivec4(magnitude_bits(x)) - (exponent << 23)));
    return mix(op_log(x), r, both(is_finite(x), op_less(vec4(0), x)));
}

vec4 op_trunc(vec4 x) { return with_sign_of(x, op_floor(op_absolute(x))); }

// As in Python, it goes by the exact remainder, and not by the rounded quotient.
vec4 op_floor_divide(vec4 a, vec4 b) {
    vec4 r = op_fmod(a, b);
    bvec4 opposed = both(notEqual(sign_bit(r), sign_bit(b)), not(is_zero(r)));
    vec4 whole = op_round(op_divide(op_subtract(a, r), b)) - vec4(opposed);
    return mix(keep_nan(r, whole), op_divide(a, b), is_zero(b));
}

ivec4 op_floor_divide(ivec4 a, ivec4 b) {
    return op_quotient(a, b) - ivec4(lessThan(sign(op_fmod(a, b)) * sign(b), ivec4(0)));
}

#define op_clip(x, low, high) op_minimum(op_maximum(x, low), high)
vec4 op_leaky_relu(vec4 x, vec4 slope) { return mix(op_multiply(x, slope), x, op_less(vec4(0), x)); }
ivec4 op_bitwise_and(ivec4 a, ivec4 b) { return a & b; }
ivec4 op_bitwise_or(ivec4 a, ivec4 b) { return a | b; }
ivec4 op_bitwise_xor(ivec4 a, ivec4 b) { return a ^ b; }
#define op_isinf(x) is_infinite(vec4(x))
#define op_isfinite(x) is_finite(vec4(x))
