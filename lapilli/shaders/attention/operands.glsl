// What the attention kernels share. They go through the keys once, and keep for each query its
// highest score so far, the sum of its weights and the weighted sum of values, so the scores are
// never stored. With `splits`, each run of keys gives its own y, for merge.comp.
//
// With a PAGE_SIZE, k and v lie in the pages of a cache, and `lengths` is its page table: for each
// sequence, its length and then its pages. ops/attention/paged.py describes both.
layout(push_constant) uniform Push {
    uint first_group, heads, queries, keys, width, value_width, splits;
    float scale;
    uint q_offset, q_batch, q_head, q_row, q_step;
    uint k_offset, k_batch, k_head, k_row, k_step;
    uint v_offset, v_batch, v_head, v_row, v_step;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step;
    uint y_offset, sinks_offset, blocks_offset, lengths_offset;
    ADDRESS_FIELDS
} push;
layout(constant_id = 9) const bool CAUSAL = false;
layout(constant_id = 10) const uint HEADS_PER_KEY = 1;
layout(constant_id = 11) const uint HEADS_PER_VALUE = 1;
layout(constant_id = 12) const uint TILE_QUERIES = 1;  // what one workgroup computes
layout(constant_id = 13) const uint VALUE_QUADS = 8;
layout(constant_id = 14) const uint KEY_QUADS = 8;  // how much of a key is held at once
layout(constant_id = 15) const uint ROWS = 1;       // queries per invocation
layout(constant_id = 24) const uint FOLD = 1;       // neighbouring heads that one workgroup takes
layout(constant_id = 28) const uint STEP_KEYS = 32;  // a run of keys starts at a multiple of it
layout(constant_id = 31) const uint WINDOW = 0;      // 0 is none
layout(constant_id = 32) const uint PLANES_PER_LENGTH = 0;  // 0 is all
layout(constant_id = 33) const uint PAGE_SIZE = 0;          // 0 is no pages
layout(constant_id = 35) const bool SPLIT = false;          // y holds partial results, for merge.comp
layout(constant_id = 36) const bool SINK_PER_QUERY = false;  // a head's queries stand for several heads

#include "include/elements.glsl"
#include "attention/weights.glsl"
INPUT(0, q)
INPUT(1, k)
INPUT(2, v)
INPUT(3, mask)
OUTPUT(4, y)
INPUT(5, sinks)
INPUT(6, blocks)
INPUT(7, lengths)

const bool PAGED = PAGE_SIZE > 0u, QUANTIZED = k_type == INT32;
const uint PAGE = PAGED ? PAGE_SIZE : 1u;
// The push constants are full. A paged call has no mask, so it has the use of that one's.
uint page_count() { return push.mask_batch; }

// This workgroup's share, set by locate_tile().
uint first_query, first_value, key_count, key_begin, key_end, split, plane;
uint q_base, k_base, v_base, mask_base, table_base;

// The keys that a query may see, by its position alone. The last query is at the last key.
uint first_seen(uint query) { return WINDOW > 0u ? left(query + 1u + key_count, push.queries + WINDOW) : 0u; }
uint past_seen(uint query) {
    if (!CAUSAL && WINDOW == 0u) return key_count;
    return left(query + (CAUSAL ? 1u : WINDOW) + key_count, push.queries);
}

void locate_tile() {
    uint tiles = ceil_div(push.queries, TILE_QUERIES);
    uint strips = ceil_div(push.value_width, 4u * VALUE_QUADS), rest = GROUP / tiles;
    first_query = GROUP % tiles * TILE_QUERIES;
    first_value = rest % strips * 4u * VALUE_QUADS;
    split = rest / strips % push.splits;
    plane = rest / strips / push.splits * FOLD;
    key_count = push.keys;
    table_base = PLANES_PER_LENGTH > 0u ? plane / PLANES_PER_LENGTH : 0u;
    if (PAGED) table_base *= 1u + push.keys / PAGE;
    if (lengths_present) key_count = uint(clamp(lengths_int(table_base), 0, int(push.keys)));
    uint begin = first_seen(first_query) / STEP_KEYS * STEP_KEYS, end = min(key_count, past_seen(first_query + TILE_QUERIES - 1u));
    uint run = ceil_div(left(WINDOW > 0u ? end : key_count, begin), push.splits * STEP_KEYS) * STEP_KEYS;
    key_begin = begin + split * run;
    key_end = min(key_begin + run, end);
    // A kernel may make one pass even over no keys, and that must stay inside them.
    if (WINDOW > 0u && key_begin >= key_end) key_begin = key_end = 0u;
    uint batch = plane / push.heads, head = plane % push.heads;
    q_base = batch * push.q_batch + head * push.q_head;
    k_base = batch * push.k_batch + head / HEADS_PER_KEY * push.k_head;
    v_base = batch * push.v_batch + head / HEADS_PER_VALUE * push.v_head;
    mask_base = batch * push.mask_batch + head * push.mask_head;
}

// The row of k and v that holds a key. If the key is past the end, or has no page, it is not
// `stored`, and the row is another that may be read.
struct Slot { uint row; bool stored; };

Slot slot_of(uint key) {
    if (!PAGED) return Slot(min(key, key_end - 1u), key < key_end);
    uint page = lengths_bits(table_base + 1u + min(key, push.keys - 1u) / PAGE);
    return Slot(min(page, page_count() - 1u) * PAGE + key % PAGE, key < key_end && page < page_count());
}

// A q8_0 row has its keys' bytes, its values' bytes, and for each 32 of them a word with the keys'
// scale and the values'. `side` is 0 for keys and 1 for values, and `element` counts over all heads.
const uint KEY_SIDE = 0, VALUE_SIDE = 1;
uint side_words() { return push.heads / HEADS_PER_KEY * push.width / 4u; }
uint q8_word(uint row, uint side, uint element) { return row * push.k_row + side * side_words() + element / 4u; }
float q8_scale(uint row, uint side, uint element) {
    return unpackHalf2x16(k_bits(row * push.k_row + 2u * side_words() + element / 32u))[side];
}
vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

vec4 q8_quad(uint row, uint side, uint element) {
    return signed_bytes(k_bits(q8_word(row, side, element))) * q8_scale(row, side, element);
}

mat2x4 q8_octet(uint row, uint side, uint element) {
    uvec2 words = words_of(k_pairs[(push.k_offset + q8_word(row, side, element)) >> 1]);
    return mat2x4(signed_bytes(words.x), signed_bytes(words.y)) * q8_scale(row, side, element);
}

// Quads of a row from element d, and zeros past the end of the row or of the keys.
vec4 query_quad(uint query, uint d) {
    uint row = q_base + min(query, push.queries - 1u) * push.q_row;
    return q_load4(row + d * push.q_step, push.q_step, left(push.width, d));
}

vec4 key_quad(Slot slot, uint d) {
    uint n = slot.stored ? left(push.width, d) : 0u;
    if (QUANTIZED) return n > 0u ? q8_quad(slot.row, KEY_SIDE, k_base + d) : vec4(0);
    return k_load4(k_base + slot.row * push.k_row + d * push.k_step, push.k_step, n);
}

vec4 value_quad(Slot slot, uint d) {
    uint n = slot.stored ? left(push.value_width, d) : 0u;
    if (QUANTIZED) return n > 0u ? q8_quad(slot.row, VALUE_SIDE, v_base + d) : vec4(0);
    return v_load4(v_base + slot.row * push.v_row + d * push.v_step, push.v_step, n);
}

// Turns a query's products with four keys into scores. Keys that it may not see get LOWEST.
bvec4 score(inout vec4 products, uint query, uint key) {
    bvec4 kept = first(left(min(key_end, past_seen(query)), key));
    if (WINDOW > 0u) kept = both(kept, not(first(left(first_seen(query), key))));
    products *= push.scale;
    if (mask_present) {
        uint place = mask_base + min(query, push.queries - 1u) * push.mask_row + key * push.mask_step;
        uvec4 bits = mask_bits4(place, push.mask_step, left(push.keys, key));
        if (mask_type == BOOL) {
            kept = both(kept, bvec4(bits));
        } else {
            vec4 added = as_floats(bits, mask_type);
            kept = both(kept, not(is_minus_infinity(added)));
            products += added;
        }
    }
    kept = both(kept, not(is_minus_infinity(products)));
    products = mix(vec4(LOWEST), products, kept);
    return kept;
}

float highest(vec4 s) { return max(max(s.x, s.y), max(s.z, s.w)); }

void finish(uint query, uint d, vec4 sums, float top, float weight) {
    if (query >= push.queries) return;
    uint row = (plane * push.queries + query) * push.splits + split;
    uint start = row * (SPLIT ? partial_length(push.value_width) : push.value_width);
    if (sinks_present) {
        uint head = plane % push.heads;
        add_sink(sums, top, weight, sinks_load(SINK_PER_QUERY ? head * push.queries + query : head));
    }
    y_store4(start + d, 1u, left(push.value_width, d), averaged(sums, weight));
    if (SPLIT && d == 0u) y_store4(start + statistics_start(push.value_width), 1u, 4u, vec4(top, weight, 0, 0));
}
