// The passes that apply batch norm, its activation and its pool. walk.cl gives the launch and the
// order; the pixels walked are those of y.
//
// Defines  ACTIVATION
//          POOL    1 if a 2x2 max pool follows
//          RISING  1 if the activation never falls, so that its input decides the pool's winner
//          LIFTS_ZERO  1 if the activation of zero is not zero
// Matches  serial.cl

#define CELLS (POOL ? 4 : 1)
#define WINDOWS (POOL ? (UNROLL + 3) / 4 : UNROLL)

#if RISING
#define RANK(x) (x)
#else
#define RANK(x) ACTIVATE(x)
#endif

INLINE uint cell_pixel(uint pixel, uint cell, uint width) {
    return POOL ? window_pixel(window_start(pixel, width), cell, width) : pixel;
}

// The z of a window's first maximum, and its cell.
INLINE Pair winner(const floats z[CELLS], Statistics s) {
    Pair best = {z[0], (floats)0.0f};
    floats first = normalise(z[0], s), top = RANK(first);
    EACH(cell, CELLS - 1) {
        floats next = normalise(z[cell + 1], s), rank = RANK(next);
        best.a = select(best.a, z[cell + 1], rank > top);
        best.b = select(best.b, (floats)(cell + 1.0f), rank > top);
        top = select(top, rank, rank > top);
    }
    return best;
}

// batchnorm_forward: y = pool(activation(normalised z))
//
// Reads    moments[parts][3][padded], or if `parts` is 0 the finished statistics
// Writes   y; with a pool, the z of each winner
KERNEL batchnorm_forward(CONST_TENSOR(z), uint width, TENSOR(y), TENSOR(winners),
                         SLICE(const float, moments), uint parts, FORWARD_ARRAYS, Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Statistics s;
        Pair merged = merge_moments(START(moments), parts, count, w, share, scratch);
        if (ITEMS > 1 && parts > 0) {
            s = FINISH_STATISTICS(merged.a, merged.b, share.channel, w.padded, LEADS(share));
        } else {
            s = get_statistics(START(statistics) + share.channel, w.padded);
        }
        const float order[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        floats channel = PASTE(vload, WIDTH)(0, order) + (float)share.channel;
        EACH_ROUND(pixel, share, WINDOWS) {
            floats values[WINDOWS][CELLS];
            EACH(u, WINDOWS) EACH(cell, CELLS)
                values[u][cell] = LOAD(AT(z, cell_pixel(nth(w, share, pixel, u), cell, width), share.channel));
            EACH(u, WINDOWS) {
                floats best = winner(values[u], s).a, x = normalise(best, s), out = ACTIVATE(x);
                if (LIFTS_ZERO) out = select((floats)0.0f, out, channel < (float)w.channels);
                if (inside(share, pixel, u)) {
                    STORE(AT(y, nth(w, share, pixel, u), share.channel), out);
                    if (POOL) STORE(AT(winners, nth(w, share, pixel, u), share.channel), best);
                }
            }
        }
    }
}

// One item's part of the backward sums. `winners` is z where there is no pool.
INLINE Pair share_sums(CONST_TENSOR(winners), CONST_TENSOR(dy), Statistics s, Walk w, Share share) {
    Pair sums = {(floats)0.0f, (floats)0.0f};
    EACH_ROUND(pixel, share, UNROLL) {
        floats z[UNROLL], delta[UNROLL];
        EACH(u, UNROLL) {
            z[u] = LOAD(AT(winners, nth(w, share, pixel, u), share.channel));
            delta[u] = LOAD(AT(dy, nth(w, share, pixel, u), share.channel));
        }
        EACH(u, UNROLL) {
            floats x = normalise(z[u], s), g = delta[u] * SLOPE(x) * (float)inside(share, pixel, u);
            sums.a += g, sums.b = fma(g, z[u] - s.mean, sums.b);
        }
    }
    return sums;
}

// Overwrites one item's part of z with its δ.
INLINE void share_deltas(TENSOR(z), uint width, CONST_TENSOR(dy), Statistics s, Pair coefficients,
                         Walk w, Share share) {
    EACH_ROUND(pixel, share, WINDOWS) {
        floats values[WINDOWS][CELLS], delta[WINDOWS];
        EACH(u, WINDOWS) {
            uint at = nth(w, share, pixel, u);
            EACH(cell, CELLS) values[u][cell] = LOAD(AT(z, cell_pixel(at, cell, width), share.channel));
            delta[u] = LOAD(AT(dy, at, share.channel));
        }
        EACH(u, WINDOWS) {
            Pair best = winner(values[u], s);
            floats x = normalise(best.a, s), g = delta[u] * SLOPE(x);
            EACH(cell, CELLS) {
                floats mine = select((floats)0.0f, g, best.b == (float)cell);
                if (inside(share, pixel, u))
                    STORE(AT(z, cell_pixel(nth(w, share, pixel, u), cell, width), share.channel),
                          input_delta(values[u][cell], mine, s, coefficients));
            }
        }
    }
}

#define PASS(x) x##_base, x##_offset, x##_stride

// fast_mean_variance_delta: the backward counterpart of both fast_mean and fast_variance, which
// need the same two sums and so share one pass.
//
// Writes   partials[parts][2][padded]
KERNEL fast_mean_variance_delta(CONST_TENSOR(winners), CONST_TENSOR(dy),
                                SLICE(const float, statistics), SLICE(float, partials), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Statistics s = get_statistics(START(statistics) + share.channel, w.padded);
        Pair sums = share_sums(PASS(winners), PASS(dy), s, w, share);
        put_part(START(partials), group_total(sums, w, scratch), w, share);
    }
}

// batchnorm_backward: overwrites z with its δ.
//
// Reads    partials[parts][2][padded], or if `parts` is 0 the finished coefficients
KERNEL batchnorm_backward(TENSOR(z), uint width, CONST_TENSOR(dy), SLICE(const float, partials),
                          uint parts, BACKWARD_ARRAYS, Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Statistics s = get_statistics(START(statistics) + share.channel, w.padded);
        Pair factors, sums = merge_parts(START(partials), parts, w, share, scratch);
        if (ITEMS > 1 && parts > 0) {
            factors = FINISH_SUMS(sums, s, share.channel, w.padded, LEADS(share));
        } else {
            factors = get_pair(START(coefficients) + share.channel, w.padded);
        }
        share_deltas(PASS(z), width, PASS(dy), s, factors, w, share);
    }
}

#if ITEMS > 1
// batchnorm_backward_whole: both of those in one launch, for a small tensor.
//
// Launch   one part, so that a group has all the pixels of its channels
KERNEL batchnorm_backward_whole(TENSOR(z), uint width, CONST_TENSOR(winners), CONST_TENSOR(dy),
                                BACKWARD_ARRAYS, Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Statistics s = get_statistics(START(statistics) + share.channel, w.padded);
        Pair sums = group_total(share_sums(PASS(winners), PASS(dy), s, w, share), w, scratch);
        Pair factors = FINISH_SUMS(sums, s, share.channel, w.padded, LEADS(share));
        share_deltas(PASS(z), width, PASS(dy), s, factors, w, share);
    }
}
#endif
