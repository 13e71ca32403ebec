// The running softmax of the kernels in which an invocation holds whole queries, and a step takes as
// many keys as there are lanes.
const uint STEP_QUADS = (GROUP_SIZE + 3u) / 4u;

// Turns a query's products with a step's keys into their weights, and brings `top` and `weight` up to
// date. Gives the factor by which the sums so far must be rescaled.
float weigh_step(inout vec4 scores[STEP_QUADS], uint query, uint key, inout float top, inout float weight) {
    bvec4 kept[STEP_QUADS];
    float old = top;
    UNROLL for (uint j = 0; j < STEP_QUADS; j++) {
        kept[j] = score(scores[j], query, key + 4u * j);
        top = max(top, highest(scores[j]));
    }
    float rescale = weight_of(old, top);
    weight *= rescale;
    UNROLL for (uint j = 0; j < STEP_QUADS; j++) {
        scores[j] = mix(vec4(0), weights_of(scores[j], top), kept[j]);
        weight += total(scores[j]);
    }
    return rescale;
}
