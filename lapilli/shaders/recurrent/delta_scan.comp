// The delta rule's recurrence alone, which ops/recurrent/delta_scan.py describes.
// A team keeps one row of one state for all chunks, and a workgroup has TEAMS rows of that state. Its
// teams all read the same token, so nothing is staged. Each token is loaded during the one before it.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, chunks, chunk_size, key_dim, value_dim;
    uint keys_offset, keys_batch, keys_token, keys_step, values_offset, values_batch, values_token, values_step;
    uint increments_offset, increments_batch, increments_chunk, increments_row, increments_step;
    uint beta_offset, log_decay_offset, reads_offset, ends_offset;
} push;

#include "include/elements.glsl"
#include "include/activations.glsl"
INPUT(0, keys)
INPUT(1, values)
INPUT(2, beta)
INPUT(3, log_decay)
INPUT(4, increments)
OUTPUT(5, reads)
OUTPUT(6, ends)
#define Sum float
#include "recurrent/teams.glsl"

uint batch, row, tokens;
vec4 next_key[KEY_QUADS];
float next_value, next_beta;

void fetch_token(uint token) {
    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
        uint at = batch * push.keys_batch + token * push.keys_token + element_of(i) * push.keys_step;
        next_key[i] = keys_load4(at, push.keys_step, left(push.key_dim, element_of(i)));
    }
    next_value = values_load(batch * push.values_batch + token * push.values_token + row * push.values_step);
    next_beta = beta_load(batch * tokens + token);
}

void main() {
    join_team();
    uint groups_per_state = ceil_div(push.value_dim, TEAMS), own_row = GROUP % groups_per_state * TEAMS + team;
    bool has_row = own_row < push.value_dim;  // a team without one repeats the last, and stores nothing
    batch = GROUP / groups_per_state;
    row = min(own_row, push.value_dim - 1u);
    tokens = push.chunks * push.chunk_size;

    vec4 state[KEY_QUADS];
    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) state[i] = vec4(0);
    fetch_token(0u);
    for (uint chunk = 0u; chunk < push.chunks; chunk++) {
        uint increment = batch * push.increments_batch + chunk * push.increments_chunk + row * push.increments_row;
        uint gap = (batch * push.chunks + chunk) * (push.chunk_size + 1u);
        float kept = op_exp(vec4(log_decay_load(gap))).x;
        UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
            uint at = increment + element_of(i) * push.increments_step;
            state[i] = kept * (state[i] + increments_load4(at, push.increments_step, left(push.key_dim, element_of(i))));
        }
        for (uint token = chunk * push.chunk_size; token < (chunk + 1u) * push.chunk_size; token++) {
            vec4 key[KEY_QUADS];
            UNROLL for (uint i = 0u; i < KEY_QUADS; i++) key[i] = next_key[i];
            float value = next_value, strength = next_beta, log_kept = log_decay_load(++gap);
            fetch_token(min(token + 1u, tokens - 1u));
            float read = 0.0;
            UNROLL for (uint i = 0u; i < KEY_QUADS; i++) read += dot(state[i], key[i]);
            read = team_sum(read);
            if (has_row && member == 0u) reads_store((batch * tokens + token) * push.value_dim + row, read);
            float update = value - strength * read;
            kept = op_exp(vec4(log_kept)).x;
            UNROLL for (uint i = 0u; i < KEY_QUADS; i++) state[i] = kept * (state[i] + update * key[i]);
        }
        UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
            uint at = ((batch * push.chunks + chunk) * push.value_dim + row) * push.key_dim + element_of(i);
            ends_store4(at, 1u, has_row ? left(push.key_dim, element_of(i)) : 0u, state[i]);
        }
    }
}
