// 16-byte loads of 16-bit elements, from a place that is a multiple of 8.
#define OCTET_AT(NAME, octet) words_of(NAME##_quads[octet])
#define OCTET(NAME, i) OCTET_AT(NAME, (push.NAME##_offset + (i)) >> 3)

// Four 16-bit elements, from the two words that hold them.
vec4 widened(uvec2 words, uint type) {
    if (type == FLOAT16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
    return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xFFFF0000u, words.y << 16, words.y & 0xFFFF0000u));
}

mat2x4 widened(uvec4 words, uint type) { return mat2x4(widened(words.xy, type), widened(words.zw, type)); }

// Eight elements of any floating type.
#define EIGHT(NAME, i) \
    (NAME##_narrow ? widened(OCTET(NAME, i), NAME##_type) : mat2x4(NAME##_load4(i, 1u, 4u), NAME##_load4((i) + 4u, 1u, 4u)))
