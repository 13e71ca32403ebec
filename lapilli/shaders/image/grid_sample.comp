// Samples x [images, channels, height, width] at the places in grid [images, pixels, 2], for
// y [images, channels, pixels]. An invocation finds one place's taps, and takes a run of channels.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, images, channels, pixels, run, height, width;
    uint x_offset, x_step0, x_step1, x_step2, x_step3;
    uint grid_offset, grid_step0, grid_step1, grid_step2, y_offset;
} push;
const uint ZEROS = 0, BORDER = 1, REFLECTION = 2;
layout(constant_id = 10) const uint PADDING = 0;
layout(constant_id = 11) const bool CORNERS = false;  // -1 and 1 are the outer pixels' centres

#include "include/elements.glsl"
#include "include/mathematics.glsl"
#include "image/filters.glsl"
INPUT(0, x)
INPUT(1, grid)
OUTPUT(2, y)

const uint TAPS = 1u << FILTER;

vec4 padded(vec4 at, float size) {
    if (PADDING == ZEROS) return at;
    if (PADDING == REFLECTION) {
        float edge = CORNERS ? 0.0 : 0.5, span = max(size - 1.0 + 2.0 * edge, 1.0);
        vec4 far = abs(at + edge);
        at = abs(far - 2.0 * span * floor(far / (2.0 * span) + 0.5)) - edge;
    }
    return clamp(at, 0.0, size - 1.0);
}

struct Taps { uvec4 places; vec4 weights; bvec4 inside; };

Taps taps_at(float given, uint pixels, uint stride) {
    float size = float(pixels), unit = 0.5 * (with_sign_of(vec4(given), size_up_to(vec4(given), 1e6)).x + 1.0);
    vec4 centre = vec4(CORNERS ? unit * (size - 1.0) : unit * size - 0.5);
    // A cubic pads each of its taps, and the others pad the place itself.
    if (FILTER != CUBIC) centre = padded(centre, size);
    vec4 at = FILTER == NEAREST ? op_round(centre) : floor(centre) + vec4(0, 1, 2, 3) - float(FILTER == CUBIC);
    vec4 weights = FILTER == NEAREST ? vec4(1) : weights_at(at - centre, -0.75);
    if (FILTER == CUBIC) at = padded(at, size);
    vec4 within = clamp(at, 0.0, size - 1.0);
    return Taps(uvec4(within) * stride, weights, equal(at, within));
}

void main() {
    uint pixel = INVOCATION % push.pixels, rest = INVOCATION / push.pixels, runs = ceil_div(push.channels, push.run);
    uint image = rest / runs, first_channel = rest % runs * push.run;
    if (image >= push.images) return;
    uint given = image * push.grid_step0 + pixel * push.grid_step1;
    vec2 place = vec2(grid_load(given), grid_load(given + push.grid_step2));
    Taps across = taps_at(place.x, push.width, push.x_step3), down = taps_at(place.y, push.height, push.x_step2);
    for (uint channel = first_channel; channel < min(first_channel + push.run, push.channels); channel++) {
        float sum = 0.0;
        UNROLL for (uint tap = 0; tap < TAPS * TAPS; tap++) {
            uint i = tap / TAPS, j = tap % TAPS;
            float value = x_load(image * push.x_step0 + channel * push.x_step1 + down.places[i] + across.places[j]);
            sum += down.weights[i] * across.weights[j] * (down.inside[i] && across.inside[j] ? value : 0.0);
        }
        y_store((image * push.channels + channel) * push.pixels + pixel, all(is_finite(place.xyxy)) ? sum : NAN);
    }
}
