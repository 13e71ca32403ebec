// softmax, or its logarithm, along each row. A team takes a row, which it holds in registers or
// reads twice; see teams.glsl and segments.glsl.
// As in PyTorch, a row whose maximum is NaN or infinite is NaN throughout.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, segments;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint partials_offset, partials_step0, partials_step1;
} push;
layout(constant_id = 13) const bool LOGARITHM = false;

#include "include/elements.glsl"
#include "include/activations.glsl"
#include "include/teams.glsl"
INPUT(0, x)
OUTPUT(1, y)
INOUT(2, partials)
#include "include/segments.glsl"
#include "reduce/exponentials.glsl"

// What turns exp(x - top), or x - top, into the result.
float normaliser() { return LOGARITHM ? log(sum) : 1.0 / sum; }

void write(uint at, vec4 v, float by) {
    v = LOGARITHM ? v - by : v * by;
    STORE(y, at, REST(at), abs(top) < 0x7F800000 ? v : vec4(NAN));
}

void from_registers() {
    vec4 row[SLOTS];
    EACH_HELD(k, at) {
        row[k] = LOAD(x, at, REST(at));
        top = max(top, top_of(row[k], REST(at)));
    }
    top = team_max(top);
    EACH_HELD(k, at) {
        PRECISE vec4 below = pin(row[k] - ranked(top));
        vec4 weight = decay(below);
        sum += total(only(REST(at), weight));
        row[k] = LOGARITHM ? below : weight;
    }
    sum = team_sum(sum);
    float by = normaliser();
    EACH_HELD(k, at) write(at, row[k], by);
}

void from_memory() {
    measure_exponentials();
    if (PHASE == MEASURE) return;
    float by = normaliser();
    EACH_QUAD(at, begin, end) {
        PRECISE vec4 below = pin(LOAD(x, at, end - at) - ranked(top));
        write(at, LOGARITHM ? below : decay(below), by);
    }
}

void main() {
    take(TEAM_INDEX);
    if (HELD > 0u) from_registers();
    else from_memory();
}
