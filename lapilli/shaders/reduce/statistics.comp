// Reductions that carry two numbers, so that they read a row once: its mean and the sum of squares
// about it, or its top and the sum of exp(element - top). A team takes a segment (teams.glsl).
// Where a row has several, a second dispatch gives it one team, which merges them (segments.glsl).
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, segments, measured;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1;
    uint partials_offset, partials_step0, partials_step1;
    uint target_offset, target_step0, target_step1;
    uint fault_offset, fault_code;
    int ignored;
    float divisor;
} push;
const uint VARIANCE = 0, DEVIATION = 1, LOGSUMEXP = 2;
layout(constant_id = 13) const uint KIND = 0;

#include "include/elements.glsl"
#include "include/functions.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
INOUT(2, partials)
INPUT(3, target)  // with it, LOGSUMEXP is less the element that it names
INOUT(4, fault)
#include "include/segments.glsl"
#include "index/faults.glsl"
#include "reduce/exponentials.glsl"

// Chan, Golub and LeVeque's merge of `more` elements of mean `centre` into those so far.
vec4 count = vec4(0), mean = vec4(0), squares = vec4(0);
void merge(vec4 more, vec4 centre, vec4 its_squares) {
    count += more;
    vec4 delta = mix(centre - mean, vec4(0), equal(more, vec4(0))), share = more / max(count, 1.0);
    mean += delta * share;
    squares += its_squares + delta * (count - more) * share * delta;
}

void spread() {
    if (PHASE == APPLY) {
        EACH_SEGMENT(s) {
            vec2 other = partial(s);
            merge(vec4(min(push.measured, push.width - s * push.measured), 0, 0, 0), other.xxxx, vec4(other.y, 0, 0, 0));
        }
    } else {
        // Measuring from the row's first element is how the variance survives a large mean.
        vec4 origin = vec4(x_load(ROW(x)));
        EACH_QUAD(at, begin, end) merge(vec4(first(end - at)), op_subtract(LOAD(x, at, end - at), origin), vec4(0));
    }
    float centre = team_sum(dot(count, mean)) / float(max(end - begin, 1u));
    float whole = team_sum(total(squares + count * (mean - centre) * (mean - centre)));
    vec4 variance = op_divide(vec4(whole), vec4(push.divisor));
    if (PHASE == MEASURE) put_partial(vec2(centre, whole));
    else if (leader) y_store(ROW(y), (KIND == DEVIATION ? op_sqrt(variance) : variance).x);
}

void log_sum_exp() {
    measure_exponentials();
    if (PHASE == MEASURE || !leader) return;
    float less = 0.0;
    if (target_present) {
        int index = target_int(ROW(target));
        if (index == push.ignored || uint(index) >= push.width) {
            if (index != push.ignored) report_index(index, push.width);
            y_store(ROW(y), 0.0);
            return;
        }
        less = x_load(AT(x, uint(index)));
    }
    vec4 result = op_add(op_subtract(vec4(ranked(top)), vec4(less)), op_log(vec4(sum)));
    y_store(ROW(y), abs(top) < 0x7F800000 ? result.x : target_present ? NAN : ranked(top));
}

void main() {
    take(TEAM_INDEX);
    if (KIND == LOGSUMEXP) log_sum_exp();
    else spread();
}
