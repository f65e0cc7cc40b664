// The definition of batch norm with its activation and pool.
//
// Defines  ACTIVATION; WIDTH as 1
// Launch   one item per padded channel for the sums, and per value of y for the rest
// Order    pixel by pixel

typedef struct { uint pixels, channels, padded, pool; Divisor width; } Layout; // `pixels` of y

INLINE uint cell_pixel(Layout l, uint pixel, uint cell) {
    return l.pool ? window_pixel(pixel, cell, l.width) : pixel;
}

// The pixel of z that gives this pixel of y.
INLINE uint winner(CONST_TENSOR(z), Layout l, uint pixel, uint channel, Statistics s) {
    uint best = 0;
    float top = 0.0f;
    for (uint cell = 0; cell < (l.pool ? 4 : 1); cell++) {
        float x = normalise(load1(AT(z, cell_pixel(l, pixel, cell), channel)), s);
        if (cell == 0 || ACTIVATE(x) > top) best = cell_pixel(l, pixel, cell), top = ACTIVATE(x);
    }
    return best;
}
#define WINNER(pixel) winner(PASS(z), l, pixel, channel, s)

__kernel void serial_statistics(CONST_TENSOR(z), FORWARD_ARRAYS, Layout l) {
    uint channel = get_global_id(0), pixels = l.pixels * (l.pool ? 4 : 1);
    if (channel >= l.padded) return;
    float sum = 0.0f, squares = 0.0f;
    for (uint pixel = 0; pixel < pixels; pixel++) sum += load1(AT(z, pixel, channel));
    for (uint pixel = 0; pixel < pixels; pixel++) {
        float apart = load1(AT(z, pixel, channel)) - sum / count;
        squares += apart * apart;
    }
    FINISH_STATISTICS(sum / count, squares / count, channel, l.padded, true);
}

__kernel void serial_forward(CONST_TENSOR(z), TENSOR(y), SLICE(const float, statistics), Layout l) {
    uint channel = get_global_id(0) % l.padded, pixel = get_global_id(0) / l.padded;
    if (pixel >= l.pixels) return;
    Statistics s = get_statistics(START(statistics) + channel, l.padded);
    float x = normalise(load1(AT(z, WINNER(pixel), channel)), s);
    store1(AT(y, pixel, channel), channel < l.channels ? ACTIVATE(x) : 0.0f);
}

__kernel void serial_coefficients(CONST_TENSOR(z), CONST_TENSOR(dy), BACKWARD_ARRAYS, Layout l) {
    uint channel = get_global_id(0);
    if (channel >= l.padded) return;
    Statistics s = get_statistics(START(statistics) + channel, l.padded);
    Pair sums = {0.0f, 0.0f};
    for (uint pixel = 0; pixel < l.pixels; pixel++) {
        float value = load1(AT(z, WINNER(pixel), channel)), x = normalise(value, s);
        float g = load1(AT(dy, pixel, channel)) * SLOPE(x);
        sums.a += g, sums.b += g * (value - s.mean);
    }
    FINISH_SUMS(sums, s, channel, l.padded, true);
}

__kernel void serial_backward(TENSOR(z), CONST_TENSOR(dy), SLICE(const float, statistics),
                              SLICE(const float, coefficients), Layout l) {
    uint channel = get_global_id(0) % l.padded, pixel = get_global_id(0) / l.padded;
    if (pixel >= l.pixels) return;
    Statistics s = get_statistics(START(statistics) + channel, l.padded);
    Pair factors = get_pair(START(coefficients) + channel, l.padded);
    uint best = WINNER(pixel);
    for (uint cell = 0; cell < (l.pool ? 4 : 1); cell++) {
        uint at = cell_pixel(l, pixel, cell);
        float value = load1(AT(z, at, channel)), x = normalise(value, s);
        float g = at == best ? load1(AT(dy, pixel, channel)) * SLOPE(x) : 0.0f;
        store1(AT(z, at, channel), input_delta(value, g, s, factors));
    }
}
