// Flash decoding: attention for a few queries, which is bound by reading the keys and values once.
//
// A workgroup's ROWS are the TILE_QUERIES queries of TILE_HEADS heads that share their keys. It takes
// blocks of 64 keys, as 16 runs of four, and divides each of the three steps among its invocations anew:
//   S = Q K^T       A team of 8 takes a run. Its members load neighbouring elements of each key.
//   P = exp(S - m)  An invocation takes one run for one row, and adds up the team's partial products.
//   O += P V        An invocation takes four columns of the values, in every SLICES-th run.
// The steps meet in shared memory, so the kernel needs no subgroup operation or size.
#version 450
#include "include/common.glsl"
#include "attention/operands.glsl"
#include "include/vec8.glsl"

layout(constant_id = 16) const bool KEYS_IN_VEC8S = false;  // a member loads 8 elements at once, not 4
const uint TEAM = 8, RUNS = GROUP_SIZE / TEAM, SLICES = GROUP_SIZE / VALUE_VEC4S;
const uint LOAD_VEC4S = KEYS_IN_VEC8S ? 2u : 1u;
const uint CHUNK_VEC4S = LOAD_VEC4S * TEAM;     // of a key, that a team loads at once
const uint RUNS_AT_ONCE = 2;                    // whose values an invocation loads together
const uint RUN_PITCH = TEAM + 1u;               // odd, to keep neighbouring runs in different banks
const uint NOT_STORED = 0x80000000u;

shared vec4 queries[ROWS * KEY_VEC4S];          // a chunk has its members' first vec4s, and then their second
shared vec4 partials[ROWS * RUNS * RUN_PITCH];  // each invocation's products, and in the end its accumulator
shared vec4 probabilities[ROWS * RUNS];         // not normalised
shared float statistics[ROWS * RUNS];           // each run's highest score, and in the end its running sum
shared float rescales[ROWS], row_maxima[ROWS];
shared uvec4 run_slots[PAGED ? RUNS : 1u];

uint partial_index(uint row, uint run, uint member) { return (row * RUNS + run) * RUN_PITCH + member; }

// Returns the slots of the four keys from `key` on, each as one word.
uvec4 slots_from(uint key) {
    uvec4 words;
    UNROLL for (uint i = 0; i < 4u; i++) {
        Slot slot = slot_of(key + i);
        words[i] = slot.row | (slot.stored ? 0u : NOT_STORED);
    }
    return words;
}

void stage_queries() {
    for (uint i = LANE; i < ROWS * KEY_VEC4S; i += GROUP_SIZE) {
        uint row = i / KEY_VEC4S, part = i % KEY_VEC4S, within = part % CHUNK_VEC4S;
        uint d = 4u * (part - within + within % TEAM * LOAD_VEC4S + within / TEAM);
        uint query = min(first_query + row % TILE_QUERIES, push.queries - 1u);
        uint start = q_base + row / TILE_QUERIES * push.q_head + query * push.q_row;
        queries[i] = q_load4(start + d * push.q_step, push.q_step, left(push.head_dim, d));
    }
}

// Loads LOAD_VEC4S vec4s of a key, from element d on.
mat2x4 load_key_part(uint slot_row, uint d) {
    if (!KEYS_IN_VEC8S) return mat2x4(load_key(Slot(slot_row, true), d), vec4(0));
    if (QUANTIZED) return dequantized(fetch_q8_vec8(slot_row, KEYS, k_base + d), KEYS);
    return widened(VEC8_BITS(k, k_base + slot_row * push.k_row + d), k_type);
}

// Leaves in `partials` this member's share of the dot products of a run's keys with each row's query.
void multiply_keys(uvec4 slots, uint run, uint member) {
    vec4 products[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) products[r] = vec4(0);
    [[dont_unroll]] for (uint chunk = 0; 4u * (chunk + member * LOAD_VEC4S) < push.head_dim; chunk += CHUNK_VEC4S) {
        mat2x4 keys[4];
        UNROLL for (uint i = 0; i < 4u; i++) keys[i] = load_key_part(slots[i] & ~NOT_STORED, 4u * (chunk + member * LOAD_VEC4S));
        UNROLL for (uint j = 0; j < LOAD_VEC4S; j++) UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 query = queries[r * KEY_VEC4S + chunk + j * TEAM + member];
            UNROLL for (uint e = 0; e < 4u; e++) products[r] += query[e] * vec4(keys[0][j][e], keys[1][j][e], keys[2][j][e], keys[3][j][e]);
        }
    }
    bvec4 has_no_page = PAGED ? greaterThanEqual(slots, uvec4(NOT_STORED)) : bvec4(false);
    UNROLL for (uint r = 0; r < ROWS; r++) partials[partial_index(r, run, member)] = mix(products[r], vec4(0), has_no_page);
}

// Loads four columns of a run's values. Those of a key that is not stored are zeros.
mat4 load_values(uvec4 slots, uint column) {
    mat4 values;
    UNROLL for (uint i = 0; i < 4u; i++) {
        uint row = slots[i] & ~NOT_STORED, count = v_pattern == QUADS ? 4u : push.value_dim - column;
        vec4 value = QUANTIZED ? load_q8_vec4(row, VALUES, v_base + column)
                               : v_load4(v_base + row * push.v_row + column * push.v_step, push.v_step, count);
        values[i] = mix(vec4(0), value, bvec4(slots[i] < NOT_STORED));
    }
    return values;
}

// Adds P V for this invocation's slice of the block that begins at `key`.
void accumulate(inout vec4 accumulator[ROWS], uint key) {
    uint column = first_column + LANE % VALUE_VEC4S * 4u, runs = min(RUNS, ceil_div(key_end - key, 4u));
    if (column >= push.value_dim) return;
    UNROLL for (uint r = 0; r < ROWS; r++) accumulator[r] *= rescales[r];
    // RUNS must be a multiple of this loop's stride. tiles.py sees to that, with VALUE_VEC4S >= 16.
    [[dont_unroll]] for (uint first_run = LANE / VALUE_VEC4S; first_run < runs; first_run += RUNS_AT_ONCE * SLICES) {
        mat4 values[RUNS_AT_ONCE];
        UNROLL for (uint i = 0; i < RUNS_AT_ONCE; i++) {
            uint run = first_run + i * SLICES;
            values[i] = load_values(PAGED ? run_slots[run] : slots_from(key + 4u * run), column);
        }
        UNROLL for (uint i = 0; i < RUNS_AT_ONCE; i++) UNROLL for (uint r = 0; r < ROWS; r++) {
            vec4 p = probabilities[r * RUNS + first_run + i * SLICES];
            UNROLL for (uint j = 0; j < 4u; j++) accumulator[r] += p[j] * values[i][j];
        }
    }
}

// Adds up the slices' accumulators and the runs' sums, and stores the result.
void store_rows() {
    uint first_head = flat_head;
    for (uint i = LANE; i < ROWS * VALUE_VEC4S; i += GROUP_SIZE) {
        uint row = i / VALUE_VEC4S, part = i % VALUE_VEC4S;
        float sum = 0.0;
        vec4 accumulated = vec4(0);
        UNROLL for (uint run = 0; run < RUNS; run++) sum += statistics[row * RUNS + run];
        UNROLL for (uint slice = 0; slice < SLICES; slice++) accumulated += partials[row * GROUP_SIZE + slice * VALUE_VEC4S + part];
        flat_head = first_head + row / TILE_QUERIES;
        store_output(first_query + row % TILE_QUERIES, first_column + 4u * part, accumulated, row_maxima[row], sum);
    }
}

void main() {
    locate_tile();
    if (split >= used_splits) return;
    stage_queries();
    barrier();
    uint row = LANE / RUNS, run = LANE % RUNS;  // of this invocation's part in the softmax
    mask_base += row / TILE_QUERIES * push.mask_head;
    float running_max = LEAST_SCORE, running_sum = 0.0;  // the sum is over this run's keys only
    vec4 accumulator[ROWS];
    UNROLL for (uint r = 0; r < ROWS; r++) accumulator[r] = vec4(0);

    for (uint key = key_begin; key < key_end; key += BLOCK_KEYS) {
        if ((mask_flags(key, BLOCK_KEYS) & ANY_VISIBLE) == 0u) continue;
        uvec4 slots = slots_from(key + LANE / TEAM * 4u);
        multiply_keys(slots, LANE / TEAM, LANE % TEAM);
        barrier();

        if (PAGED && LANE % TEAM == 0u) run_slots[LANE / TEAM] = slots;
        vec4 scores = vec4(0);
        if (row < ROWS) {
            UNROLL for (uint member = 0; member < TEAM; member++) scores += partials[partial_index(row, run, member)];
            scores = masked_scores(scores, first_query + row % TILE_QUERIES, key + 4u * run, running_sum);
            statistics[LANE] = max_of(scores);
        }
        barrier();
        if (row < ROWS) {
            float old_max = running_max;
            UNROLL for (uint other = 0; other < RUNS; other++) running_max = max(running_max, statistics[row * RUNS + other]);
            float rescale = fast_exp_below(old_max, running_max);
            vec4 p = fast_exp_below(scores, running_max, 0.0);
            running_sum = running_sum * rescale + total(p);
            probabilities[LANE] = p;
            if (run == 0u) rescales[row] = rescale;
        }
        barrier();
        accumulate(accumulator, key);
    }

    UNROLL for (uint r = 0; r < ROWS; r++) partials[r * GROUP_SIZE + LANE] = accumulator[r];
    if (row < ROWS) statistics[LANE] = running_sum;
    if (row < ROWS && run == 0u) row_maxima[row] = running_max;
    barrier();
    store_rows();
}
