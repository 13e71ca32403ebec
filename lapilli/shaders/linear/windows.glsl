// Operand a as an image with its channels last, under a window that is A_WINDOW taps wide.
// Row i is an output pixel; where y allows it, the rows run on from one image to the next.
layout(constant_id = 29) const uint A_WINDOW = 0;

// What this invocation's k means: a channel, a tap across and a tap down. It advances as a number
// with those three digits does, so that the loop has no division.
uvec3 tap, tap_step;

uvec3 digits_of(uint k) {
    uint taps = k / push.channels, width = max(A_WINDOW, 1u);
    return uvec3(k - taps * push.channels, taps % width, taps / width);
}

void next_tap() {
    tap += tap_step;
    if (tap.x >= push.channels) tap.xy += uvec2(-push.channels, 1);
    if (tap.y >= A_WINDOW) tap.yz += uvec2(-A_WINDOW, 1);
}

// The corner of a row's window, and where its image starts.
uvec3 window_of(uint i) {
    i = min(i, push.m - 1u);
    uint image = i / push.out_pixels, pixel = i - image * push.out_pixels, down = pixel / push.out_width;
    uvec2 corner = uvec2((pixel - down * push.out_width) * STRIDE_X - PAD_LEFT, down * STRIDE_Y - PAD_TOP);
    return uvec3(corner, a_base + image * push.a_outer);
}

// Whether the tap lies on a pixel. `place` is always safe to load from.
bool under_tap(uvec3 window, out uint place) {
    uvec2 spread = uvec2(SPREAD_X, SPREAD_Y), at = window.xy + tap.yz * uvec2(DILATION_X, DILATION_Y);
    uvec2 pixel = at / spread;  // left of or above the image, `at` has wrapped to a huge number
    bool inside = all(bvec3(lessThan(pixel, uvec2(push.width, push.height)), pixel * spread == at));
    uint further = pixel.y * push.image_line + pixel.x * push.a_row + tap.x;
    place = window.z + (inside ? further : 0u);
    return inside;
}
