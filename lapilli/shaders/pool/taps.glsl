// Counts the taps of a pool's window along one axis.
layout(constant_id = 14) const bool DILATED = false;

// How many taps of a window that begins at `start` lie before `edge`.
int taps_before(int edge, int start, int taps, int dilation) {
    int distance = max(edge - start, 0);
    return min(DILATED ? (distance + dilation - 1) / dilation : distance, taps);
}
