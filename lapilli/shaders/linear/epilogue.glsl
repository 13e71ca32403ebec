// y = activation(product * scale + bias + residual), for kernels that bind those four.
// scale and bias have a value for each column of y or, with BY_ROW, for each row.
#include "include/activations.glsl"

layout(constant_id = 9) const uint ACTIVATION = 0;
layout(constant_id = 10) const bool BY_ROW = false;

// Stores the first n of a quad at `place`, which is the same in y and in the residual.
void store_finished(vec4 v, uint place, uint step, uint n, vec4 scales, vec4 biases) {
    if (scale_present) v *= scales;
    if (bias_present) v += biases;
    if (residual_present) v += residual_load4(place, step, n);
    y_store4(place, step, n, activate(v, ACTIVATION));
}

void store_finished(vec4 v, uint place, uint step, uint n, uint row, uint column) {
    vec4 scales = vec4(1), biases = vec4(0);
    if (scale_present) scales = BY_ROW ? vec4(scale_load(row)) : scale_load4(column, 1u, n);
    if (bias_present) biases = BY_ROW ? vec4(bias_load(row)) : bias_load4(column, 1u, n);
    store_finished(v, place, step, n, scales, biases);
}
