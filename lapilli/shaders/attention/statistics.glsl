// The backward pass keeps statistics [batch, heads, planes, queries]. backward_statistics.comp fills the
// first three planes, and the pass that goes through each query's keys fills the others.
const uint DELTA = 0, SINK = 1, KEY_COUNT = 2;  // the count is an integer's bits
const uint MAXIMUM_SCORE = 3, FACTOR = 4, SINK_GRADIENT = 5, PLANES = 6;
