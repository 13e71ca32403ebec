// The weight of a pixel at some distance from the place that is sampled.
const uint NEAREST = 0, LINEAR = 1, CUBIC = 2;
layout(constant_id = 9) const uint FILTER = 0;

// Keys's cubic has the slope `a` at a distance of 1.
vec4 weights_at(vec4 distance, float a) {
    vec4 d = abs(distance);
    if (FILTER == LINEAR) return max(1.0 - d, 0.0);
    vec4 outer = a * (d - 1.0) * (min(d, 2.0) - 2.0) * (d - 2.0);
    return mix(outer, ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0, lessThan(d, vec4(1)));
}
