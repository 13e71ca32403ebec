// A depthwise convolution of each token with the TAPS - 1 before it. Those that precede the call
// come from the sequence's state. An invocation takes four channels of a run of tokens, and slides
// a window over them. The one with a sequence's last run stores its window as the new state.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, sequences, places, channels, run, rows;
    uint x_offset, x_sequence, x_token, x_step;
    uint y_offset, y_sequence, y_token, y_step;
    uint weight_offset, weight_step, weight_tap, bias_offset;
    uint slots_offset, slots_sequence, slots_step, states_offset;
} push;
layout(constant_id = 9) const uint TAPS = 4;
layout(constant_id = 10) const uint ACTIVATION = 0;

#include "include/elements.glsl"
#include "include/activations.glsl"
INPUT(0, x)
INPUT(1, weight)
INPUT(2, bias)
INPUT(3, slots)
INOUT(4, states)
OUTPUT(5, y)
#include "recurrent/slots.glsl"

const uint HISTORY = TAPS - 1u;

uint sequence, channel, count;  // `count` channels remain from this invocation's first
Slot slot;

uint state_index(uint row, uint age) { return (row * HISTORY + age) * push.channels + channel; }

// The input at a place of the sequence. The state takes the places just before the first token.
vec4 input_at(int place) {
    int token = place - int(slot.padding);
    if (token >= 0) {
        uint at = sequence * push.x_sequence + uint(place) * push.x_token + channel * push.x_step;
        return x_load4(at, push.x_step, count);
    }
    if (!slot.has_source || token < -int(HISTORY)) return vec4(0);
    return states_load4(state_index(slot.source, uint(token + int(HISTORY))), 1u, count);
}

void main() {
    uint quads = ceil_div(push.channels, 4u), runs = ceil_div(push.places, push.run);
    sequence = INVOCATION / quads / runs;
    if (sequence >= push.sequences) return;
    channel = INVOCATION % quads * 4u;
    count = push.channels - channel;
    slot = slot_of(sequence);
    uint begin = INVOCATION / quads % runs * push.run, end = min(begin + push.run, push.places);

    vec4 weights[TAPS], window[TAPS];
    UNROLL for (uint j = 0u; j < TAPS; j++) {
        weights[j] = weight_load4(channel * push.weight_step + j * push.weight_tap, push.weight_step, count);
    }
    UNROLL for (uint j = 0u; j < HISTORY; j++) window[j] = input_at(int(begin + j) - int(HISTORY));
    vec4 bias = bias_present ? bias_load4(channel, 1u, count) : vec4(0);

    for (uint place = begin; place < end; place++) {
        window[HISTORY] = input_at(int(place));
        vec4 sum = vec4(0);
        UNROLL for (uint j = 0u; j < TAPS; j++) sum += weights[j] * window[j];
        vec4 result = place < slot.padding ? vec4(0) : activate(sum + bias, ACTIVATION);
        y_store4(sequence * push.y_sequence + place * push.y_token + channel * push.y_step, push.y_step, count, result);
        UNROLL for (uint j = 0u; j < HISTORY; j++) window[j] = window[j + 1u];
    }
    if (end == push.places && slot.has_target) {
        UNROLL for (uint j = 0u; j < HISTORY; j++) states_store4(state_index(slot.target, j), 1u, count, window[j]);
    }
}
