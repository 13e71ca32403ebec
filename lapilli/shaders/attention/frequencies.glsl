// The frequencies of rotary embeddings. The kernel binds `frequencies`, which may be absent, and has
// the push constants that `frequency_settings` in rope.py gives.

// A far position multiplies a frequency's error, and Vulkan's exp2 may have ten times that of this.
vec4 frequencies_of(uvec4 pair) {
    PRECISE vec4 exact = pin(vec4(pair) * push.octaves), whole = floor(exact + vec4(pair) * push.more_octaves + 0.5);
    PRECISE vec4 z = (pin(exact - whole) + vec4(pair) * push.more_octaves) * 0.69314718;
    vec4 series = vec4(1);
    UNROLL for (int n = 8; n > 0; n--) series = 1.0 + series * z * (1.0 / float(n));
    return series * intBitsToFloat(ivec4(whole) + 127 << 23);
}

// Returns the angles of four pairs at a position.
vec4 angles_of(float position, uint pair) {
    vec4 rates = frequencies_present ? frequencies_load4(pair * push.frequencies_step, push.frequencies_step, push.pairs - pair)
                                     : frequencies_of(pair + uvec4(0, 1, 2, 3));
    return op_multiply(vec4(position), rates);
}
