// Batch norm's arithmetic, on WIDTH adjacent channels at once.
//
// Defines  WIDTH  1, 4, 8 or 16
//
// Per-channel arrays are planes of `padded` floats. With g the δ of the activation's input:
//
//   statistics    mean, gain, bias, 1 / deviation    normalised = (z - mean) gain + bias
//   sums          Σ g, Σ g (z - mean)
//   coefficients  offset, slope                      δz = gain g + slope (z - mean) + offset

#define EPSILON 1e-5f

#if WIDTH == 1
typedef float floats;
#else
typedef PASTE(float, WIDTH) floats;
#endif

#if WIDTH == 16 // tensors and planes are only aligned to 8 values
#define LOAD(p) ((floats)(load8(p), load8((p) + 8)))
INLINE void STORE(__global stored *p, floats v) { store8(p, v.lo), store8(p + 8, v.hi); }
INLINE floats get(__global const float *p) { return vload16(0, p); }
INLINE void put(__global float *p, floats v) { vstore16(v, 0, p); }
#else
#define LOAD PASTE(load, WIDTH)
#define STORE PASTE(store, WIDTH)
INLINE floats get(__global const float *p) { return *(__global const floats *)p; }
INLINE void put(__global float *p, floats v) { *(__global floats *)p = v; }
#endif

// Adds to the array, or overwrites it.
INLINE void deposit(__global float *p, floats v, bool add) { put(p, add ? get(p) + v : v); }

typedef struct { floats a, b; } Pair;
typedef struct { floats mean, gain, bias, inverse; } Statistics;

INLINE Pair get_pair(__global const float *p, uint padded) {
    return (Pair){get(p), get(p + padded)};
}

INLINE Statistics get_statistics(__global const float *p, uint padded) {
    return (Statistics){get(p), get(p + padded), get(p + 2 * padded), get(p + 3 * padded)};
}

INLINE floats normalise(floats z, Statistics s) { return fma(z - s.mean, s.gain, s.bias); }

INLINE floats input_delta(floats z, floats g, Statistics s, Pair coefficients) {
    return fma(s.gain, g, fma(coefficients.b, z - s.mean, coefficients.a));
}

// The arguments of a kernel that finishes the statistics. `count` is the number of pixels.
#define FORWARD_ARRAYS \
    SLICE(const float, scales), SLICE(const float, biases), SLICE(float, mean_sum), \
    SLICE(float, variance_sum), SLICE(float, statistics), uint fresh, float count, Clock clock
#define PARAMETERS(channel) ((Pair){get(START(scales) + channel), get(START(biases) + channel)})
#define FINISH_STATISTICS(mean, variance, channel, padded, writes) \
    FINISH_STATISTICS_WITH(PARAMETERS(channel), mean, variance, channel, padded, writes)
// For a kernel that has loaded the scales and biases early.
#define FINISH_STATISTICS_WITH(parameters, mean, variance, channel, padded, writes) \
    finish_statistics(mean, variance, parameters, START(mean_sum) + channel, \
                      START(variance_sum) + channel, START(statistics) + channel, padded, count, \
                      fresh ? clock.rolling_weight[1] : clock.rolling_weight[0], clock.accumulate, writes)

// The one item that `writes` these channels also stores the result and the rolling sums.
INLINE Statistics finish_statistics(floats mean, floats variance, Pair parameters, __global float *mean_sum,
                                    __global float *variance_sum, __global float *to, uint padded,
                                    float count, float weight, bool add, bool writes) {
    floats inverse = rsqrt(variance + EPSILON);
    Statistics s = {mean, parameters.a * inverse, parameters.b, inverse};
    if (writes) {
        put(to, s.mean), put(to + padded, s.gain);
        put(to + 2 * padded, s.bias), put(to + 3 * padded, s.inverse);
        deposit(mean_sum, weight * mean, add);
        deposit(variance_sum, weight * count / fmax(count - 1.0f, 1.0f) * variance, add);
    }
    return s;
}

// The arguments of a kernel that finishes the backward sums.
#define BACKWARD_ARRAYS \
    SLICE(const float, statistics), SLICE(float, scale_gradient), SLICE(float, bias_gradient), \
    SLICE(float, coefficients), float count, Clock clock
#define FINISH_SUMS(sums, s, channel, padded, writes) \
    finish_sums(sums, s, START(scale_gradient) + channel, START(bias_gradient) + channel, \
                START(coefficients) + channel, padded, count, clock.accumulate, writes)

// Gives the coefficients. The one item that `writes` also stores them and the parameters' δ.
INLINE Pair finish_sums(Pair sums, Statistics s, __global float *scale_gradient,
                        __global float *bias_gradient, __global float *to, uint padded,
                        float count, bool add, bool writes) {
    floats scale_delta = sums.b * s.inverse, factor = s.gain * (-1.0f / count);
    Pair coefficients = {factor * sums.a, factor * scale_delta * s.inverse};
    if (writes) {
        put(to, coefficients.a), put(to + padded, coefficients.b);
        deposit(bias_gradient, sums.a, add);
        deposit(scale_gradient, scale_delta, add);
    }
    return coefficients;
}

// The pixel of z in a cell of the 2x2 window of a pixel of y. `width` is that of y.
INLINE uint window_pixel(uint pixel, uint cell, Divisor width) {
    return 2 * (pixel + (quotient(pixel, width) + cell / 2) * width.value) + cell % 2;
}
