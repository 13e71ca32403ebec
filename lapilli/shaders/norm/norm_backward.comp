// The input gradient of a row norm. With h = (x - mean) * rstd and g = grad * weight,
//   dx = rstd * (g - average(g) - h * average(g * h)),
// in which RMSNorm, having no mean, drops average(g).
// A team takes a row, which it holds in registers or reads twice; see teams.glsl.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, segments, channels, inner;
    uint x_offset, x_step0, x_step1, x_step;
    uint grad_offset, grad_step0, grad_step1, grad_step;
    uint dx_offset, dx_step0, dx_step1, dx_step;
    uint partials_offset, partials_step0, partials_step1;
    uint weight_offset, mean_offset, rstd_offset, rstd_step0, rstd_step1;
    ADDRESS_FIELDS
} push;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, grad)
INPUT(2, weight)
INPUT(3, mean)
INPUT(4, rstd)
OUTPUT(5, dx)
INOUT(6, partials)
#include "include/segments.glsl"
#include "norm/channels.glsl"
#ifdef ADDRESSES
#include "software/addresses.glsl"
#endif
PARAMETER(weight, 1.0)

float centre = 0.0, scale;
vec2 sums = vec2(0);  // of g and of g * h

void prepare(vec4 x, vec4 grad, uint at, uint n, out vec4 h, out vec4 g) {
    PRECISE vec4 centred = pin(x - centre);
    h = only(n, centred * scale);
    g = only(n, grad * weight_at(at, n));
}

void load(uint at, uint n, out vec4 h, out vec4 g) { prepare(LOAD(x, at, n), LOAD(grad, at, n), at, n, h, g); }

void accumulate(vec4 h, vec4 g) { sums += vec2(total(g), total(g * h)); }
vec2 team_sums() { return vec2(mean_present ? team_sum(sums.x) : 0.0, team_sum(sums.y)); }

void write(uint at, uint n, vec4 h, vec4 g, vec2 averages) {
    STORE(dx, at, n, scale * (g - averages.x - h * averages.y));
}

void from_registers() {
    vec4 h[SLOTS], g[SLOTS];
    weight_start(0u);
    EACH_HELD(k, at) {
        load(at, REST(at), h[k], g[k]);
        accumulate(h[k], g[k]);
    }
    vec2 averages = team_sums() / float(push.width);
    EACH_HELD(k, at) write(at, REST(at), h[k], g[k], averages);
}

void from_memory() {
    vec4 h, g;
    if (PHASE == APPLY) {
        EACH_SEGMENT(s) sums += partial(s);
    } else EACH_RUN(from, to) {
        weight_start(from);
        EACH_TERM(at, from, to) {
            prepare(TERMS(0, x, 0u, at, to - at), TERMS(1, grad, 0u, at, to - at), at, to - at, h, g);
            accumulate(h, g);
        }
    }
    sums = team_sums();
    if (PHASE == MEASURE) {
        put_partial(sums);
        return;
    }
    vec2 averages = sums / float(push.width);
    EACH_RUN(from, to) {
        weight_start(from);
        EACH_QUAD(at, from, to) {
            load(at, to - at, h, g);
            write(at, to - at, h, g, averages);
        }
    }
}

void main() {
    take(TEAM_INDEX);
    if (mean_present) centre = mean_load(ROW(rstd));
    scale = rstd_load(ROW(rstd));
    if (HELD > 0u) from_registers();
    else from_memory();
}
