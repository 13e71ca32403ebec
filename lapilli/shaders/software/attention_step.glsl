// One step of the online softmax, for the kernels in which an invocation holds whole queries. A block
// has as many keys as there are lanes.
const uint BLOCK_VEC4S = (GROUP_SIZE + 3u) / 4u;

// Turns a query's dot products with a block's keys into probabilities that are not normalised, and
// updates the running maximum and sum. Returns the factor by which the accumulator must be rescaled.
float softmax_step(inout vec4 scores[BLOCK_VEC4S], uint query, uint key, inout float running_max, inout float running_sum) {
    bvec4 visible[BLOCK_VEC4S];
    float old_max = running_max;
    UNROLL for (uint j = 0; j < BLOCK_VEC4S; j++) {
        visible[j] = scale_and_mask(scores[j], query, key + 4u * j);
        running_max = max(running_max, max_of(scores[j]));
    }
    float rescale = exp_below(old_max, running_max);
    running_sum *= rescale;
    UNROLL for (uint j = 0; j < BLOCK_VEC4S; j++) {
        scores[j] = mix(vec4(0), exp_below(scores[j], running_max), visible[j]);
        running_sum += total(scores[j]);
    }
    return rescale;
}
