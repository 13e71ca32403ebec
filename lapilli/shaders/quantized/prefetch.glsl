// Parts the loads of a run of b (see blocks.glsl) from its decoding, so that a GEMM can multiply one
// step while the words of the next are on their way.
//
// A format's decoder makes the same loads in the same order for every run, and no address depends on
// a loaded value. So it is called twice. The first call keeps the words that it loads, and its result
// is dropped. The second is handed those words. Once a compiler has inlined both, every index below is
// a constant, the first call is only its loads, and the second only its arithmetic.
//
// The kernel defines B_RUNS, the number of runs that an invocation holds, and B_ROW_GROUPS, of a row of b.
const uint MOST_WORDS = 6, MOST_VECTORS = 3;  // calls of weight_word and weight_run, for a run of any format
uint fetched_words[B_RUNS * MOST_WORDS];
uvec4 fetched_vectors[B_RUNS * MOST_VECTORS];
uint next_word, next_vector;
bool is_fetching;

uint weight_word(uint weight, uint i) {
    if (is_fetching) fetched_words[next_word] = b_words[push.b_offset + i];
    return fetched_words[next_word++];
}

uvec4 weight_run(uint weight, uint i, uint word) {
    if (is_fetching) fetched_vectors[next_vector] = RUN_OF(b, i + word);
    return fetched_vectors[next_vector++];
}

struct Run { uvec4 quants; vec2 scale_and_offset; };

Run call_decoder(uint slot, uint row_start, uint group, uint within, bool fetches) {
    is_fetching = fetches;
    next_word = slot * MOST_WORDS;
    next_vector = slot * MOST_VECTORS;
    Row row = Row(0u, FORMAT, row_start, B_ROW_GROUPS);
    uvec4 quants = load_quants(row, group, within);
    return Run(quants, load_scale_and_offset(row, group, within));
}

// Starts to load a run of a row into one of the B_RUNS slots.
void fetch_run(uint slot, uint row_start, uint group, uint within) { call_decoder(slot, row_start, group, within, true); }

// Decodes the run in a slot. Its place in the row must be that with which it was fetched.
Run decode_run(uint slot, uint group, uint within) { return call_decoder(slot, 0u, group, within, false); }
