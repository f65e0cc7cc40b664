// Sums over the pixels of each channel. walk.cl gives the launch and the order.
//
// Each group writes one part. The kernel that needs the total adds the parts up itself where they
// are few, and otherwise a small launch goes between.

// Walks a share of z, with the round that starts at its `n`th pixel as `now`.
#define FIRST_ROUND Round now, next = fetch(PASS(z), share, 0, LOADS)
#define EACH_ROUND(n) \
    for (uint n = 0; n < share.count && (now = next, next = fetch(PASS(z), share, n + LOADS, LOADS), true); \
         n += LOADS)

// Sums of the deviations from `origin + centre` in a round, and of their squares. The two are kept
// apart, as a small centre would be lost beside a large origin.
INLINE Pair deviations(Round round, uint left, floats origin, floats centre) {
    Pair sums = {(floats)0.0f, (floats)0.0f};
    EACH(u, LOADS) {
        floats apart = unpack(round.at[u]) - origin - centre;
        if (u < left) sums.a += apart, sums.b = fma(apart, apart, sums.b);
    }
    return sums;
}
#define DEVIATIONS(origin, centre) deviations(now, share.count - n, (floats)(origin), (floats)(centre))

// fast_mean: each item sums a strided share of a channel, and the group combines the shares.
//
// Writes   partials[parts][2][padded]: the sum of the differences from the first pixel, which
//          stays small under a large mean, and zero
KERNEL fast_mean(CONST_TENSOR(z), SLICE(float, partials), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        FIRST_ROUND;
        floats origin = LOAD(AT(z, 0, share.channel));
        Pair sums = {(floats)0.0f, (floats)0.0f};
        EACH_ROUND(n) sums.a += DEVIATIONS(origin, 0.0f).a;
        put_part(START(partials), group_total(sums, w.rows, w, scratch), w, share);
    }
}

// fast_variance: the same for the squared deviations from the mean.
//
// Reads    partials[parts][2][padded] of fast_mean
// Writes   moments[parts][3][padded], in which every part has the mean of the whole
KERNEL fast_variance(CONST_TENSOR(z), SLICE(const float, partials), uint parts,
                     SLICE(float, moments), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        FIRST_ROUND;
        floats total = MERGE_PARTS(partials).a;
        floats mean = LOAD(AT(z, 0, share.channel)) + total * (1.0f / w.pixels);
        Pair sums = {(floats)share.count, (floats)0.0f};
        EACH_ROUND(n) sums.b += DEVIATIONS(mean, 0.0f).b;
        sums = group_total(sums, w.rows, w, scratch);
        __global float *to = START(moments) + PART * 3 * w.padded + share.channel;
        if (share.writes) {
            deposit(to, sums.a, share.resumes), put(to + w.padded, mean);
            deposit(to + 2 * w.padded, sums.b, share.resumes);
        }
    }
}

// welford_moments: mean and variance in one pass.
//
// Writes   moments[parts][3][padded]
//
// Tracks deviations from a running mean, because subtracting the squared mean from the mean square
// loses a small variance under a large offset. The mean moves once a round, and until the end it is
// measured from the first pixel, so that late, small moves are not rounded away.
KERNEL welford_moments(CONST_TENSOR(z), SLICE(float, moments), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        __global float *to = START(moments) + PART * 3 * w.padded + share.channel;
        FIRST_ROUND;
        float count = 0.0f;
        floats origin = LOAD(AT(z, 0, share.channel)), mean = 0.0f, squares = 0.0f;
        if (share.resumes) count = *to, mean = get(to + w.padded), squares = get(to + 2 * w.padded);
        else if (share.count > 0) mean = unpack(next.at[0]) - origin;
        EACH_ROUND(n) {
            Pair sums = DEVIATIONS(origin, mean);
            count += min(share.count - n, (uint)LOADS);
            floats shift = sums.a * (1.0f / count);
            mean += shift, squares += sums.b - shift * sums.a;
        }
#if ITEMS > 1
        Pair rough = group_total((Pair){(floats)count, count * mean}, w.rows, w, scratch);
        float weight = 1.0f / fmax(rough.a.s0, 1.0f);
        floats centre = rough.b * weight, apart = mean - centre;
        Pair sums = group_total((Pair){count * apart, squares + count * apart * apart}, w.rows, w, scratch);
        count = rough.a.s0, mean = centre + sums.a * weight, squares = sums.b - sums.a * sums.a * weight;
#endif
        if (share.closes) mean += origin;
        if (share.writes) put(to, (floats)count), put(to + w.padded, mean), put(to + 2 * w.padded, squares);
    }
}

// The second stages. Each is launched as for one pixel.

KERNEL fast_mean_merge(SLICE(const float, partials), uint parts, SLICE(float, total), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        put_part(START(total), MERGE_PARTS(partials), w, share);
    }
}

KERNEL batchnorm_statistics(SLICE(const float, moments), uint parts, FORWARD_ARRAYS, Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Pair merged = merge_moments(own_moments(START(moments), parts, w, share), parts, count, w, scratch);
        FINISH_STATISTICS(merged.a, merged.b, share.channel, w.padded, LEADS(share));
    }
}

KERNEL batchnorm_coefficients(SLICE(const float, partials), uint parts, BACKWARD_ARRAYS, Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Statistics s = get_statistics(START(statistics) + share.channel, w.padded);
        Pair sums = MERGE_PARTS(partials);
        FINISH_SUMS(sums, s, share.channel, w.padded, LEADS(share));
    }
}
