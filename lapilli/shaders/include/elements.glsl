// Loads and stores of every element type, on buffers of 32-bit words.
//
// INPUT(binding, x), OUTPUT(binding, x) and INOUT(binding, x) declare a binding and its functions:
//   x_load(i), x_store(i, value)                  one element, converted from or to float
//   x_load4(i, step, n), x_store4(i, step, n, v)  the first n of 4 elements, `step` apart
//   x_int, x_int4, x_bits, x_bits4, x_put, x_put4 the same as integers, and as raw bits
//   x_present, x_type                             constants, so that unused paths compile away
// Indices count elements from push.x_offset. The four elements lie along the last axis of the view that
// the lowering bound, from a multiple of 4. Where they are contiguous and aligned they are a "quad",
// and move as one vector.

const uint FLOAT32 = 1, FLOAT16 = 2, BFLOAT16 = 3, INT32 = 4, BOOL = 5;
const uint STRIDED = 0, QUADS = 1, REPEATED = 2;  // a binding's last axis: any, aligned vec4s, or broadcast

// Rounds to nearest even in integers: how packHalf2x16 rounds is the driver's choice.
uvec4 float16_bits(vec4 v) {
    uvec4 size = magnitude_bits(v);
    uvec4 normal = min((size - 0x37FFF001u + (size >> 13 & 1u)) >> 13, 0x7C00u);
    uvec4 digits = size & 0x7FFFFFu | 0x800000u;
    uvec4 shift = 126u - clamp(size >> 23, 101u, 112u);
    uvec4 tiny = (digits + (uvec4(1) << shift - 1u) - 1u + (digits >> shift & 1u)) >> shift;
    uvec4 bits = mix(normal, tiny, lessThan(size, uvec4(0x38800000u)));
    return mix(bits, uvec4(0x7E00u), is_nan(v)) | floatBitsToUint(v) >> 16 & 0x8000u;
}

uvec4 bfloat16_bits(vec4 v) {
    uvec4 bits = floatBitsToUint(v);
    return mix((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16, uvec4(0x7FC0u), is_nan(v));
}

// Truncates and saturates, and takes NaN to zero; GLSL leaves the last two undefined.
ivec4 truncated(vec4 v) {
    ivec4 edge = mix(ivec4(0x7FFFFFFF), ivec4(0x80000000), lessThan(floatBitsToInt(v), ivec4(0)));
    ivec4 whole = mix(edge, ivec4(v), lessThan(magnitude_bits(v), uvec4(0x4F000000u)));
    return mix(whole, ivec4(0), is_nan(v));
}

// These convert between floats or integers and the bits of four elements of a type.
vec4 as_floats(uvec4 bits, uint type) {
    if (type == FLOAT16) {
        return vec4(unpackHalf2x16(bits.x | bits.y << 16), unpackHalf2x16(bits.z | bits.w << 16));
    }
    if (type >= INT32) return vec4(ivec4(bits));
    return uintBitsToFloat(type == BFLOAT16 ? bits << 16 : bits);
}

uvec4 as_bits(vec4 v, uint type) {
    if (type == FLOAT16) return float16_bits(v);
    if (type == BFLOAT16) return bfloat16_bits(v);
    if (type == INT32) return uvec4(truncated(v));
    if (type == BOOL) return uvec4(notEqual(magnitude_bits(v), uvec4(0)));
    return floatBitsToUint(v);
}

uvec4 as_bits(ivec4 v, uint type) {
    if (type == BOOL) return uvec4(notEqual(v, ivec4(0)));
    return type == INT32 ? uvec4(v) : as_bits(vec4(v), type);
}

uvec4 as_bits(bvec4 v, uint type) { return as_bits(ivec4(v), type); }
vec4 rounded(vec4 v, uint type) { return as_floats(as_bits(v, type), type); }

// PAIR and QUAD are the types that load 8 and 16 bytes, and `words_of` and `joined` convert them.
#ifdef WIDE_ACCESS
#define PAIR uint64_t
#define QUAD u64vec2
uvec2 words_of(PAIR p) { return unpackUint2x32(p); }
uvec4 words_of(QUAD q) { return uvec4(unpackUint2x32(q.x), unpackUint2x32(q.y)); }
PAIR joined(uvec2 w) { return packUint2x32(w); }
QUAD joined(uvec4 w) { return QUAD(packUint2x32(w.xy), packUint2x32(w.zw)); }
#else
#define PAIR uvec2
#define QUAD uvec4
#define words_of(x) (x)
#define joined(x) (x)
#endif

#define READABLE(SLOT, NAME, access)                                                                     \
    layout(constant_id = SLOT) const uint NAME##_form = FLOAT32;                                         \
    const uint NAME##_type = NAME##_form & 15u, NAME##_pattern = NAME##_form >> 4;                       \
    const bool NAME##_present = NAME##_form != 0u, NAME##_narrow = NAME##_type - FLOAT16 < 2u;           \
    layout(binding = SLOT) access buffer NAME##_Words { uint NAME##_words[]; };                          \
    layout(binding = SLOT) access buffer NAME##_Pairs { PAIR NAME##_pairs[]; };                          \
    layout(binding = SLOT) access buffer NAME##_Quads { QUAD NAME##_quads[]; };                          \
    uint NAME##_bits(uint i) {                                                                           \
        i += push.NAME##_offset;                                                                         \
        if (NAME##_narrow) return NAME##_words[i >> 1] >> (i & 1u) * 16u & 0xFFFFu;                      \
        if (NAME##_type == BOOL) return min(NAME##_words[i >> 2] >> (i & 3u) * 8u & 0xFFu, 1u);          \
        return NAME##_words[i];                                                                          \
    }                                                                                                    \
    uvec4 NAME##_bits4(uint i, uint step, uint n) {                                                      \
        uvec4 bits = uvec4(0);                                                                           \
        if (NAME##_pattern == STRIDED) {                                                                 \
            UNROLL for (uint j = 0; j < 4; j++) if (j < n) bits[j] = NAME##_bits(i + j * step);          \
        } else if (n > 0u) {                                                                             \
            uint q = (i + push.NAME##_offset) >> 2;                                                      \
            if (NAME##_pattern == REPEATED) bits = uvec4(first(n)) * NAME##_bits(i);                     \
            else if (NAME##_narrow) bits = words_of(NAME##_pairs[q]).xxyy >> uvec4(0, 16, 0, 16) & 0xFFFFu; \
            else if (NAME##_type == BOOL) bits = min(uvec4(NAME##_words[q]) >> uvec4(0, 8, 16, 24) & 0xFFu, 1u); \
            else bits = words_of(NAME##_quads[q]);                                                       \
        }                                                                                                \
        return bits;                                                                                     \
    }                                                                                                    \
    float NAME##_load(uint i) { return as_floats(uvec4(NAME##_bits(i)), NAME##_type).x; }                \
    vec4 NAME##_load4(uint i, uint step, uint n) { return as_floats(NAME##_bits4(i, step, n), NAME##_type); } \
    int NAME##_int(uint i) { return int(NAME##_bits(i)); }                                               \
    ivec4 NAME##_int4(uint i, uint step, uint n) { return ivec4(NAME##_bits4(i, step, n)); }

// A lone 16-bit or bool element shares its word with neighbours that other invocations write, so
// it is cleared and set atomically. The result does not depend on their order.
#define PUT_PART(NAME, word, shift, mask, bits)                                                          \
    { atomicAnd(NAME##_words[word], ~(mask << (shift))); atomicOr(NAME##_words[word], bits << (shift)); }
#ifdef STORAGE16
#define HALVES(SLOT, NAME) layout(binding = SLOT) buffer NAME##_Halves { uint16_t NAME##_halves[]; };
#define PUT_HALF(NAME, i, bits) { NAME##_halves[i] = uint16_t(bits); }
#else
#define HALVES(SLOT, NAME)
#define PUT_HALF(NAME, i, bits) PUT_PART(NAME, i >> 1, (i & 1u) * 16u, 0xFFFFu, bits)
#endif

#define WRITABLE(SLOT, NAME)                                                                             \
    READABLE(SLOT, NAME, )                                                                               \
    HALVES(SLOT, NAME)                                                                                   \
    void NAME##_put(uint i, uint bits) {                                                                 \
        i += push.NAME##_offset;                                                                         \
        if (NAME##_narrow) PUT_HALF(NAME, i, bits)                                                       \
        else if (NAME##_type == BOOL) PUT_PART(NAME, i >> 2, (i & 3u) * 8u, 0xFFu, bits)                 \
        else NAME##_words[i] = bits;                                                                     \
    }                                                                                                    \
    void NAME##_put4(uint i, uint step, uint n, uvec4 bits) {                                            \
        if (NAME##_pattern != QUADS) {                                                                   \
            UNROLL for (uint j = 0; j < 4; j++) if (j < n) NAME##_put(i + j * step, bits[j]);            \
        } else if (n > 0u) {                                                                             \
            uint q = (i + push.NAME##_offset) >> 2;                                                      \
            if (NAME##_narrow) NAME##_pairs[q] = joined(bits.xz | bits.yw << 16);                        \
            else if (NAME##_type == BOOL) NAME##_words[q] = bits.x | bits.y << 8 | bits.z << 16 | bits.w << 24; \
            else NAME##_quads[q] = joined(bits);                                                         \
        }                                                                                                \
    }                                                                                                    \
    void NAME##_store(uint i, float v) { NAME##_put(i, as_bits(vec4(v), NAME##_type).x); }               \
    void NAME##_store4(uint i, uint step, uint n, vec4 v) { NAME##_put4(i, step, n, as_bits(v, NAME##_type)); }

#define INPUT(SLOT, NAME) READABLE(SLOT, NAME, readonly)
#define OUTPUT(SLOT, NAME) WRITABLE(SLOT, NAME)
#define INOUT(SLOT, NAME) WRITABLE(SLOT, NAME)
