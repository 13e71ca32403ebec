// Attention through shared memory: the default on GPUs, and able to take any width.
// The invocations form rows of 8. For each 32 keys, one scores 4 keys for its ROWS queries, then
// adds all 32 weighted values to its eighth of the columns.
#version 450
#include "include/common.glsl"
#include "attention/operands.glsl"

const uint KEYS = 32, ACROSS = 8, DOWN = GROUP_SIZE / ACROSS;
const uint COLUMNS = VALUE_QUADS / ACROSS;
// Odd pitches, and key j at j % 4 * 8 + j / 4, keep the lanes of a read in different banks.
const uint QUERY_PITCH = TILE_QUERIES + 1u, KEY_PITCH = KEYS + 1u, WEIGHT_PITCH = ACROSS + 1u;
shared vec4 queries[KEY_QUADS * QUERY_PITCH];
shared vec4 staged[(KEY_QUADS > VALUE_QUADS ? KEY_QUADS : VALUE_QUADS) * KEY_PITCH];  // keys, then values
shared vec4 weights[TILE_QUERIES * WEIGHT_PITCH];
shared float shares[TILE_QUERIES * ACROSS];

void stage_queries(uint d) {
    for (uint i = LANE; i < TILE_QUERIES * KEY_QUADS; i += GROUP_SIZE) {
        uint row = i / KEY_QUADS, quad = i % KEY_QUADS;
        queries[quad * QUERY_PITCH + row] = query_quad(first_query + row, d + 4u * quad);
    }
}

void stage_keys(uint key, uint d) {
    for (uint i = LANE; i < KEYS * KEY_QUADS; i += GROUP_SIZE) {
        uint row = i / KEY_QUADS, quad = i % KEY_QUADS;
        staged[quad * KEY_PITCH + row % 4u * ACROSS + row / 4u] = key_quad(key + row, d + 4u * quad);
    }
}

void stage_values(uint key) {
    for (uint i = LANE; i < KEYS * VALUE_QUADS; i += GROUP_SIZE) {
        staged[i] = value_quad(key + i / VALUE_QUADS, first_value + 4u * (i % VALUE_QUADS));
    }
}

void main() {
    locate_tile();
    uint across = LANE % ACROSS, down = LANE / ACROSS;
    float top[ROWS], weight[ROWS];  // weight counts this invocation's keys only, until the end
    vec4 sums[ROWS * COLUMNS];
    UNROLL for (uint r = 0; r < ROWS; r++) { top[r] = LOWEST; weight[r] = 0.0; }
    UNROLL for (uint i = 0; i < ROWS * COLUMNS; i++) sums[i] = vec4(0);

    for (uint key = key_begin; key < key_end; key += KEYS) {
        vec4 scores[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) scores[r] = vec4(0);
        for (uint d = 0; d < push.width; d += 4u * KEY_QUADS) {
            barrier();
            if (key == key_begin || push.width > 4u * KEY_QUADS) stage_queries(d);
            stage_keys(key, d);
            barrier();
            [[dont_unroll]] for (uint quad = 0; quad < KEY_QUADS; quad++) {
                uint at = quad * KEY_PITCH + across;
                mat4 four = mat4(staged[at], staged[at + ACROSS], staged[at + 2u * ACROSS], staged[at + 3u * ACROSS]);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    scores[r] += queries[quad * QUERY_PITCH + r * DOWN + down] * four;
                }
            }
        }
        bvec4 kept[ROWS];
        UNROLL for (uint r = 0; r < ROWS; r++) {
            kept[r] = score(scores[r], first_query + r * DOWN + down, key + 4u * across);
            shares[(r * DOWN + down) * ACROSS + across] = highest(scores[r]);
        }
        barrier();
        stage_values(key);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            uint row = r * DOWN + down;
            float old = top[r];
            UNROLL for (uint j = 0; j < ACROSS; j++) top[r] = max(top[r], shares[row * ACROSS + j]);
            float rescale = weight_of(old, top[r]);
            vec4 mine = mix(vec4(0), weights_of(scores[r], top[r]), kept[r]);
            weights[row * WEIGHT_PITCH + across] = mine;
            weight[r] = weight[r] * rescale + total(mine);
            UNROLL for (uint c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] *= rescale;
        }
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < KEYS / 4u; quad++) {
            UNROLL for (uint c = 0; c < COLUMNS; c++) {
                uint at = 4u * quad * VALUE_QUADS + c * ACROSS + across;
                mat4 four = mat4(staged[at], staged[at + VALUE_QUADS], staged[at + 2u * VALUE_QUADS], staged[at + 3u * VALUE_QUADS]);
                UNROLL for (uint r = 0; r < ROWS; r++) {
                    sums[r * COLUMNS + c] += four * weights[(r * DOWN + down) * WEIGHT_PITCH + quad];
                }
            }
        }
    }

    UNROLL for (uint r = 0; r < ROWS; r++) shares[(r * DOWN + down) * ACROSS + across] = weight[r];
    barrier();
    UNROLL for (uint r = 0; r < ROWS; r++) {
        uint row = r * DOWN + down;
        float whole = 0.0;
        UNROLL for (uint j = 0; j < ACROSS; j++) whole += shares[row * ACROSS + j];
        UNROLL for (uint c = 0; c < COLUMNS; c++) {
            finish(first_query + row, first_value + 4u * (c * ACROSS + across), sums[r * COLUMNS + c], top[r], whole);
        }
    }
}
