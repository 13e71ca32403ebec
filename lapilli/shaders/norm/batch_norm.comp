// y = (x - mean) / sqrt(variance + eps) * weight + bias, with one value of each per channel.
// A row is one channel of one sample; with ALONG it is a sample, and each element a channel.
// A team takes a segment of a row (teams.glsl).
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment;
    uint x_offset, x_step0, x_step1, x_step;
    uint y_offset, y_step0, y_step1, y_step;
    uint mean_offset, variance_offset, weight_offset, bias_offset;
    float eps;
} push;
layout(constant_id = 13) const bool ALONG = false;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, x)
INPUT(1, mean)
INPUT(2, variance)
INPUT(3, weight)
INPUT(4, bias)
OUTPUT(5, y)

vec4 centre, scale, shift;

#define OF_CHANNEL(NAME) (ALONG ? NAME##_load4(at, 1u, end - at) : vec4(NAME##_load(cell.y)))
void load_channel(uint at) {
    centre = OF_CHANNEL(mean);
    scale = inversesqrt(OF_CHANNEL(variance) + push.eps);
    if (weight_present) scale *= OF_CHANNEL(weight);
    shift = vec4(0);
    if (bias_present) shift = OF_CHANNEL(bias);
}

void main() {
    take(TEAM_INDEX);
    if (!ALONG) load_channel(0u);
    EACH_QUAD(at, begin, end) {
        if (ALONG) load_channel(at);
        // Folding the mean into the shift would cancel where it is large.
        PRECISE vec4 centred = pin(LOAD(x, at, end - at) - centre);
        STORE(y, at, end - at, centred * scale + shift);
    }
}
