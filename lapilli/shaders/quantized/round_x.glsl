// Rounds x to 8 bits for rounded_dots.glsl, with a scale for each group of 32, much as ggml's Q8_1.
//
// A run is 16 neighbouring elements. A lane of the product takes a pair of runs at a time, RUN_GAP runs
// apart, which are those that the weight's format keeps in the same bytes. A rounded row is three planes
// with a uvec4 for each pair: the first run's bytes, the second's, and as floats each run's scale and sum.
// So neighbouring lanes read neighbouring vectors. Subgroups must be full, and of LANES lanes.
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#include "include/integer_dot.glsl"
layout(constant_id = 60) const uint LANES = 32;
layout(constant_id = 61) const uint RUN_GAP = 1;  // 1, 2 or 4
layout(constant_id = 62) const uint PLANE = 4;    // its length, which is 4 more than a multiple of 8, for the banks
const uint SUBGROUPS = GROUP_SIZE / LANES;

// The kernel defines these. One loads four elements of row i, at `within` in the group that starts at k.
vec4 load_unrounded(uint i, uint k, uint within);
void store_rounded(uint i, uint index, uvec4 words);

uint first_run_of(uint pair) { return pair / RUN_GAP * 2u * RUN_GAP + pair % RUN_GAP; }

// Rounds four values below 128 to bytes. Adding 1.5 * 2^23 leaves an integer in a float's low bits.
uint to_bytes(vec4 values, float inverse_scale) {
    uvec4 bytes = floatBitsToUint(fma(values, vec4(inverse_scale), vec4(12582912.0))) & 0xFFu;
    return bytes.x | (bytes.y << 8) | (bytes.z << 16) | (bytes.w << 24);
}

// Rounds LANES runs of row i from `first_run` on, as far as the row has them. A whole subgroup calls this.
void round_runs(uint i, uint first_run, uint runs) {
    // Two lanes take a group's vec4s in turn, so that each load fills its sectors.
    uint run = first_run + gl_SubgroupInvocationID, odd = run % 2u;
    mat4 values = mat4(0);
    if (run < runs) {
        UNROLL for (uint v = 0; v < 4u; v++) values[v] = load_unrounded(i, run / 2u * 32u, 8u * v + 4u * odd);
    }
    uvec4 largest4 = uvec4(0);
    UNROLL for (uint v = 0; v < 4u; v++) largest4 = max(largest4, magnitude_bits(values[v]));
    uint largest = max(max(largest4.x, largest4.y), max(largest4.z, largest4.w));
    largest = max(largest, subgroupShuffleXor(largest, 1u));

    // A NaN or an infinity makes the scale one too, and so spoils the row's results as it should.
    float scale = uintBitsToFloat(largest) * (1.0 / 127.0);
    float inverse_scale = largest < 0x08000000u || largest >= 0x7F800000u ? 0.0 : 1.0 / scale;
    uvec4 words;
    UNROLL for (uint v = 0; v < 4u; v++) words[v] = to_bytes(values[v], inverse_scale);

    // The two lanes trade words, so that each has one whole run.
    uvec2 traded = subgroupShuffleXor(odd == 0u ? words.zw : words.xy, 1u);
    words = odd == 0u ? uvec4(words.x, traded.x, words.y, traded.y) : uvec4(traded.x, words.z, traded.y, words.w);
    vec2 factors = vec2(scale, scale * float(add_dot16(0, words, uvec4(0x01010101u))));
    vec4 pair_factors = vec4(factors, subgroupShuffleXor(factors, RUN_GAP));

    uint pair = run / (2u * RUN_GAP) * RUN_GAP + run % RUN_GAP, plane = run / RUN_GAP % 2u;
    if (run < runs) {
        store_rounded(i, plane * PLANE + pair, words);
        if (plane == 0u) store_rounded(i, 2u * PLANE + pair, floatBitsToUint(pair_factors));
    }
}
