// Loads of eight neighbouring elements, from an index that is a multiple of 8.

// Eight 16-bit elements as they are stored, in one 16-byte load.
#define VEC8_BITS(NAME, i) words_of(NAME##_quads[(push.NAME##_offset + (i)) >> 3])

// Converts four 16-bit elements, packed in two words, to float.
vec4 widened(uvec2 words, uint type) {
    if (type == FLOAT16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
    return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xFFFF0000u, words.y << 16, words.y & 0xFFFF0000u));
}

mat2x4 widened(uvec4 words, uint type) { return mat2x4(widened(words.xy, type), widened(words.zw, type)); }

// Eight elements of any floating type, converted to float.
#define VEC8_FLOATS(NAME, i) \
    (NAME##_narrow ? widened(VEC8_BITS(NAME, i), NAME##_type) : mat2x4(NAME##_load4(i, 1u, 4u), NAME##_load4((i) + 4u, 1u, 4u)))
