// The core of the products of few rows: ROWS rows of x with four rows of a weight, which are read
// once. TEAM invocations share them. Each takes a run from both halves of a group at a time, since
// most formats keep those in the same bytes, and scales a run after its dot product.
//
// The kernel includes blocks.glsl, and defines x_quad and dense_quads.
layout(constant_id = 42) const uint ROWS = 1;
layout(constant_id = 43) const uint TEAM = 1;  // one invocation, or the workgroup
const uint SHARERS = 4u / RUN_WORDS;           // of a group

vec4 x_quad(uint i, uint k);
mat4 dense_quads(Row row, uint k);

void add_run(inout vec4 sums[ROWS], Row row, uvec4 starts, uint group, uint within) {
    vec4 xs[ROWS * RUN_WORDS];
    float totals[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 together = vec4(0);
        UNROLL for (uint q = 0; q < RUN_WORDS; q++) {
            xs[i * RUN_WORDS + q] = x_quad(i, 32u * group + within + 4u * q);
            together = q == 0u ? xs[i * RUN_WORDS] : together + xs[i * RUN_WORDS + q];
        }
        totals[i] = total(together);
    }
    UNROLL for (uint j = 0; j < 4u; j++) {
        row.start = starts[j];
        mat4 numbers;
        vec2 by = vec2(1, 0);
        if (IS(DENSE)) {
            numbers = dense_quads(row, 32u * group + within);
        } else {
            uvec4 words = quants(row, group, within);
            by = scaling(row, group, within);
            UNROLL for (uint q = 0; q < RUN_WORDS; q++) numbers[q] = as_numbers(words[q], row.format);
        }
        UNROLL for (uint i = 0; i < ROWS; i++) {
            float part = 0.0;
            UNROLL for (uint q = 0; q < RUN_WORDS; q++) {
                vec4 u = xs[i * RUN_WORDS + q], v = numbers[q];
                part = fma(u.w, v.w, fma(u.z, v.z, fma(u.y, v.y, q == 0u ? u.x * v.x : fma(u.x, v.x, part))));
            }
            sums[i][j] = fma(part, by.x, sums[i][j]);
            if (row.format != DENSE && !has_signed_quants(row.format)) sums[i][j] = fma(totals[i], by.y, sums[i][j]);
        }
    }
}

shared vec4 shares[TEAM];

// The sum over the team, in its first invocation.
vec4 team_total(vec4 own) {
    if (TEAM == 1u) return own;
#ifdef SUBGROUP_ARITHMETIC
    own = subgroupAdd(own);
    uint count = gl_NumSubgroups;
    if (count == 1u) return own;
    if (subgroupElect()) shares[gl_SubgroupID] = own;
#else
    uint count = TEAM;
    shares[LANE] = own;
#endif
    barrier();
    own = shares[0];
    for (uint i = 1u; LANE == 0u && i < count; i++) own += shares[i];
    barrier();
    return own;
}

void dot_products(out vec4 sums[ROWS], Row row, uvec4 starts, uint first_group, uint end_group) {
    UNROLL for (uint i = 0; i < ROWS; i++) sums[i] = vec4(0);
    uint member = LANE % TEAM, sharers = TEAM > 1u ? SHARERS : 1u, within = member % sharers * 4u * RUN_WORDS;
    [[dont_unroll]] for (uint group = first_group + member / sharers; group < end_group; group += TEAM / sharers) {
        add_run(sums, row, starts, group, within);
        add_run(sums, row, starts, group, within + 16u);
    }
}
