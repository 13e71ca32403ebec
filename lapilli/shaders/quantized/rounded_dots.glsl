// The form of dots.glsl that uses integer dot products, as ggml's mul_mat_vecq.
//
// A workgroup has several teams of whole subgroups. It first rounds x to 8 bits into shared memory, once
// for all of them, unless round_rows.comp has done so (PREROUNDED). An invocation then takes a pair of runs
// (see round_x.glsl) from each of its team's four rows of the weight. It unpacks them once, and multiplies
// them by all ROWS rows of x. RUN_WORDS and COLUMNS are 4, and ROWS is 1, 2, 4 or 8.
#include "quantized/round_x.glsl"
layout(constant_id = 63) const bool PREROUNDED = false;
const uint TEAM_SUBGROUPS = TEAM / LANES;

#define TEAM_INDEX (gl_SubgroupID / TEAM_SUBGROUPS)
#define MEMBER (gl_SubgroupID % TEAM_SUBGROUPS * LANES + gl_SubgroupInvocationID)

// The kernel defines this, which loads a vector of row i where x is PREROUNDED.
uvec4 load_prerounded(uint i, uint index);

shared uvec4 rounded_x[PREROUNDED ? 1u : ROWS * 3u * PLANE];

vec4 load_unrounded(uint i, uint k, uint within) { return load_x4(Row(0u, FORMAT, 0u, 0u), i, k, within); }
void store_rounded(uint i, uint index, uvec4 words) { rounded_x[i * 3u * PLANE + index] = words; }
uvec4 load_rounded(uint i, uint index) { return PREROUNDED ? load_prerounded(i, index) : rounded_x[i * 3u * PLANE + index]; }

// Rounds rows of this length. The whole workgroup calls it, since it ends with a barrier.
void round_x(uint length) {
    if (PREROUNDED) return;
    [[dont_unroll]] for (uint run = gl_SubgroupID * LANES; run < length / 16u; run += GROUP_SIZE) {
        UNROLL for (uint i = 0; i < ROWS; i++) round_runs(i, run, length / 16u);
    }
    barrier();
}

// A pair of runs of weights: their quants as bytes, and each run's scale and offset.
struct Pair {
    uvec4 first, second;
    vec4 factors;
};

// These two decode what load_pair's general way does, but load and take apart each word only once.
// In Q4_K and Q5_K, a pair is the same half of two neighbouring groups.
Pair q4_k_pair(Row row, uint pair) {
    bool has_qh = row.format == Q5_K;
    uint start = row.start + pair / 8u * (has_qh ? Q5_K_WORDS : Q4_K_WORDS), part = pair & 6u;
    uvec4 header = weight_run(row.weight, start, 0u);
    uvec4 qs = weight_run(row.weight, start + (has_qh ? Q5_K_QS : Q4_K_QS), pair % 8u * 4u);
    uvec4 first = qs & 0x0F0F0F0Fu, second = (qs >> 4) & 0x0F0F0F0Fu;
    if (has_qh) {
        uvec4 qh = weight_run(row.weight, start + Q5_K_QH, pair % 2u * 4u) >> part;
        first |= (qh << 4) & 0x10101010u;
        second |= (qh << 3) & 0x10101010u;
    }
    // This is q4_k_scale for two groups at once, with a byte for each.
    uvec3 scales = header.yzw >> (part % 4u * 8u);
    uvec2 later = (uvec2(scales.z, scales.z >> 4) & 0x0F0Fu) | ((scales.xy >> 2) & 0x3030u);
    uvec2 both = mix(later, scales.xy & 0x3F3Fu, bvec2(part < 4u));
    vec2 d_and_dmin = unpackHalf2x16(header.x) * vec2(1, -1);
    return Pair(first, second, d_and_dmin.xyxy * vec4(both & 0xFFu, both >> 8));
}

// In Q6_K, it is the same half of two groups that have one between them.
Pair q6_k_pair(Row row, uint pair) {
    uint block = pair / 8u, start = row.start + Q6_K_D * block, upper = pair / 4u % 2u;
    uvec4 ql = weight_run(row.weight, start, pair % 8u * 4u);
    uvec4 qh = weight_run(row.weight, start + Q6_K_QH + 8u * upper, pair % 2u * 4u) >> (pair & 2u);
    uvec4 scales = weight_run(row.weight, start + Q6_K_SCALES, 0u);
    ivec2 both = ivec2((upper == 0u ? scales.xy : scales.zw) << (24u - pair % 4u * 8u)) >> 24;
    vec2 scale = HALF(PLANE_256(Q6_K_D), block) * vec2(both);
    uvec4 first = (ql & 0x0F0F0F0Fu) | ((qh << 4) & 0x30303030u);
    uvec4 second = ((ql >> 4) & 0x0F0F0F0Fu) | (qh & 0x30303030u);
    return Pair(first, second, scale.xxyy * vec4(1, -32, 1, -32));
}

Pair load_pair(Row row, uint pair) {
    if (RUN_GAP == 2u && (IS(Q4_K) || IS(Q5_K))) return q4_k_pair(row, pair);
    if (RUN_GAP == 4u && IS(Q6_K)) return q6_k_pair(row, pair);
    uint run = first_run_of(pair);
    uvec2 group = RUN_GAP == 1u ? uvec2(pair) : run / 2u + uvec2(0, RUN_GAP / 2u);
    uvec2 within = RUN_GAP == 1u ? uvec2(0, 16) : uvec2(run % 2u * 16u);
    vec4 factors = vec4(load_scale_and_offset(row, group.x, within.x), load_scale_and_offset(row, group.y, within.y));
    return Pair(load_quants(row, group.x, within.x), load_quants(row, group.y, within.y), factors);
}

// Adds the products of the weights' pair number `pair` with x's pair number `x_pair` to the sums.
void accumulate_pair(inout vec4 sums[SUMS], Row row, WeightRows rows, uint pair, uint x_pair) {
    Pair weights[4];
    UNROLL for (uint j = 0; j < 4u; j++) {
        row.start = rows.start + min(rows.first + j, rows.n - 1u) * rows.stride;
        weights[j] = load_pair(row, pair);
    }
    bool has_one_scale = RUN_GAP == 1u && !HAS_TWO_SCALES(row.format), has_offset = !has_signed_quants(row.format);
    UNROLL for (uint i = 0; i < ROWS; i++) {
        uvec4 x_first = load_rounded(i, x_pair), x_second = load_rounded(i, PLANE + x_pair);
        vec4 x_factors = uintBitsToFloat(load_rounded(i, 2u * PLANE + x_pair));
        UNROLL for (uint j = 0; j < 4u; j++) {
            // A run adds its dot product times both scales, and the sum of its x times the offset.
            vec4 factors = weights[j].factors;
            int first = add_dot16(0, x_first, weights[j].first);
            int second = add_dot16(has_one_scale ? first : 0, x_second, weights[j].second);
            float sum = fma(float(second) * x_factors.z, factors.z, sums[i][j]);
            if (has_one_scale) {
                if (has_offset) sum = fma(x_factors.y + x_factors.w, factors.y, sum);
            } else {
                sum = fma(float(first) * x_factors.x, factors.x, sum);
                if (has_offset) sum = fma(x_factors.y, factors.y, fma(x_factors.w, factors.w, sum));
            }
            sums[i][j] = sum;
        }
    }
}

// As in dots.glsl. A row has as many pairs as groups, and its sum is never split, so first_group is 0.
void dot_products(out vec4 sums[SUMS], Row row, WeightRows rows, uint first_group, uint end_group) {
    UNROLL for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
    [[dont_unroll]] for (uint pair = MEMBER; pair < end_group; pair += TEAM) accumulate_pair(sums, row, rows, pair, pair);
}

shared vec4 subgroup_sums[SUBGROUPS * SUMS];

// Adds up the sums over the team, and gives sum s to member s. The whole workgroup calls this.
const uint STORE_ROUNDS = 1;
vec4 reduce_for_store(vec4 sums[SUMS], uint round, out uint s) {
    // Each step halves the sums that a lane holds. Lanes whose bit `reach` is set keep the odd ones.
    UNROLL for (uint reach = 1; reach < SUMS; reach *= 2u) {
        bvec4 keeps_odd = bvec4((gl_SubgroupInvocationID & reach) != 0u);
        UNROLL for (uint i = 0; i < SUMS / 2u; i++) {
            if (i >= SUMS / (2u * reach)) continue;
            vec4 even = sums[2u * i], odd = sums[2u * i + 1u];
            sums[i] = mix(even, odd, keeps_odd) + subgroupShuffleXor(mix(odd, even, keeps_odd), reach);
        }
    }
    vec4 sum = sums[0];
    UNROLL for (uint reach = SUMS; reach < LANES; reach *= 2u) sum += subgroupShuffleXor(sum, reach);
    s = MEMBER;
    if (TEAM_SUBGROUPS > 1u) {
        uint slot = gl_SubgroupID * SUMS + gl_SubgroupInvocationID;
        if (gl_SubgroupInvocationID < SUMS) subgroup_sums[slot] = sum;
        barrier();
        UNROLL for (uint other = 1; other < TEAM_SUBGROUPS; other++) {
            if (s < SUMS) sum += subgroup_sums[slot + other * SUMS];
        }
        barrier();
    }
    return sum;
}
