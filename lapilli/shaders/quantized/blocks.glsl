// The block formats, each unpacked once for every kernel. ops/quantized/formats.py has their planes.
//
// A run is 4 * RUN_WORDS neighbouring weights of a row, from a multiple of that. Its weights are
// scale * quant + offset, where each quant is one byte. The kernel defines weight_word and
// weight_run, for which WEIGHT_WORDS serves where there is one weight.
const uint DENSE = 0, Q4_0 = 1, Q4_1 = 2, Q5_0 = 3, Q5_1 = 4, Q8_0 = 5, IQ4_NL = 6;
const uint Q2_K = 7, Q3_K = 8, Q4_K = 9, Q5_K = 10, Q6_K = 11, IQ4_XS = 12, Q4_F32 = 13, Q8_F32 = 14;
layout(constant_id = 40) const uint FORMAT = 0;
layout(constant_id = 41) const uint RUN_WORDS = 4;  // 1, 2 or 4
#if !defined(USES)  // a constant, so that a driver drops the other formats before it inlines anything
#define USES(code) (FORMAT == code)
#endif
#define IS(code) (USES(code) && row.format == code)
const bool TWO_SCALES = FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K;  // in a group

// Every invocation of a kernel calls this first, for the formats that index a code book.
void load_code_books() {}

struct Row { uint weight, format, start, groups; };  // which of the kernel's weights, its first word, its length / 32

uint weight_word(uint weight, uint i);
uvec4 weight_run(uint weight, uint i, uint word);  // from i + word on; only `word` depends on the place in the group
#define RUN_OF(NAME, i) (RUN_WORDS == 4u ? words_of(NAME##_quads[(push.NAME##_offset + i) >> 2]) : \
    RUN_WORDS == 2u ? words_of(NAME##_pairs[(push.NAME##_offset + i) >> 1]).xyxy : uvec4(NAME##_words[push.NAME##_offset + i]))
#define WEIGHT_WORDS(NAME) \
    uint weight_word(uint weight, uint i) { return NAME##_words[push.NAME##_offset + i]; } \
    uvec4 weight_run(uint weight, uint i, uint word) { return RUN_OF(NAME, i + word); }

#define WORD(i) weight_word(row.weight, row.start + (i))
// `bits` bits of each byte, from bit `shift` on.
#define FIELD(i, word, shift, bits) (weight_run(row.weight, row.start + (i), word) >> (shift) & 0x01010101u * ((1u << bits) - 1u))
#define BYTE(i, byte) (WORD((i) + (byte) / 4u) >> (byte) % 4u * 8u & 0xFFu)
#define HALF(i, index) unpackHalf2x16(WORD((i) + (index) / 2u) >> (index) % 2u * 16u).x

// The IQ4 formats' 16 levels. Each byte chooses among constants by its bits, with no table in memory.
uvec4 levels(uvec4 nibbles) {
    const uint LEVELS[16] = {0x81, 0x98, 0xAD, 0xBF, 0xCF, 0xDD, 0xEA, 0xF6, 1, 13, 25, 38, 53, 69, 89, 113};
    uvec4 left[16];
    UNROLL for (uint i = 0; i < 16u; i++) left[i] = uvec4(0x01010101u * LEVELS[i]);
    UNROLL for (uint i = 0; i < 15u; i++) {
        uint bit = i < 8u ? 0u : i < 12u ? 1u : i < 14u ? 2u : 3u, at = i - (16u - (16u >> bit));
        uvec4 set = nibbles >> bit & 0x01010101u, upper = (set << 8) - set;
        left[at] = left[2u * at] & ~upper | left[2u * at + 1u] & upper;
    }
    return left[0];
}

bool has_signed_quants(uint format) { return format == Q8_0 || format == Q8_F32 || format == IQ4_NL || format == IQ4_XS; }

// The quants of the run that starts at weight `within` of a group, four to a word.
uvec4 load_quants(Row row, uint group, uint within) {
    uint word = within / 4u, block = group / 8u, part = group % 8u;
    if (IS(Q8_0) || IS(Q8_F32)) return FIELD(8u * group, word, 0u, 8);
    if (IS(Q2_K)) return FIELD(8u * (group / 4u), word, part % 4u * 2u, 2);
    if (IS(Q3_K)) return FIELD(24u * block + 8u + part / 4u * 8u, word, part % 4u * 2u, 2) | FIELD(24u * block, word, part, 1) << 2;
    if (IS(Q4_K)) return FIELD(36u * block + 4u + part / 2u * 8u, word, part % 2u * 4u, 4);
    if (IS(Q5_K)) return FIELD(44u * block + 12u + part / 2u * 8u, word, part % 2u * 4u, 4) | FIELD(44u * block + 4u, word, part, 1) << 4;
    if (IS(Q6_K)) {
        uvec4 low = FIELD(52u * block + part / 4u * 16u + part % 2u * 8u, word, part / 2u % 2u * 4u, 4);
        return low | FIELD(52u * block + 32u + part / 4u * 8u, word, part % 4u * 2u, 2) << 4;
    }
    uvec4 nibbles = FIELD(4u * group, word % 4u, word / 4u * 4u, 4);
    if (IS(IQ4_NL) || IS(IQ4_XS)) return levels(nibbles);
    if (IS(Q5_0) || IS(Q5_1)) {  // the product puts each of four bits in its own byte
        nibbles |= (uvec4(WORD(4u * row.groups + group) >> within) >> uvec4(0, 4, 8, 12) & 15u) * 0x02040810u & 0x10101010u;
    }
    return nibbles;
}

// That run's scale and offset.
vec2 load_scale_and_offset(Row row, uint group, uint within) {
    uint n = row.groups, block = group / 8u, part = group % 8u, sixteen = 2u * part + within / 16u;
    if (IS(Q4_0)) return HALF(4u * n, group) * vec2(1, -8);
    if (IS(Q4_F32)) return uintBitsToFloat(WORD(4u * n + group)) * vec2(1, -8);
    if (IS(Q8_F32)) return vec2(uintBitsToFloat(WORD(8u * n + group)), 0);
    if (IS(Q5_0)) return HALF(5u * n, group) * vec2(1, -16);
    if (IS(Q4_1)) return unpackHalf2x16(WORD(4u * n + group));
    if (IS(Q5_1)) return unpackHalf2x16(WORD(5u * n + group));
    if (IS(Q2_K)) {
        uint both = BYTE(2u * n + 4u * block, sixteen);
        return unpackHalf2x16(WORD(n / 8u * 20u + block)) * vec2(both & 15u, -float(both >> 4));
    }
    if (IS(Q3_K)) {
        uint at = 3u * (n + block), low = BYTE(at, sixteen % 8u) >> sixteen / 8u * 4u & 15u;
        uint high = BYTE(at + 2u, sixteen % 4u) >> sixteen / 4u * 2u & 3u;
        return HALF(n / 8u * 27u, block) * (float(low | high << 4) - 32.0) * vec2(1, -4);
    }
    if (IS(Q4_K) || IS(Q5_K)) {
        uint at = block * (row.format == Q4_K ? 36u : 44u);
        uvec4 head = uvec4(WORD(at), WORD(at + 1u), WORD(at + 2u), WORD(at + 3u));
        uvec3 bytes = head.yzw >> part % 4u * 8u;
        uvec2 steps = mix(uvec2(bytes.z, bytes.z >> 4) & 15u | bytes.xy >> 2 & 48u, bytes.xy & 63u, bvec2(part < 4u));
        return unpackHalf2x16(head.x) * vec2(steps) * vec2(1, -1);
    }
    if (IS(Q6_K)) return HALF(n / 8u * 52u, block) * float(int(BYTE(52u * block + 48u, sixteen) << 24) >> 24) * vec2(1, -32);
    if (IS(IQ4_XS)) {
        uint head = WORD(4u * n + 2u * block), low = WORD(4u * n + 2u * block + 1u) >> 4u * part & 15u;
        return vec2(unpackHalf2x16(head).x * (float(low | (head >> 16u + 2u * part & 3u) << 4) - 32.0), 0);
    }
    return vec2(HALF((row.format == Q8_0 ? 8u : 4u) * n, group), 0);
}

vec4 quants_as_floats(uint word, uint format) {
    if (has_signed_quants(format)) return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24);
    return vec4(uvec4(word) >> uvec4(0, 8, 16, 24) & 0xFFu);
}

// The run of weights from k on, a quad in each of the first RUN_WORDS columns.
mat4 dequantize_run(Row row, uint k) {
    uvec4 words = load_quants(row, k / 32u, k % 32u);
    vec2 by = load_scale_and_offset(row, k / 32u, k % 32u);
    mat4 run;
    UNROLL for (uint i = 0; i < 4u; i++) run[i] = quants_as_floats(words[i], row.format) * by.x + by.y;
    return run;
}
