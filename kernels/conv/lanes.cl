// A vector of LANES adjacent channels, and the batch-norm statistics of a stream of them.
//
// Defines  LANES  1, 2, 4, 8 or 16. Pixels are aligned to 8 values at most.

#if LANES == 1
typedef float lanes;
#else
typedef PASTE(float, LANES) lanes;
#endif

#if LANES == 16
typedef float16 __attribute__((aligned(32))) lanes_in_memory;
#else
typedef lanes lanes_in_memory;
#endif

// OpenCL's own `prefetch` does nothing on some CPU runtimes.
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if IS_CPU && __has_builtin(__builtin_prefetch)
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)
#else
#define PREFETCH(p) prefetch(p, 1)
#endif

INLINE lanes load_lanes(__global const float *p) { return *(__global const lanes_in_memory *)p; }
INLINE void store_lanes(__global float *p, lanes v) { *(__global lanes_in_memory *)p = v; }

// The same, where only `room` values are left in a padded row: 8 if it is less than LANES.
INLINE lanes load_within(__global const float *p, int room) {
#if LANES == 16
    if (room < LANES) return (float16)(load8(p), (float8)(0.0f));
#endif
    return load_lanes(p);
}

INLINE void store_within(__global float *p, lanes v, int room) {
#if LANES == 16
    if (room < LANES) {
        store8(p, v.lo);
        return;
    }
#endif
    store_lanes(p, v);
}

// Zeroes all but the first `count` lanes, as an activation need not keep the padding at zero.
INLINE lanes keep_lanes(lanes v, int count) {
    const union {
        float16 all;
        lanes first;
    } index = {(float16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)};
    return index.first < (float)count ? v : (lanes)(0.0f);
}

// Sums of deviations from `shift`, one of the samples, so a large mean hides no small variance.
typedef struct {
    lanes shift, sum, squares;
} Tally;

INLINE Tally add_sample(Tally tally, lanes sample) {
    lanes deviation = sample - tally.shift;
    tally.sum += deviation;
    tally.squares += deviation * deviation;
    return tally;
}

// Writes one part of `Moments`, whose rows hold `padded` values, from `channel` on.
INLINE void store_moments(__global float *moments, int part, int padded, int channel, Tally tally,
                          float count) {
    __global float *to = moments + (part * 3 * padded + channel);
    lanes excess = tally.sum / fmax(count, 1.0f), squares = tally.squares - excess * tally.sum;
    store_within(to, (lanes)(count), padded - channel);
    store_within(to + padded, tally.shift + excess, padded - channel);
    store_within(to + 2 * padded, squares < 0.0f ? (lanes)(0.0f) : squares, padded - channel);
}
