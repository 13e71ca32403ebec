// The epilogue of a GEMM or a convolution: y = activation(product * scale + bias + residual).
// The kernel binds y, scale, bias and residual, of which the last three may be absent.
#include "include/activations.glsl"

layout(constant_id = 9) const uint ACTIVATION = 0;
layout(constant_id = 10) const bool BY_ROW = false;  // scale and bias go by y's rows, not its columns
layout(constant_id = 39) const bool RESIDUAL_IS_FACTOR = false;  // it multiplies the activation, as in SwiGLU

// Stores the first n of four results, `step` apart from `offset` on. The residual lies as y does.
void store_with_epilogue(vec4 v, uint offset, uint step, uint n, vec4 scales, vec4 biases) {
    if (scale_present) v *= scales;
    if (bias_present) v += biases;
    if (residual_present && !RESIDUAL_IS_FACTOR) v += residual_load4(offset, step, n);
    v = activate(v, ACTIVATION);
    if (RESIDUAL_IS_FACTOR) v *= residual_load4(offset, step, n);
    y_store4(offset, step, n, v);
}

// This form loads the scales and biases itself, for the results at y[row, column] and after it.
void store_with_epilogue(vec4 v, uint offset, uint step, uint n, uint row, uint column) {
    vec4 scales = vec4(1), biases = vec4(0);
    if (scale_present) scales = BY_ROW ? vec4(scale_load(row)) : scale_load4(column, 1u, n);
    if (bias_present) biases = BY_ROW ? vec4(bias_load(row)) : bias_load4(column, 1u, n);
    store_with_epilogue(v, offset, step, n, scales, biases);
}
