// The input's gradient of a pool. An invocation takes four neighbours in a row of dx, and goes through the
// windows that cover any of them. With `chosen` (see indices.comp), a window's gradient goes to the element
// that it names. Without, it is shared out among the window's taps, as for an average.
// The grid of teams.glsl is planes by rows of dx. `chosen` has the strides of grad.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, tasks, rows, columns, width, segment, first_column;
    uint dx_offset, dx_step0, dx_step1, grad_offset, grad_step0, grad_step2, grad_step, chosen_offset;
    int outputs_y, taps_y, dilation_y, before_y, counted_from_y, counted_to_y;
    int outputs_x, taps_x, dilation_x, before_x, counted_from_x, counted_to_x;
} push;
layout(constant_id = 15) const int STRIDE_Y = 1;
layout(constant_id = 16) const int STRIDE_X = 1;
// Unless they are 0, so many windows at most cover an invocation's elements, and it meets them with no loop.
layout(constant_id = 17) const int COVERS_Y = 0;
layout(constant_id = 18) const int COVERS_X = 0;

#include "include/elements.glsl"
#include "include/teams.glsl"
INPUT(0, grad)
INPUT(1, chosen)
OUTPUT(2, dx)
#include "pool/taps.glsl"

// Returns the first window that reaches coordinate `low`, and the last that starts at `high` or before.
ivec2 covering(int low, int high, int reach, int stride, int outputs) {
    uvec2 windows = uvec2(max(low - reach + stride, 0), high) / uint(stride);
    return ivec2(windows.x, min(int(windows.y), outputs - 1));
}

bvec4 on_taps(ivec4 distances, int taps, int dilation) {
    bvec4 within = lessThanEqual(uvec4(distances), uvec4((taps - 1) * dilation));
    return DILATED ? both(within, equal(uvec4(distances) % uint(dilation), uvec4(0))) : within;
}

#define COUNTED(start, A) \
    (taps_before(push.counted_to_##A, start, push.taps_##A, push.dilation_##A) \
     - taps_before(push.counted_from_##A, start, push.taps_##A, push.dilation_##A))

// Returns what a window gives to four elements of a line.
vec4 given(ivec2 window, bool exists, int line, ivec4 columns) {
    uint place = cell.x * push.grad_step0 + uint(window.x) * push.grad_step2 + uint(window.y) * push.grad_step;
    place = mix(0u, place, exists);
    float value = mix(0.0, grad_load(place), exists);
    int top = window.x * STRIDE_Y - push.before_y, side = window.y * STRIDE_X - push.before_x;
    bvec4 met = both(on_taps(ivec4(line - top), push.taps_y, push.dilation_y), on_taps(columns - side, push.taps_x, push.dilation_x));
    if (chosen_present) met = both(met, equal(line * int(push.width) + columns, ivec4(chosen_int(place))));
    else value /= max(float(COUNTED(top, y)) * float(COUNTED(side, x)), 1.0);
    return mix(vec4(0), vec4(value), met);
}

void main() {
    take(TEAM_INDEX);
    int line = int(push.first_column + cell.y), padded_line = line + push.before_y;
    ivec2 down = covering(padded_line, padded_line, (push.taps_y - 1) * push.dilation_y + 1, STRIDE_Y, push.outputs_y);
    EACH_QUAD(at, begin, end) {
        int column = int(at) + push.before_x;
        ivec2 across = covering(column, column + 3, (push.taps_x - 1) * push.dilation_x + 1, STRIDE_X, push.outputs_x);
        ivec2 corner = ivec2(down.x, across.x), last = ivec2(down.y, across.y);
        ivec4 columns = int(at) + ivec4(0, 1, 2, 3);
        vec4 sums = vec4(0);
        if (COVERS_X > 0) {
            UNROLL for (int i = 0; i < COVERS_Y * COVERS_X; i++) {
                ivec2 window = corner + ivec2(i / max(COVERS_X, 1), i % max(COVERS_X, 1));
                sums += given(window, all(lessThanEqual(window, last)), line, columns);
            }
        } else {
            for (int i = corner.x; i <= last.x; i++) {
                for (int j = corner.y; j <= last.y; j++) sums += given(ivec2(i, j), true, line, columns);
            }
        }
        dx_store4(ROW(dx) + at, 1u, end - at, sums);
    }
}
