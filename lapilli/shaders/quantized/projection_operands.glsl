// The bindings and constants of the fused projections: y0 = x @ w0.T, and likewise y1 and y2.
// Weight i has n<i> rows that lie row<i> apart. `vectors` holds the norm's weight, and then each
// bias from bias<i> on, since a kernel has only eight bindings.
layout(push_constant) uniform Push {
    uint first_group, m, k, x_offset, x_row, vectors_offset;
    uint w0_offset, w1_offset, w2_offset, y0_offset, y1_offset, y2_offset;
    uint n0, n1, n2, row0, row1, row2, bias0, bias1, bias2;
    float eps;
    ADDRESS_FIELDS
} push;
layout(constant_id = 9) const uint ACTIVATION = 0;
layout(constant_id = 10) const bool GATED = false;   // the only result is activation(x @ w0.T) * (x @ w1.T)
layout(constant_id = 11) const bool NORMED = false;  // x first goes through an RMS norm
layout(constant_id = 12) const bool NORM_WEIGHT = false;
layout(constant_id = 13) const uint BIASED = 0;  // a bit for each product
layout(constant_id = 14) const uint FORMAT1 = 0;  // FORMAT is w0's
layout(constant_id = 15) const uint FORMAT2 = 0;

#include "include/elements.glsl"
#include "include/functions.glsl"
#include "include/vec8.glsl"
INPUT(0, x)
INPUT(1, vectors)
INPUT(2, w0)
INPUT(3, w1)
INPUT(4, w2)
OUTPUT(5, y0)
OUTPUT(6, y1)
OUTPUT(7, y2)
#define USES(code) (FORMAT == code || FORMAT1 == code || FORMAT2 == code)
