// What the flash attention kernels share: their operands, a workgroup's place, and masking.
//
// A workgroup takes a tile of queries through the keys, one block after another, with the online softmax
// of softmax.glsl. It computes a strip of the output's columns, which is usually all of them. The keys may
// be split among several workgroups, as in flash decoding, and merge.comp then joins their results.
// A dispatch has splits for all the keys that a cache could hold, and uses those that its keys need.
//
// With a PAGE_SIZE, k and v lie in the pages of a cache, and `lengths` is its page table: for each
// sequence, its length and then its pages. ops/attention/pages.py describes the cache.
layout(push_constant) uniform Push {
    uint first_group, heads, queries, keys, head_dim, value_dim, split_counts;
    float scale;
    uint q_offset, q_batch, q_head, q_row, q_step;
    uint k_offset, k_batch, k_head, k_row, k_step;
    uint v_offset, v_batch, v_head, v_row, v_step;
    uint mask_offset, mask_batch, mask_head, mask_row, mask_step;
    uint y_offset, sinks_offset, summary_offset, lengths_offset;
    ADDRESS_FIELDS
} push;
layout(constant_id = 9) const bool CAUSAL = false;
layout(constant_id = 10) const uint HEADS_PER_KEY = 1;
layout(constant_id = 11) const uint HEADS_PER_VALUE = 1;
layout(constant_id = 12) const uint TILE_QUERIES = 1;        // of each head, in a workgroup
layout(constant_id = 13) const uint VALUE_VEC4S = 8;         // in a workgroup's strip of columns
layout(constant_id = 14) const uint KEY_VEC4S = 8;           // of a key, that are held at once
layout(constant_id = 15) const uint ROWS = 1;                // the queries that an invocation works on
layout(constant_id = 24) const uint TILE_HEADS = 1;          // neighbouring heads in a workgroup
layout(constant_id = 28) const uint BLOCK_KEYS = 32;         // a split starts at a multiple of this
layout(constant_id = 31) const uint WINDOW = 0;              // 0 is none
layout(constant_id = 32) const uint HEADS_PER_LENGTH = 0;    // flat heads that share a length; 0 is all
layout(constant_id = 33) const uint PAGE_SIZE = 0;           // 0 is no pages
layout(constant_id = 35) const bool SPLIT = false;           // y holds partial results, for merge.comp
layout(constant_id = 36) const bool SINK_PER_QUERY = false;  // a head's queries stand for several heads
layout(constant_id = 37) const uint LONGEST_SPLIT = 4096;    // in keys, if the dispatch has splits enough
const uint SHORTEST_SPLIT = LONGEST_SPLIT < 64u ? LONGEST_SPLIT : 64u;

#include "include/elements.glsl"
#include "attention/softmax.glsl"
INPUT(0, q)
INPUT(1, k)
INPUT(2, v)
INPUT(3, mask)
OUTPUT(4, y)
INPUT(5, sinks)
INPUT(6, summary)  // of the mask, by mask_summary.comp
INPUT(7, lengths)

const bool PAGED = PAGE_SIZE > 0u, QUANTIZED = k_type == INT32;
const uint PAGE = PAGED ? PAGE_SIZE : 1u;
// The push constants are full. A paged call has no mask, so this takes the place of a mask's stride.
uint page_count() { return push.mask_batch; }
// For the same reason these share a word: the dispatch's splits, and how many of them fill the device.
uint split_count() { return SPLIT ? push.split_counts >> 8 : 1u; }
uint filling_splits() { return push.split_counts & 0xFFu; }

// locate_tile() sets these for the workgroup.
uint flat_head;                  // batch * heads + head
uint first_query, first_column;  // of its tile of the output
uint key_count;                  // of its sequence
uint split, key_begin, key_end;  // its part of those keys
uint used_splits;                // by its tile; a workgroup of a later split may return at once
uint q_base, k_base, v_base, mask_base, table_base;

// These bound the keys that a query may see by its position alone. The last query is at the last key.
uint visible_begin(uint query) { return WINDOW > 0u ? left(query + 1u + key_count, push.queries + WINDOW) : 0u; }
uint visible_end(uint query) {
    if (!CAUSAL && WINDOW == 0u) return key_count;
    return left(query + (CAUSAL ? 1u : WINDOW) + key_count, push.queries);
}

// Workgroups are numbered by head, then split, then strip of columns, then tile of queries.
void locate_tile() {
    uint tiles = ceil_div(push.queries, TILE_QUERIES);
    uint strips = ceil_div(push.value_dim, 4u * VALUE_VEC4S), rest = GROUP / tiles;
    first_query = GROUP % tiles * TILE_QUERIES;
    first_column = rest % strips * 4u * VALUE_VEC4S;
    split = rest / strips % split_count();
    flat_head = rest / strips / split_count() * TILE_HEADS;

    key_count = push.keys;
    table_base = HEADS_PER_LENGTH > 0u ? flat_head / HEADS_PER_LENGTH : 0u;
    if (PAGED) table_base *= 1u + push.keys / PAGE;
    if (lengths_present) key_count = uint(clamp(lengths_int(table_base), 0, int(push.keys)));

    uint begin = visible_begin(first_query) / BLOCK_KEYS * BLOCK_KEYS;
    uint end = min(key_count, visible_end(first_query + TILE_QUERIES - 1u));
    uint tile_keys = max(left(end, begin), 1u);
    uint splits = min(max(filling_splits(), ceil_div(tile_keys, LONGEST_SPLIT)), split_count());
    uint split_keys = ceil_div(max(ceil_div(tile_keys, splits), SHORTEST_SPLIT), BLOCK_KEYS) * BLOCK_KEYS;
    used_splits = SPLIT ? ceil_div(tile_keys, split_keys) : 1u;
    key_begin = begin + split * split_keys;
    key_end = min(key_begin + split_keys, end);
    // A kernel may make one pass even over no keys, and that must stay inside them.
    if ((WINDOW > 0u || SPLIT) && key_begin >= key_end) key_begin = key_end = 0u;

    uint batch = flat_head / push.heads, head = flat_head % push.heads;
    q_base = batch * push.q_batch + head * push.q_head;
    k_base = batch * push.k_batch + head / HEADS_PER_KEY * push.k_head;
    v_base = batch * push.v_batch + head / HEADS_PER_VALUE * push.v_head;
    mask_base = batch * push.mask_batch + head * push.mask_head;
}

// A slot is the row of k and v that holds a key. If the key is past the end, or has no page, it is not
// `stored`, and the row is another that is safe to read.
struct Slot { uint row; bool stored; };

Slot slot_of(uint key) {
    if (!PAGED) return Slot(min(key, key_end - 1u), key < key_end);
    uint page = lengths_bits(table_base + 1u + min(key, push.keys - 1u) / PAGE);
    return Slot(min(page, page_count() - 1u) * PAGE + key % PAGE, key < key_end && page < page_count());
}

// A q8_0 row has its keys' bytes, its values' bytes, and for each 32 of them a word with the keys'
// scale and the values'. `part` is KEYS or VALUES, and `element` counts over all heads.
const uint KEYS = 0, VALUES = 1;
uint q8_part_words() { return push.heads / HEADS_PER_KEY * push.head_dim / 4u; }
uint q8_word(uint row, uint part, uint element) { return row * push.k_row + part * q8_part_words() + element / 4u; }
uint q8_scales(uint row, uint element) { return k_bits(row * push.k_row + 2u * q8_part_words() + element / 32u); }
vec4 signed_bytes(uint word) { return vec4((ivec4(word) << ivec4(24, 16, 8, 0)) >> 24); }

vec4 load_q8_vec4(uint row, uint part, uint element) {
    return signed_bytes(k_bits(q8_word(row, part, element))) * unpackHalf2x16(q8_scales(row, element))[part];
}

// Returns 8 bytes in .xy, and their word of scales in .z.
uvec4 fetch_q8_vec8(uint row, uint part, uint element) {
    return uvec4(words_of(k_pairs[(push.k_offset + q8_word(row, part, element)) >> 1]), q8_scales(row, element), 0);
}

mat2x4 dequantized(uvec4 fetched, uint part) {
    return mat2x4(signed_bytes(fetched.x), signed_bytes(fetched.y)) * unpackHalf2x16(fetched.z)[part];
}

// These load four elements from d on. They give zeros past the end of a head, and for a key that is not stored.
vec4 load_query(uint query, uint d) {
    uint start = q_base + min(query, push.queries - 1u) * push.q_row;
    return q_load4(start + d * push.q_step, push.q_step, left(push.head_dim, d));
}

vec4 load_key(Slot slot, uint d) {
    uint n = slot.stored ? left(push.head_dim, d) : 0u;
    if (QUANTIZED) return n > 0u ? load_q8_vec4(slot.row, KEYS, k_base + d) : vec4(0);
    return k_load4(k_base + slot.row * push.k_row + d * push.k_step, push.k_step, n);
}

vec4 load_value(Slot slot, uint d) {
    uint n = slot.stored ? left(push.value_dim, d) : 0u;
    if (QUANTIZED) return n > 0u ? load_q8_vec4(slot.row, VALUES, v_base + d) : vec4(0);
    return v_load4(v_base + slot.row * push.v_row + d * push.v_step, push.v_step, n);
}

// Turns a query's dot products with the four keys from `key` on into scores, in place. Returns which
// of those keys it sees; the others' scores become LOWEST.
bvec4 scale_and_mask(inout vec4 scores, uint query, uint key) {
    bvec4 visible = first(left(min(key_end, visible_end(query)), key));
    if (WINDOW > 0u) visible = both(visible, not(first(left(visible_begin(query), key))));
    scores *= push.scale;
    if (mask_present) {
        uint index = mask_base + min(query, push.queries - 1u) * push.mask_row + key * push.mask_step;
        uvec4 bits = mask_bits4(index, push.mask_step, left(push.keys, key));
        if (mask_type == BOOL) {
            visible = both(visible, bvec4(bits));
        } else {
            vec4 bias = as_floats(bits, mask_type);
            visible = both(visible, not(is_minus_infinity(bias)));
            scores = with_bias(scores, bias);
        }
    }
    visible = both(visible, not(is_minus_infinity(scores)));
    scores = mix(vec4(LOWEST), scores, visible);
    return visible;
}

// Returns the same scores made finite, as the kernels for GPUs want them.
vec4 masked_scores(vec4 products, uint query, uint key, inout float running_sum) {
    bvec4 visible = scale_and_mask(products, query, key);
    return finite_scores(products, visible, running_sum);
}

// Returns what the mask does to this tile's block of `keys` from `key` on: ANY_VISIBLE and ANY_CHANGED.
uint mask_flags(uint key, uint keys) {
    if (!summary_present) return mask_present ? ANY_VISIBLE | ANY_CHANGED : ANY_VISIBLE;
    uint row = push.mask_batch != 0u ? flat_head / push.heads : 0u;
    if (push.mask_head != 0u) row = row * push.heads + flat_head % push.heads;
    if (push.mask_row != 0u) row = row * ceil_div(push.queries, TILE_QUERIES) + first_query / TILE_QUERIES;
    return summary_bits(row * ceil_div(push.keys, keys) + key / keys);
}

// Returns whether the tile's queries from `query` on see the whole block from `key` on, with no bias.
bool is_unmasked(uint flags, uint query, uint key) {
    return flags == ANY_VISIBLE && key + BLOCK_KEYS <= min(key_end, visible_end(query))
        && key >= visible_begin(first_query + TILE_QUERIES - 1u);
}

// Stores four columns of a query's output from d on, or of this split's partial result.
void store_output(uint query, uint d, vec4 accumulator, float running_max, float running_sum) {
    if (query >= push.queries) return;
    uint row = (flat_head * push.queries + query) * split_count() + split;
    uint start = row * (SPLIT ? partial_length(push.value_dim) : push.value_dim);
    if (sinks_present) {
        uint head = flat_head % push.heads;
        add_sink(accumulator, running_max, running_sum, sinks_load(SINK_PER_QUERY ? head * push.queries + query : head));
    }
    y_store4(start + d, 1u, left(push.value_dim, d), normalized(accumulator, running_sum));
    if (SPLIT && d == 0u) y_store4(start + statistics_start(push.value_dim), 1u, 4u, vec4(running_max, running_sum, used_splits, 0));
}
