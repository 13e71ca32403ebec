// Decodes ggml's block formats, for every kernel that reads a quantised weight.
//
// A weight is scale * quant + offset, and its quant is decoded to one byte. A group is 32 neighbouring
// weights of a row, and a block has one group or eight. A kernel decodes a run at a time: 4 * RUN_WORDS
// weights that start at `within` in their group, which is a multiple of that length.
//
// A row is stored as planes: some fields of all its blocks, then the next fields of all its blocks.
// ops/quantized/formats.py declares the fields, under ggml's names. Here a constant such as Q6_K_QH
// is the number of words of a block that come before that field, in the order of the planes.
const uint DENSE = 0, Q4_0 = 1, Q4_1 = 2, Q5_0 = 3, Q5_1 = 4, Q8_0 = 5, IQ4_NL = 6;
const uint Q2_K = 7, Q3_K = 8, Q4_K = 9, Q5_K = 10, Q6_K = 11, IQ4_XS = 12, Q4_F32 = 13, Q8_F32 = 14;
const uint MXFP4 = 15, IQ1_S = 16, IQ1_M = 17, IQ2_XXS = 18, IQ2_XS = 19, IQ2_S = 20, IQ3_XXS = 21, IQ3_S = 22;
layout(constant_id = 40) const uint FORMAT = 0;
layout(constant_id = 41) const uint RUN_WORDS = 4;  // 1, 2 or 4

// Whether any of the kernel's weights has this format. It is a constant, so that a driver drops the
// other formats before it inlines anything.
#if !defined(USES)
#define USES(code) (FORMAT == code)
#endif
#define IS(code) (USES(code) && row.format == code)

// Whether each half of a group has a scale of its own.
#define HAS_TWO_SCALES(code) (code == Q2_K || code == Q3_K || code == Q6_K || code == IQ1_M || code == IQ2_XS || code == IQ2_S)
const bool TWO_SCALES = HAS_TWO_SCALES(FORMAT);

// These formats' quants are signed bytes, and they have no offset.
bool has_signed_quants(uint format) {
    return format == Q8_0 || format == Q8_F32 || format == IQ4_NL || format == IQ4_XS || format >= MXFP4;
}

struct Row {
    uint weight;  // which of the kernel's weights the row belongs to
    uint format;
    uint start;   // its first word
    uint groups;  // its length / 32
};

// The kernel defines these two loads, by WEIGHT_WORDS if it has one weight. The second loads RUN_WORDS
// words from i + word on. Only `word` may depend on the place in the group.
uint weight_word(uint weight, uint i);
uvec4 weight_run(uint weight, uint i, uint word);
#define RUN_OF(NAME, i)                                                            \
    (RUN_WORDS == 4u   ? words_of(NAME##_quads[(push.NAME##_offset + i) >> 2])      \
     : RUN_WORDS == 2u ? words_of(NAME##_pairs[(push.NAME##_offset + i) >> 1]).xyxy \
                       : uvec4(NAME##_words[push.NAME##_offset + i]))
#define WEIGHT_WORDS(NAME)                                                                 \
    uint weight_word(uint weight, uint i) { return NAME##_words[push.NAME##_offset + i]; } \
    uvec4 weight_run(uint weight, uint i, uint word) { return RUN_OF(NAME, i + word); }

const uint EACH_BYTE = 0x01010101u;

// These read from `row`: word i, and an element of the bytes or the float16s that start there.
#define WORD(i) weight_word(row.weight, row.start + (i))
#define FOUR_WORDS(i) uvec4(WORD(i), WORD((i) + 1u), WORD((i) + 2u), WORD((i) + 3u))
#define BYTE(i, index) ((WORD((i) + (index) / 4u) >> ((index) % 4u * 8u)) & 0xFFu)
#define HALF(i, index) unpackHalf2x16(WORD((i) + (index) / 2u) >> ((index) % 2u * 16u)).x
// This takes `count` bits, from bit `shift` on, of each byte of the run at i + word.
#define BITS(i, word, shift, count) \
    ((weight_run(row.weight, row.start + (i), word) >> (shift)) & (EACH_BYTE * ((1u << count) - 1u)))
// These give the first word of the plane that begins with a field, for blocks of 32 and of 256.
#define PLANE_32(field) (field * row.groups)
#define PLANE_256(field) (field % 8u == 0u ? field / 8u * row.groups : row.groups / 8u * field)

// Q4_0, Q4_1, IQ4_NL and Q4_F32 have the planes qs and d, where Q4_1's d is followed by m.
// Q5_0 and Q5_1 have a plane qh between those two. Q8_0 and Q8_F32 have a byte of qs for each weight.
const uint Q4_D = 4, Q5_QH = 4, Q5_D = 5, Q8_D = 8;

// The low nibbles of a group's 16 bytes are its first 16 quants, and the high nibbles the rest.
uvec4 nibbles(Row row, uint group, uint within) {
    uint word = within / 4u;
    return BITS(4u * group, word % 4u, word / 4u * 4u, 4);
}

uvec4 q5_quants(Row row, uint group, uint within) {
    uvec4 low = nibbles(row, group, within);
    uvec4 qh = (uvec4(WORD(PLANE_32(Q5_QH) + group) >> within) >> uvec4(0, 4, 8, 12)) & 15u;
    return low | ((qh * 0x02040810u) & 0x10101010u);  // the product moves each of four bits to its own byte
}

// Looks up each nibble among IQ4's 16 levels. A tree of selections by the nibble's bits does four
// bytes at once, and needs no table in memory.
uvec4 iq4_levels(uvec4 indices) {
    const uint LEVELS[16] = {0x81, 0x98, 0xAD, 0xBF, 0xCF, 0xDD, 0xEA, 0xF6, 1, 13, 25, 38, 53, 69, 89, 113};
    uvec4 candidates[16];
    UNROLL for (uint i = 0; i < 16u; i++) candidates[i] = uvec4(EACH_BYTE * LEVELS[i]);
    // These are four rounds of 8, 4, 2 and 1 selections, as one loop. Round `bit` starts at
    // i = 16 - (16 >> bit), and halves the candidates: by that bit, it keeps one of each `pair`.
    // `set` is 0 or 1 in each byte, and 255 times that is a mask of whole bytes.
    UNROLL for (uint i = 0; i < 15u; i++) {
        uint bit = i < 8u ? 0u : i < 12u ? 1u : i < 14u ? 2u : 3u, pair = i - (16u - (16u >> bit));
        uvec4 set = (indices >> bit) & EACH_BYTE, takes_odd = (set << 8) - set;
        candidates[pair] = (candidates[2u * pair] & ~takes_odd) | (candidates[2u * pair + 1u] & takes_odd);
    }
    return candidates[0];
}

// Returns 2 in each byte whose code, of 3 bits, is 7.
uvec4 two_where_seven(uvec4 codes) { return ((codes + EACH_BYTE) >> 2) & (2u * EACH_BYTE); }

// MXFP4 has the planes qs and e. A nibble is a sign and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and its
// quant is twice that. So the scale is half of 2^(e - 127).
const uint MXFP4_E = 4;

uvec4 mxfp4_quants(uvec4 stored) {
    uvec4 codes = stored & (7u * EACH_BYTE), from_four = (stored >> 2) & EACH_BYTE;
    uvec4 magnitudes = codes + (codes & ((from_four << 2) - from_four)) + two_where_seven(codes);
    // Negating the low 7 bits alone keeps the carry of a minus zero inside its byte.
    uvec4 negative = (stored >> 3) & EACH_BYTE, sign_bits = negative << 7;
    return ((magnitudes ^ (sign_bits - negative)) + negative) ^ sign_bits;
}

float mxfp4_scale(Row row, uint group) {
    uint e = BYTE(PLANE_32(MXFP4_E), group);
    return uintBitsToFloat(e < 2u ? 0x00200000u << (e & 1u) : (e - 1u) << 23);
}

// In a block of 256, `part` is which of its 8 groups is meant, and `sixteen` which 16 weights.

// Q2_K has the planes qs, scales and {d, dmin}. A byte of scales holds a scale and a minimum.
const uint Q2_K_SCALES = 16, Q2_K_D = 20;

uvec4 q2_k_quants(Row row, uint group, uint word) { return BITS(8u * (group / 4u), word, group % 4u * 2u, 2); }

vec2 q2_k_scale(Row row, uint block, uint sixteen) {
    uint scales = BYTE(PLANE_256(Q2_K_SCALES) + 4u * block, sixteen);
    vec2 d_and_dmin = unpackHalf2x16(WORD(PLANE_256(Q2_K_D) + block));
    return d_and_dmin * vec2(scales & 15u, -float(scales >> 4));
}

// Q3_K has the planes {hmask, qs}, scales and d. Two words of scales hold low nibbles, and one the high bits.
// The first plane ends where the scales begin, so Q3_K_SCALES is also its words for each block.
const uint Q3_K_QS = 8, Q3_K_SCALES = 24, Q3_K_D = 27;

uvec4 q3_k_quants(Row row, uint block, uint part, uint word) {
    uint hmask = Q3_K_SCALES * block, qs = hmask + Q3_K_QS;
    return BITS(qs + part / 4u * 8u, word, part % 4u * 2u, 2) | (BITS(hmask, word, part, 1) << 2);
}

vec2 q3_k_scale(Row row, uint block, uint sixteen) {
    uint scales = PLANE_256(Q3_K_SCALES) + 3u * block;
    uint low = (BYTE(scales, sixteen % 8u) >> (sixteen / 8u * 4u)) & 15u;
    uint high = (BYTE(scales + 2u, sixteen % 4u) >> (sixteen / 4u * 2u)) & 3u;
    return HALF(PLANE_256(Q3_K_D), block) * (float(low | (high << 4)) - 32.0) * vec2(1, -4);
}

// Q4_K and Q5_K keep their blocks whole: d, dmin, scales, Q5_K's qh, and qs.
const uint Q4_K_QS = 4, Q4_K_WORDS = 36, Q5_K_QH = 4, Q5_K_QS = 12, Q5_K_WORDS = 44;

uvec4 q4_k_quants(Row row, uint qs, uint part, uint word) { return BITS(qs + part / 2u * 8u, word, part % 2u * 4u, 4); }

uvec4 q5_k_quants(Row row, uint block, uint part, uint word) {
    uint start = Q5_K_WORDS * block;
    return q4_k_quants(row, start + Q5_K_QS, part, word) | (BITS(start + Q5_K_QH, word, part, 1) << 4);
}

// Each group has a scale and a minimum of 6 bits. The first four groups' are the low bits of two words.
// The others' take their low nibbles from the third word, and their high bits from the first two.
vec2 q4_k_scale(Row row, uint start, uint part) {
#if defined(VECTOR_HEADERS)  // not every compiler merges the four loads
    uvec4 header = RUN_WORDS == 4u ? weight_run(row.weight, row.start + start, 0u) : FOUR_WORDS(start);
#else
    uvec4 header = FOUR_WORDS(start);
#endif
    uint d_and_dmin = header.x;
    uvec3 scales = header.yzw >> (part % 4u * 8u);
    uvec2 later = (uvec2(scales.z, scales.z >> 4) & 15u) | ((scales.xy >> 2) & 48u);
    uvec2 scale_and_minimum = mix(later, scales.xy & 63u, bvec2(part < 4u));
    return unpackHalf2x16(d_and_dmin) * vec2(scale_and_minimum) * vec2(1, -1);
}

// Q6_K has the planes {ql, qh, scales} and d.
// The first plane ends where d begins, so Q6_K_D is also its words for each block.
const uint Q6_K_QH = 32, Q6_K_SCALES = 48, Q6_K_D = 52;

uvec4 q6_k_quants(Row row, uint block, uint part, uint word) {
    uint ql = Q6_K_D * block, qh = ql + Q6_K_QH;
    uvec4 low = BITS(ql + part / 4u * 16u + part % 2u * 8u, word, part / 2u % 2u * 4u, 4);
    return low | (BITS(qh + part / 4u * 8u, word, part % 4u * 2u, 2) << 4);
}

vec2 q6_k_scale(Row row, uint block, uint sixteen) {
    float d = HALF(PLANE_256(Q6_K_D), block);
    int scale = int(BYTE(Q6_K_D * block + Q6_K_SCALES, sixteen) << 24) >> 24;
    return d * float(scale) * vec2(1, -32);
}

// IQ4_XS has the planes qs and {d, scales_h, scales_l}.
const uint IQ4_XS_D = 32;

float iq4_xs_scale(Row row, uint block, uint part) {
    uint start = PLANE_256(IQ4_XS_D) + 2u * block, d_and_scales_h = WORD(start), scales_l = WORD(start + 1u);
    uint low = (scales_l >> (4u * part)) & 15u, high = (d_and_scales_h >> (16u + 2u * part)) & 3u;
    return unpackHalf2x16(d_and_scales_h).x * (float(low | (high << 4)) - 32.0);
}

// Every invocation of a kernel calls load_code_books first, since it may hold a barrier. The IQ formats
// are compiled only where they are used, because their tables would slow every pipeline's creation.
#ifdef CODE_BOOKS
#include "quantized/code_books.glsl"
#else
void load_code_books() {}
#endif

// Returns a run's quants, four in each of the first RUN_WORDS words.
uvec4 load_quants(Row row, uint group, uint within) {
    uint word = within / 4u, block = group / 8u, part = group % 8u;
    if (IS(Q8_0) || IS(Q8_F32)) return BITS(8u * group, word, 0u, 8);
    if (IS(Q5_0) || IS(Q5_1)) return q5_quants(row, group, within);
    if (IS(Q2_K)) return q2_k_quants(row, group, word);
    if (IS(Q3_K)) return q3_k_quants(row, block, part, word);
    if (IS(Q4_K)) return q4_k_quants(row, Q4_K_WORDS * block + Q4_K_QS, part, word);
    if (IS(Q5_K)) return q5_k_quants(row, block, part, word);
    if (IS(Q6_K)) return q6_k_quants(row, block, part, word);
    if (IS(IQ4_NL) || IS(IQ4_XS)) return iq4_levels(nibbles(row, group, within));
    if (IS(MXFP4)) return mxfp4_quants(nibbles(row, group, within));
#ifdef CODE_BOOKS
    if (row.format >= IQ1_S) return code_book_quants(row, group, within);
#endif
    return nibbles(row, group, within);
}

// Returns a run's scale in x, and its offset in y.
vec2 load_scale_and_offset(Row row, uint group, uint within) {
    uint block = group / 8u, part = group % 8u, sixteen = 2u * part + within / 16u;
    if (IS(Q4_0)) return HALF(PLANE_32(Q4_D), group) * vec2(1, -8);
    if (IS(Q4_F32)) return uintBitsToFloat(WORD(PLANE_32(Q4_D) + group)) * vec2(1, -8);
    if (IS(Q8_F32)) return vec2(uintBitsToFloat(WORD(PLANE_32(Q8_D) + group)), 0);
    if (IS(Q5_0)) return HALF(PLANE_32(Q5_D), group) * vec2(1, -16);
    if (IS(Q4_1)) return unpackHalf2x16(WORD(PLANE_32(Q4_D) + group));
    if (IS(Q5_1)) return unpackHalf2x16(WORD(PLANE_32(Q5_D) + group));
    if (IS(Q2_K)) return q2_k_scale(row, block, sixteen);
    if (IS(Q3_K)) return q3_k_scale(row, block, sixteen);
    if (IS(Q4_K) || IS(Q5_K)) return q4_k_scale(row, block * (row.format == Q4_K ? Q4_K_WORDS : Q5_K_WORDS), part);
    if (IS(Q6_K)) return q6_k_scale(row, block, sixteen);
    if (IS(IQ4_XS)) return vec2(iq4_xs_scale(row, block, part), 0);
    if (IS(MXFP4)) return vec2(mxfp4_scale(row, group), 0);
#ifdef CODE_BOOKS
    if (row.format >= IQ1_S) return vec2(code_book_scale(row, group, within), 0);
#endif
    return vec2(HALF(PLANE_32((row.format == Q8_0 ? Q8_D : Q4_D)), group), 0);  // Q8_0 or IQ4_NL
}

vec4 quants_as_floats(uint word, uint format) {
    if (has_signed_quants(format)) return vec4((ivec4(word) << ivec4(24, 16, 8, 0)) >> 24);
    return vec4((uvec4(word) >> uvec4(0, 8, 16, 24)) & 0xFFu);
}

// Returns a run's weights, four in each of the first RUN_WORDS columns.
mat4 dequantize(uvec4 quants, vec2 scale_and_offset, uint format) {
    mat4 run;
    UNROLL for (uint i = 0; i < 4u; i++) {
        run[i] = quants_as_floats(quants[i], format) * scale_and_offset.x + scale_and_offset.y;
    }
    return run;
}

// Loads and dequantises the run from k on.
mat4 dequantize_run(Row row, uint k) {
    uvec4 quants = load_quants(row, k / 32u, k % 32u);
    return dequantize(quants, load_scale_and_offset(row, k / 32u, k % 32u), row.format);
}
