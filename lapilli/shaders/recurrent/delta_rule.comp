// The gated delta rule, for one token or for a prompt's chunk.
//
// A head's state has a row for each element of the value, and the rows never mix. So a team of TEAM
// invocations keeps one row in its registers for the whole call, and a workgroup has TEAMS rows of
// one head. Tokens go in blocks of TEAMS. First each team stages one token in shared memory: its
// normalised query and key, its gates, and this workgroup's part of its value. Then all teams walk
// through the block. A token needs one sum over the team, since with u = beta (v - decay s.k) the
// new row is decay s + u k, and its product with the query is decay s.q + u k.q.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, places, rows, heads, key_heads, key_dim, value_dim;
    uint qkv_offset, qkv_sequence, qkv_token, qkv_step;
    uint a_offset, b_offset, a_log_offset, dt_bias_offset;
    uint slots_offset, slots_sequence, slots_step, states_offset, y_offset;
} push;

#include "include/elements.glsl"
#include "include/mathematics.glsl"
INPUT(0, qkv)
INPUT(1, a)
INPUT(2, b)
INPUT(3, a_log)
INPUT(4, dt_bias)
INPUT(5, slots)
INOUT(6, states)
OUTPUT(7, y)
#include "recurrent/slots.glsl"
#define Sum vec2
#include "recurrent/teams.glsl"

const uint TOKEN_QUADS = TEAM * KEY_QUADS;
const float EPSILON = 1e-6;

shared vec4 queries[TEAMS * TOKEN_QUADS], keys[TEAMS * TOKEN_QUADS];
shared vec4 gates[TEAMS];  // for each token: its decay, its beta, and k.q
shared float values[TEAMS * TEAMS], results[TEAMS * TEAMS];  // by token, and then by row

uint sequence, head, first_row;

uint state_index(uint state, uint i) {
    return ((state * push.heads + head) * push.value_dim + first_row + team) * push.key_dim + element_of(i);
}

// Stages the token at this place. A team that has none still takes part in the sums.
void stage(uint place) {
    bool is_token = place < push.places;
    uint token = sequence * push.qkv_sequence + place * push.qkv_token;
    uint key_size = push.key_heads * push.key_dim, key_start = head / (push.heads / push.key_heads) * push.key_dim;
    vec4 q[KEY_QUADS], k[KEY_QUADS];
    vec2 squares = vec2(0);
    float product = 0.0;
    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
        uint count = is_token ? left(push.key_dim, element_of(i)) : 0u, at = key_start + element_of(i);
        q[i] = qkv_load4(token + at * push.qkv_step, push.qkv_step, count);
        k[i] = qkv_load4(token + (key_size + at) * push.qkv_step, push.qkv_step, count);
        squares += vec2(dot(q[i], q[i]), dot(k[i], k[i]));
        product += dot(q[i], k[i]);
    }
    vec2 scales = inversesqrt(team_sum(squares) + EPSILON);
    scales.x *= inversesqrt(float(push.key_dim));
    product = team_sum(vec2(product)).x * scales.x * scales.y;
    if (!is_token) return;

    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
        queries[team * TOKEN_QUADS + i * TEAM + member] = q[i] * scales.x;
        keys[team * TOKEN_QUADS + i * TEAM + member] = k[i] * scales.y;
    }
    uint value_start = 2u * key_size + head * push.value_dim + first_row;
    for (uint row = member; row < TEAMS; row += TEAM) {
        bool exists = first_row + row < push.value_dim;
        values[team * TEAMS + row] = exists ? qkv_load(token + (value_start + row) * push.qkv_step) : 0.0;
    }
    if (member == 0u) {
        uint at = (sequence * push.places + place) * push.heads + head;
        vec4 rate = op_exp(vec4(a_log_load(head))) * op_softplus(vec4(a_load(at) + dt_bias_load(head)));
        gates[team] = vec4(op_exp(-rate).x, op_sigmoid(vec4(b_load(at))).x, product, 0.0);
    }
}

// Stores this workgroup's part of one token's result: the team's staged one, or zeros for padding.
void store_result(uint place, bool is_padding) {
    uint start = ((sequence * push.places + place) * push.heads + head) * push.value_dim + first_row;
    for (uint row = member; row < min(TEAMS, push.value_dim - first_row); row += TEAM) {
        float result = 0.0;
        if (!is_padding) result = results[team * TEAMS + row];
        y_store(start + row, result);
    }
}

void main() {
    uint groups_per_head = ceil_div(push.value_dim, TEAMS);
    join_team();
    first_row = GROUP % groups_per_head * TEAMS;
    head = GROUP / groups_per_head % push.heads;
    sequence = GROUP / groups_per_head / push.heads;
    Slot slot = slot_of(sequence);
    uint row_length = first_row + team < push.value_dim ? push.key_dim : 0u;

    vec4 state[KEY_QUADS];
    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
        uint count = slot.has_source ? left(row_length, element_of(i)) : 0u;
        state[i] = states_load4(state_index(slot.source, i), 1u, count);
    }
    for (uint place = team; place < slot.padding; place += TEAMS) store_result(place, true);

    for (uint start = slot.padding; start < push.places; start += TEAMS) {
        stage(start + team);
        barrier();
        uint tokens = min(TEAMS, push.places - start);
        for (uint token = 0u; token < tokens; token++) {
            vec4 k[KEY_QUADS];
            vec2 products = vec2(0);  // s.k and s.q
            UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
                uint at = token * TOKEN_QUADS + i * TEAM + member;
                k[i] = keys[at];
                products += vec2(dot(state[i], k[i]), dot(state[i], queries[at]));
            }
            float kept = gates[token].x, beta = gates[token].y, key_by_query = gates[token].z;
            products = kept * team_sum(products);
            float update = beta * (values[token * TEAMS + team] - products.x);
            UNROLL for (uint i = 0u; i < KEY_QUADS; i++) state[i] = kept * state[i] + update * k[i];
            if (member == 0u) results[token * TEAMS + team] = products.y + update * key_by_query;
        }
        barrier();
        if (team < tokens) store_result(start + team, false);
    }

    UNROLL for (uint i = 0u; i < KEY_QUADS; i++) {
        uint count = slot.has_target ? left(row_length, element_of(i)) : 0u;
        states_store4(state_index(slot.target, i), 1u, count, state[i]);
    }
}
