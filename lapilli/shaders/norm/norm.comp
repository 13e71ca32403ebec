// LayerNorm, RMSNorm, GroupNorm and InstanceNorm: y = (x - mean) * rstd * weight + bias over each
// row. A team takes a row, which it holds in registers or reads twice; see teams.glsl.
// Elements are measured from the row's first, so a large mean costs no digits and a constant row
// gives exact zeros. The variance is a sum of squared deviations, never E[x^2] - mean^2.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, segments, rounds, channels, inner;
    uint x_offset, x_step0, x_step1, x_step;
    uint residual_offset, residual_step0, residual_step1, residual_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint partials_offset, partials_step0, partials_step1;
    uint weight_offset, bias_offset, mean_offset, rstd_offset, rstd_step0, rstd_step1;
    float eps;
    ADDRESS_FIELDS
} push;
layout(constant_id = 14) const bool CENTRED = true;  // RMSNorm takes the mean as zero
layout(constant_id = 15) const uint SUM_TYPE = 1;    // to which x + residual is rounded
layout(constant_id = 16) const bool ROUNDS = false;  // a team loads its weights once for several rows

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, residual)
INPUT(2, weight)
INPUT(3, bias)
OUTPUT(4, y)
OUTPUT(5, mean)
OUTPUT(6, rstd)
INOUT(7, partials)
#include "include/segments.glsl"
#include "norm/channels.glsl"
PARAMETER(weight, 1.0)
PARAMETER(bias, 0.0)

float origin;  // the row's first element
vec4 weights[SLOTS], biases[SLOTS];

vec4 element(uint at, uint n) {
    if (!residual_present) return LOAD(x, at, n);
    PRECISE vec4 sum = pin(LOAD(x, at, n) + LOAD(residual, at, n));
    return rounded(sum, SUM_TYPE);
}

vec4 minus(vec4 v, float shift) {
    PRECISE vec4 difference = pin(v - shift);
    return CENTRED ? difference : v;
}

void start_row(uint task) {
    take(task);
    origin = CENTRED ? element(0u, 1u).x : 0.0;
}

// Gives rstd, and saves the statistics.
float conclude(float centre, float squares) {
    float scale = inversesqrt(squares / float(push.width) + push.eps);
    if (rstd_present && leader && part == 0u) {
        if (mean_present) mean_store(ROW(rstd), origin + centre);
        rstd_store(ROW(rstd), scale);
    }
    return scale;
}

void from_registers(uint task) {
    start_row(task);
    vec4 row[SLOTS], sums = vec4(0), squares = vec4(0);
    EACH_HELD(k, at) {
        row[k] = only(REST(at), minus(element(at, REST(at)), origin));
        sums += row[k];
    }
    float centre = CENTRED ? team_sum(total(sums)) / float(push.width) : 0.0;
    EACH_HELD(k, at) {
        row[k] = only(REST(at), minus(row[k], centre));
        squares += row[k] * row[k];
    }
    float scale = conclude(centre, team_sum(total(squares)));
    weight_start(0u);
    bias_start(0u);
    EACH_HELD(k, at) {
        uint n = REST(at);
        vec4 w = ROUNDS ? weights[k] : weight_at(at, n), b = ROUNDS ? biases[k] : bias_at(at, n);
        STORE(y, at, n, row[k] * scale * w + b);
    }
}

#ifdef ADDRESSES
#include "software/addresses.glsl"
const uint BLOCK_QUADS = 4, BLOCK = 4u * BLOCK_QUADS * GROUP_SIZE;

// Measures the whole blocks that begin a row of contiguous float32, and gives where they end.
// The row is one segment of at least one block, and the team is the workgroup.
uint measure_blocks(inout vec4 counts, inout vec4 means, inout vec4 squares) {
    uint at = 0u;
    [[dont_unroll]] do {
        uint64_t block = ADDRESS(0, x, ROW(x) + at);
        vec4 v[BLOCK_QUADS], centre = vec4(0);
        UNROLL for (uint q = 0; q < BLOCK_QUADS; q++) {
            v[q] = minus(dealt4(words(block, 4u * q * GROUP_SIZE)), origin);
            if (CENTRED) centre += v[q] * (1.0 / float(BLOCK_QUADS));
        }
        UNROLL for (uint q = 0; q < BLOCK_QUADS; q++) squares += (v[q] - centre) * (v[q] - centre);
        if (CENTRED) {
            vec4 delta = centre - means;
            counts += float(BLOCK_QUADS);
            means += delta * (float(BLOCK_QUADS) / counts.x);
            squares += float(BLOCK_QUADS) * delta * (centre - means);
        }
        at += BLOCK;
    } while (at + BLOCK <= push.width);
    return at;
}
#else
#define measure_blocks(counts, means, squares) begin
#endif

// The mean of the team's segment and its sum of squared deviations, by Welford's update.
vec2 measure() {
    vec4 counts = vec4(0), means = vec4(0), squares = vec4(0);
    uint rest = measure_blocks(counts, means, squares);
    EACH_QUAD(at, rest, end) {
        vec4 v = minus(element(at, end - at), origin);
        vec4 delta = only(end - at, v - means);
        if (CENTRED) {
            counts += vec4(first(end - at));
            means += delta * (1.0 / counts.x);
        }
        squares += delta * (v - means);
    }
    if (!CENTRED) return vec2(0, team_sum(total(squares)));
    float centre = team_sum(total(counts * means)) / float(max(end - begin, 1u));
    means -= centre;
    return vec2(centre, team_sum(total(squares + counts * means * means)));
}

float length_of(uint s) { return float(min(push.segment, push.width - s * push.segment)); }

// The same for the whole row, from its segments.
vec2 merge() {
    float sum = 0.0, squares = 0.0;
    if (CENTRED) EACH_SEGMENT(s) sum += length_of(s) * partial(s).x;
    float centre = CENTRED ? team_sum(sum) / float(push.width) : 0.0;
    EACH_SEGMENT(s) {
        vec2 other = partial(s);
        squares += other.y + length_of(s) * (other.x - centre) * (other.x - centre);
    }
    return vec2(centre, team_sum(squares));
}

void from_memory() {
    start_row(TEAM_INDEX);
    vec2 moments = PHASE == APPLY ? merge() : measure();
    if (PHASE == MEASURE) {
        put_partial(moments);
        return;
    }
    float scale = conclude(moments.x, moments.y);
    EACH_RUN(from, to) {
        weight_start(from);
        bias_start(from);
        EACH_QUAD(at, from, to) {
            vec4 v = minus(minus(element(at, to - at), origin), moments.x);
            STORE(y, at, to - at, v * scale * weight_at(at, to - at) + bias_at(at, to - at));
        }
    }
}

void main() {
    if (HELD == 0u) {
        from_memory();
    } else if (ROUNDS) {
        cell = uvec2(0);
        EACH_HELD(k, at) {
            weights[k] = weight_at(at, left(push.width, at));
            biases[k] = bias_at(at, left(push.width, at));
        }
        uint task = TEAM_INDEX * push.rounds, stop = FILLED ? min(task + push.rounds, push.tasks) : task + push.rounds;
        do from_registers(task); while (++task < stop);
    } else {
        from_registers(TEAM_INDEX);
    }
}
