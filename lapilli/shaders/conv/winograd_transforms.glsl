// Winograd's F(TILE, 3) along one axis, for the points that ops/conv/winograd.py lists.
layout(constant_id = 11) const uint TILE = 4;  // or 2
const uint SIDE = TILE + 2u;
const float A = 0.625, B = 1.5, A2 = A * A, B2 = B * B;
#define Line float[6]  // of which the first SIDE, TILE or 3 count

Line from_pixels(Line d) {
    if (TILE == 2u) return Line(d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1], 0, 0);
    float even_a = d[4] - B2 * d[2], odd_a = A * (d[3] - B2 * d[1]);
    float even_b = d[4] - A2 * d[2], odd_b = B * (d[3] - A2 * d[1]);
    return Line(
        A2 * B2 * d[0] - (A2 + B2) * d[2] + d[4], even_a + odd_a, even_a - odd_a,
        even_b + odd_b, even_b - odd_b, A2 * B2 * d[1] - (A2 + B2) * d[3] + d[5]);
}

Line from_taps(Line g) {
    if (TILE == 2u) return Line(-g[0], 0.5 * (g[0] + g[2] + g[1]), 0.5 * (g[0] + g[2] - g[1]), g[2], 0, 0);
    const float OVER_A = 0.5 / (A2 * (A2 - B2)), OVER_B = 0.5 / (B2 * (B2 - A2));
    float even_a = g[0] + A2 * g[2], even_b = g[0] + B2 * g[2];
    return Line(
        g[0] * (1.0 / (A2 * B2)), (even_a + A * g[1]) * OVER_A, (even_a - A * g[1]) * OVER_A,
        (even_b + B * g[1]) * OVER_B, (even_b - B * g[1]) * OVER_B, g[2]);
}

Line to_pixels(Line m) {
    float even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    if (TILE == 2u) return Line(m[0] + even_a, odd_a + m[3], 0, 0, 0, 0);
    return Line(
        m[0] + even_a + even_b, A * odd_a + B * odd_b, A2 * even_a + B2 * even_b,
        A2 * A * odd_a + B2 * B * odd_b + m[5], 0, 0);
}

Line column_of(Line rows[6], uint j) {
    return Line(rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j]);
}
