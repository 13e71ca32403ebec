// Finds the window of a pool's output. The kernel's push block has the fields of pool.comp for each axis.
#include "pool/taps.glsl"

// A window along one axis: where it starts, its taps from `from` up to `to` that meet the input,
// and how many count in an average.
struct Window { int start, from, to, counted; };

#define WINDOW(NAME, A)                                                                            \
    Window NAME(uint index) {                                                                      \
        int start = int(index) * push.stride_##A - push.before_##A;                                \
        return Window(start, BEFORE(0, A), BEFORE(push.size_##A, A),                               \
                      BEFORE(push.counted_to_##A, A) - BEFORE(push.counted_from_##A, A));          \
    }
#define BEFORE(edge, A) taps_before(edge, start, push.taps_##A, push.dilation_##A)
WINDOW(window_y, y)
WINDOW(window_x, x)
