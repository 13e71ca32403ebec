// Each row over its length, or over eps if that is more. A team takes a row, which it holds in
// registers or reads twice; see teams.glsl and segments.glsl.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, segments;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint partials_offset, partials_step0, partials_step1;
    float eps;
} push;
layout(constant_id = 13) const bool SQUARED = true;  // else the length is the sum of magnitudes

#include "include/elements.glsl"
#include "include/mathematics.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
INOUT(2, partials)
#include "include/segments.glsl"

float terms(vec4 v) { return total(SQUARED ? v * v : op_absolute(v)); }

vec4 factor(float sum) {
    return op_divide(vec4(1), op_maximum(SQUARED ? op_sqrt(vec4(sum)) : vec4(sum), vec4(push.eps)));
}

void main() {
    take(TEAM_INDEX);
    float sum = 0.0;
    if (HELD > 0u) {
        vec4 row[SLOTS];
        EACH_HELD(k, at) sum += terms(row[k] = LOAD(x, at, REST(at)));
        vec4 by = factor(team_sum(sum));
        EACH_HELD(k, at) STORE(y, at, REST(at), row[k] * by);
        return;
    }
    if (PHASE == APPLY) EACH_SEGMENT(s) sum += partial(s).x;
    else EACH_QUAD(at, begin, end) sum += terms(LOAD(x, at, end - at));
    sum = team_sum(sum);
    if (PHASE == MEASURE) {
        put_partial(vec2(sum));
        return;
    }
    vec4 by = factor(sum);
    EACH_QUAD(at, begin, end) STORE(y, at, end - at, LOAD(x, at, end - at) * by);
}
