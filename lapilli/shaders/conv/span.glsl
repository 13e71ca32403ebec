// Loads the pixels of x that lie under one line of four neighbouring windows. The kernel's push block
// has x's height, width, x_line and x_step.
layout(constant_id = 11) const uint TAPS = 1;  // of that line
layout(constant_id = 12) const uint STRIDE_X = 1;
layout(constant_id = 13) const uint DILATION_X = 1;
const uint SPAN = 3u * STRIDE_X + (TAPS - 1u) * DILATION_X + 1u;

// Neighbouring windows share pixels only where they overlap. Others load four for each tap.
const bool OVERLAP = SPAN < 4u * TAPS;
const uint LOADS = OVERLAP ? SPAN : 4u * TAPS;
float pixels[LOADS];

// Above or left of the image, `line` and `column` have wrapped to huge numbers. Padding gives zeros.
void load_span(uint plane, uint line, uint column) {
    UNROLL for (uint i = 0; i < LOADS; i++) {
        uint at = column + (OVERLAP ? i : i / 4u * DILATION_X + i % 4u * STRIDE_X);
        bool inside = all(lessThan(uvec2(line, at), uvec2(push.height, push.width)));
        pixels[i] = mix(0.0, x_load(plane + mix(0u, line * push.x_line + at * push.x_step, inside)), inside);
    }
}

// Returns the pixel that a tap meets in each of the four windows.
vec4 under_tap(uint tap) {
    uint at = tap * (OVERLAP ? DILATION_X : 4u), step = OVERLAP ? STRIDE_X : 1u;
    return vec4(pixels[at], pixels[at + step], pixels[at + 2u * step], pixels[at + 3u * step]);
}
