// Decodes the IQ formats whose quants are indices into a code book, for blocks.glsl.
//
// Neighbouring lanes look up unrelated entries, and a card may serve constants one address at a time.
// So a workgroup first copies the books that it uses into shared memory, where one takes 0.5 to 4 KiB.
#include "quantized/grids.glsl"

// Each book's length in shared memory, in words, and then where it starts.
// (Of USES(a) || USES(b), glslang makes a branch, and so a constant that is not valid SPIR-V.)
const uint IQ1_WORDS = (USES(IQ1_S) ? 1024u : 0u) | (USES(IQ1_M) ? 1024u : 0u);
const uint IQ2_XXS_WORDS = USES(IQ2_XXS) ? 128u : 0u, IQ2_XS_WORDS = USES(IQ2_XS) ? 256u : 0u;
const uint IQ2_S_WORDS = USES(IQ2_S) ? 512u : 0u;
const uint IQ3_XXS_WORDS = USES(IQ3_XXS) ? 128u : 0u, IQ3_S_WORDS = USES(IQ3_S) ? 256u : 0u;
const uint IQ1_BOOK = 0, IQ2_XXS_BOOK = IQ1_WORDS, IQ2_XS_BOOK = IQ2_XXS_BOOK + IQ2_XXS_WORDS;
const uint IQ2_S_BOOK = IQ2_XS_BOOK + IQ2_XS_WORDS, IQ3_XXS_BOOK = IQ2_S_BOOK + IQ2_S_WORDS;
const uint IQ3_S_BOOK = IQ3_XXS_BOOK + IQ3_XXS_WORDS, BOOK_WORDS = IQ3_S_BOOK + IQ3_S_WORDS;
shared uint books[BOOK_WORDS > 0u ? BOOK_WORDS : 1u];

// lavapipe turns an index into constants into a tree of branches, and takes minutes to compile that.
// With SELECTS_ENTRIES a tree of selections by the index's bits takes its place.
layout(constant_id = 49) const bool SELECTS_ENTRIES = false;
#define SELECT_2(grid, first, i) mix(grid[first], grid[first + 1], bvec4(i & 1u))
#define SELECT_4(grid, first, i) mix(SELECT_2(grid, first, i), SELECT_2(grid, first + 2, i), bvec4(i & 2u))
#define SELECT_8(grid, first, i) mix(SELECT_4(grid, first, i), SELECT_4(grid, first + 4, i), bvec4(i & 4u))
#define SELECT_16(grid, first, i) mix(SELECT_8(grid, first, i), SELECT_8(grid, first + 8, i), bvec4(i & 8u))
#define SELECT_32(grid, first, i) mix(SELECT_16(grid, first, i), SELECT_16(grid, first + 16, i), bvec4(i & 16u))
#define SELECT_64(grid, first, i) mix(SELECT_32(grid, first, i), SELECT_32(grid, first + 32, i), bvec4(i & 32u))
#define SELECT_128(grid, first, i) mix(SELECT_64(grid, first, i), SELECT_64(grid, first + 64, i), bvec4(i & 64u))
#define SELECT_256(grid, first, i) mix(SELECT_128(grid, first, i), SELECT_128(grid, first + 128, i), bvec4(i & 128u))

void store_in_book(uint start, uvec4 words) {
    UNROLL for (uint j = 0; j < 4u; j++) books[start + j] = words[j];
}

#define COPY_VEC4(book, grid, length, i)                                            \
    if (SELECTS_ENTRIES) store_in_book(book + 4u * i, SELECT_##length(grid, 0, i)); \
    else store_in_book(book + 4u * i, grid[i])

void load_code_books() {
    if (IQ1_WORDS > 0u) for (uint i = LANE; i < 256u; i += GROUP_SIZE) COPY_VEC4(IQ1_BOOK, IQ1_S_GRID, 256, i);
    if (IQ2_XXS_WORDS > 0u) for (uint i = LANE; i < 32u; i += GROUP_SIZE) COPY_VEC4(IQ2_XXS_BOOK, IQ2_XXS_GRID, 32, i);
    if (IQ2_XS_WORDS > 0u) for (uint i = LANE; i < 64u; i += GROUP_SIZE) COPY_VEC4(IQ2_XS_BOOK, IQ2_XS_GRID, 64, i);
    if (IQ2_S_WORDS > 0u) for (uint i = LANE; i < 128u; i += GROUP_SIZE) COPY_VEC4(IQ2_S_BOOK, IQ2_S_GRID, 128, i);
    if (IQ3_XXS_WORDS > 0u) for (uint i = LANE; i < 32u; i += GROUP_SIZE) COPY_VEC4(IQ3_XXS_BOOK, IQ3_XXS_GRID, 32, i);
    if (IQ3_S_WORDS > 0u) for (uint i = LANE; i < 64u; i += GROUP_SIZE) COPY_VEC4(IQ3_S_BOOK, IQ3_S_GRID, 64, i);
    barrier();
}

// Returns an entry's codes in the low nibbles of a word's bytes.
uint entry(uint book, uint index) { return books[book + index / 2u] >> (index % 2u * 4u); }

// Below, `words` says which of a group's 8 words of quants make up the run, and `eights` which of its
// 4 sets of 8 weights. Only the components that RUN_WORDS calls for mean anything.
uvec4 words_of_run(uint within) { return uvec4(within / 4u) | uvec4(0, 1, 2, 3); }
uvec2 eights_of_run(uint within) { return uvec2(within / 8u) | uvec2(0, 1); }

// Returns the run's codes, one in each byte, from a book whose entries have 8 weights.
uvec4 two_bit_codes(uint book, uvec2 indices, uint within) {
    uvec2 entries = uvec2(entry(book, indices.x), RUN_WORDS == 4u ? entry(book, indices.y) : 0u);
    return (entries.xxyy >> (words_of_run(within) % 2u * 2u)) & (3u * EACH_BYTE);
}

// Returns the run's codes from a book whose entries have 4 weights.
uvec4 three_bit_codes(uint book, uvec4 indices) {
    uvec4 entries = uvec4(0);
    UNROLL for (uint j = 0; j < RUN_WORDS; j++) entries[j] = entry(book, indices[j]);
    return entries & (7u * EACH_BYTE);
}

// Negates the bytes whose bits are set among the low four of `signs`. No magnitude may be zero.
uvec4 with_signs(uvec4 magnitudes, uvec4 signs) {
    uvec4 negative = ((signs & 15u) * 0x00204081u) & EACH_BYTE;  // the product moves each bit to its own byte
    return (magnitudes ^ ((negative << 8) - negative)) + negative;
}

// Each 8 weights store 7 signs, in the low bits of `stored`. The last makes their number of minuses even.
uvec4 signs_by_parity(uvec2 stored, uint within) {
    uvec2 seven = stored & 127u, eight = seven | (uvec2(bitCount(seven)) << 7);
    return eight.xxyy >> (words_of_run(within) % 2u * 4u);
}

// Returns the word that serves this half of a group, of the two from i on.
uint word_of_half(Row row, uint i, uint within) { return mix(WORD(i), WORD(i + 1u), within >= 16u); }

uint nibble_at(Row row, uint i, uint index) { return (WORD(i + index / 8u) >> (index % 8u * 4u)) & 15u; }
uint uint16_at(Row row, uint i, uint index) { return (WORD(i + index / 2u) >> (index % 2u * 16u)) & 0xFFFFu; }

// An IQ1 weight is a scale times -1, 0 or 1, each moved by an eighth. Its quant is 8 times that.
// A byte of qs has the low bits of an index, and qh has three more and the direction of the move.
uvec4 iq1_quants(uvec2 qs, uvec2 qh, bvec2 moves_down, uint within) {
    uvec4 codes = two_bit_codes(IQ1_BOOK, (qs & 255u) | ((qh & 7u) << 8), within);
    uvec2 lowest = mix(uvec2((128u - 7u) * EACH_BYTE), uvec2((128u - 9u) * EACH_BYTE), moves_down);
    return (8u * codes + lowest.xxyy) ^ (128u * EACH_BYTE);  // the 128 keeps carries inside their bytes
}

// IQ1_S has the planes qs, qh and d. A group's qh is 4 x 3 bits of indices, 3 of its scale, and its move.
const uint IQ1_S_QH = 8, IQ1_S_D = 12;

uvec4 iq1_s_quants(Row row, uint group, uint within) {
    uvec2 eights = eights_of_run(within);
    uint qs = WORD(group), qh = uint16_at(row, PLANE_256(IQ1_S_QH), group);
    return iq1_quants(uvec2(qs) >> (8u * eights), uvec2(qh) >> (3u * eights), bvec2(qh >= 0x8000u), within);
}

float iq1_s_scale(Row row, uint group) {
    uint scale = (uint16_at(row, PLANE_256(IQ1_S_QH), group) >> 12) & 7u;
    return HALF(PLANE_256(IQ1_S_D), group / 8u) * (0.25 * float(scale) + 0.125);
}

// IQ1_M has the planes qs, qh and scales. Each 8 weights have a nibble of qh. Each 16 bits of scales
// hold four scales of 3 bits, and then a nibble of the block's d.
const uint IQ1_M_QH = 8, IQ1_M_SCALES = 12;

uvec4 iq1_m_quants(Row row, uint group, uint within) {
    uvec2 eights = eights_of_run(within), qh = uvec2(uint16_at(row, PLANE_256(IQ1_M_QH), group)) >> (4u * eights);
    return iq1_quants(uvec2(WORD(group)) >> (8u * eights), qh, bvec2(qh & 8u), within);
}

float iq1_m_scale(Row row, uint group, uint within) {
    uint start = PLANE_256(IQ1_M_SCALES) + group / 8u * 2u, part = group % 8u;
    uvec2 scales = uvec2(WORD(start), WORD(start + 1u)), d_bytes = ((scales >> 12) & 15u) | ((scales >> 24) & 0xF0u);
    uint shift = part / 2u % 2u * 16u + part % 2u * 6u + within / 16u * 3u;
    uint scale = (mix(scales.x, scales.y, part >= 4u) >> shift) & 7u;
    return unpackHalf2x16(d_bytes.x | (d_bytes.y << 8)).x * (0.25 * float(scale) + 0.125);
}

// An IQ2 magnitude is 8, 25 or 43, and its scale has 4 bits.
uvec4 iq2_magnitudes(uint book, uvec2 indices, uint within) {
    uvec4 codes = two_bit_codes(book, indices, within);
    return 8u * EACH_BYTE + (codes << 4) + codes + ((codes >> 1) & EACH_BYTE);
}

float iq2_scale(float d, uint scale) { return d * (0.25 * float(scale) + 0.125); }

// IQ2_XXS has the planes qs and d. A group has a word of 4 indices, and one of 4 x 7 signs and its scale.
const uint IQ2_XXS_D = 16;

uvec4 iq2_xxs_quants(Row row, uint group, uint within) {
    uvec2 eights = eights_of_run(within), indices = (uvec2(WORD(2u * group)) >> (8u * eights)) & 255u;
    uvec4 signs = signs_by_parity(uvec2(WORD(2u * group + 1u)) >> (7u * eights), within);
    return with_signs(iq2_magnitudes(IQ2_XXS_BOOK, indices, within), signs);
}

float iq2_xxs_scale(Row row, uint group) {
    return iq2_scale(HALF(PLANE_256(IQ2_XXS_D), group / 8u), WORD(2u * group + 1u) >> 28);
}

// IQ2_XS has the planes qs, scales and d. Each 8 weights have 9 bits of an index and 7 signs in qs.
const uint IQ2_XS_SCALES = 16, IQ2_XS_D = 18;

uvec4 iq2_xs_quants(Row row, uint group, uint within) {
    uvec2 qs = uvec2(word_of_half(row, 2u * group, within)) >> (eights_of_run(within) % 2u * 16u);
    return with_signs(iq2_magnitudes(IQ2_XS_BOOK, qs & 511u, within), signs_by_parity(qs >> 9, within));
}

// IQ2_XS and IQ2_S have a nibble of scales for each half of a group.
float iq2_half_scale(Row row, uint scales, uint d, uint group, uint within) {
    return iq2_scale(HALF(d, group / 8u), (BYTE(scales, group) >> (within / 16u * 4u)) & 15u);
}

// IQ2_S has the planes qs, signs, qh, scales and d. An index has a byte of qs and 2 bits of qh.
const uint IQ2_S_SIGNS = 8, IQ2_S_QH = 16, IQ2_S_SCALES = 18, IQ2_S_D = 20;

uvec4 iq2_s_quants(Row row, uint group, uint within) {
    uvec2 eights = eights_of_run(within), low = (uvec2(WORD(group)) >> (8u * eights)) & 255u;
    uvec2 high = (uvec2(BYTE(PLANE_256(IQ2_S_QH), group)) >> (2u * eights)) & 3u;
    uvec4 signs = uvec4(WORD(PLANE_256(IQ2_S_SIGNS) + group)) >> (4u * words_of_run(within));
    return with_signs(iq2_magnitudes(IQ2_S_BOOK, low | (high << 8), within), signs);
}

// The IQ3 formats have a byte of qs for each 4 weights.
uvec4 iq3_qs(Row row, uint group, uint within) {
    return (uvec4(word_of_half(row, 2u * group, within)) >> (words_of_run(within) % 4u * 8u)) & 255u;
}

// IQ3_XXS has the planes qs, scales_and_signs and d. The second has a word for each group, as in IQ2_XXS.
const uint IQ3_XXS_SCALES_AND_SIGNS = 16, IQ3_XXS_D = 24;

uvec4 iq3_xxs_quants(Row row, uint group, uint within) {
    uvec4 codes = three_bit_codes(IQ3_XXS_BOOK, iq3_qs(row, group, within));
    uvec4 magnitudes = 4u * EACH_BYTE + 8u * codes + two_where_seven(codes);  // 4, 12 ... 52, 62
    uint stored = WORD(PLANE_256(IQ3_XXS_SCALES_AND_SIGNS) + group);
    return with_signs(magnitudes, signs_by_parity(uvec2(stored) >> (7u * eights_of_run(within)), within));
}

float iq3_xxs_scale(Row row, uint group) {
    uint scale = WORD(PLANE_256(IQ3_XXS_SCALES_AND_SIGNS) + group) >> 28;
    return HALF(PLANE_256(IQ3_XXS_D), group / 8u) * (0.5 * float(scale) + 0.25);
}

// IQ3_S has the planes qs, signs, qh, scales and d. An index has a ninth bit in qh.
const uint IQ3_S_SIGNS = 16, IQ3_S_QH = 24, IQ3_S_SCALES = 26, IQ3_S_D = 27;

uvec4 iq3_s_quants(Row row, uint group, uint within) {
    uvec4 words = words_of_run(within), high = (uvec4(BYTE(PLANE_256(IQ3_S_QH), group)) >> words) & 1u;
    uvec4 codes = three_bit_codes(IQ3_S_BOOK, iq3_qs(row, group, within) | (high << 8));
    return with_signs(2u * codes + EACH_BYTE, uvec4(WORD(PLANE_256(IQ3_S_SIGNS) + group)) >> (4u * words));
}

float iq3_s_scale(Row row, uint group) {
    return HALF(PLANE_256(IQ3_S_D), group / 8u) * float(2u * nibble_at(row, PLANE_256(IQ3_S_SCALES), group) + 1u);
}

uvec4 code_book_quants(Row row, uint group, uint within) {
    if (IS(IQ1_S)) return iq1_s_quants(row, group, within);
    if (IS(IQ1_M)) return iq1_m_quants(row, group, within);
    if (IS(IQ2_XXS)) return iq2_xxs_quants(row, group, within);
    if (IS(IQ2_XS)) return iq2_xs_quants(row, group, within);
    if (IS(IQ2_S)) return iq2_s_quants(row, group, within);
    if (IS(IQ3_XXS)) return iq3_xxs_quants(row, group, within);
    if (IS(IQ3_S)) return iq3_s_quants(row, group, within);
    return uvec4(0);
}

float code_book_scale(Row row, uint group, uint within) {
    if (IS(IQ1_S)) return iq1_s_scale(row, group);
    if (IS(IQ1_M)) return iq1_m_scale(row, group, within);
    if (IS(IQ2_XXS)) return iq2_xxs_scale(row, group);
    if (IS(IQ2_XS)) return iq2_half_scale(row, PLANE_256(IQ2_XS_SCALES), PLANE_256(IQ2_XS_D), group, within);
    if (IS(IQ2_S)) return iq2_half_scale(row, PLANE_256(IQ2_S_SCALES), PLANE_256(IQ2_S_D), group, within);
    if (IS(IQ3_XXS)) return iq3_xxs_scale(row, group);
    if (IS(IQ3_S)) return iq3_s_scale(row, group);
    return 0.0;
}
