// What the kernels of scatter_add share. A sum is held as the bits of four floats, or of four
// integers if y is int32. An invocation sums a vec4 of a row of y. With EACH, every element of a row
// has indices of its own, and the invocation sums one element at a time.
// The kernel binds x, values and y. An absent x counts as zeros, and absent values as ones.
layout(constant_id = 13) const bool EACH = false;
const uint SPAN = EACH ? 1u : 4u;  // the elements that are summed together

// This indexes a binding [lines, 1, positions, width], which all columns of the grid share.
#define SHARED_AT(NAME, position, at) \
    (cell.x * push.NAME##_step0 + (position) * push.NAME##_step2 + (at) * push.NAME##_step)
// This loads the bits of the SPAN elements from `at` on, which lie at `i` in the binding.
#define SPAN_BITS(NAME, i, at) (EACH ? uvec4(NAME##_bits(i)) : NAME##_bits4(i, push.NAME##_step, end - (at)))

uvec4 plus(uvec4 sum, uvec4 bits, uint type) {
    if (y_type == INT32) return sum + bits;
    return floatBitsToUint(uintBitsToFloat(sum) + as_floats(bits, type));
}

uvec4 first_term(uint at) {
    return x_present ? plus(uvec4(0), SPAN_BITS(x, AT(x, at), at), x_type) : uvec4(0);
}

uvec4 plus_value(uvec4 sum, uint position, uint at) {
    if (!values_present) return plus(sum, uvec4(1), INT32);
    return plus(sum, SPAN_BITS(values, SHARED_AT(values, position, at), at), values_type);
}

void store_sum(uint at, uvec4 sum) {
    uvec4 bits = y_type == INT32 ? sum : as_bits(uintBitsToFloat(sum), y_type);
    if (EACH) y_put(AT(y, at), bits.x);
    else y_put4(AT(y, at), push.y_step, end - at, bits);
}
