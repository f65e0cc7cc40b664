// How work-items divide a tensor between them, and how they add up what they found.
//
// Defines  ITEMS   the size of a work-group. 1 selects the layout for CPUs.
//          LOADS  the loads that an item keeps in flight, a multiple of 4
// Launch   [blocks of `lanes` vectors, parts] work-groups
// Order    fixed for one launch size, with no atomics
//
// On a GPU, a group is `rows` by `lanes` items. An item keeps one vector of channels, so that its
// constants stay in registers, and all groups sweep the pixels together. On a CPU, an item takes
// a contiguous block of pixels with all their channels, `rows` pixels at a time.

// Mirrors `Walk` in src/ops/batchnorm/walk.rs.
typedef struct { uint pixels, channels, padded, rows, reversed; Divisor lanes, step; } Walk;

// The `count` pixels first, first + step, … of one vector of channels.
typedef struct {
    uint channel, first, step, count;
    bool writes;  // this item writes its group's results for these channels
    bool resumes; // it has done so before in this launch
    bool closes;  // it will not do so again
} Share;

#define KERNEL __kernel GROUP(ITEMS, 1) void
#define PART ((uint)get_group_id(1))
// Whether this is the one item of the launch that speaks for its channels.
#define LEADS(share) ((share).writes && !(share).resumes && PART == 0)

#if ITEMS == 1

#define SCRATCH __local float4 *scratch = 0
INLINE uint block_start(Walk w, uint part) { return (ulong)w.pixels * part / get_num_groups(1); }
#define EACH_SHARE(share, w) \
    for (uint start = block_start(w, PART), stop = block_start(w, PART + 1), at = start; \
         at < stop; at += w.rows) \
        for (Share share = {0, at, 1, min(w.rows, stop - at), true, at > start, at + w.rows >= stop}; \
             share.channel < w.padded; share.channel += WIDTH)
#define EACH_PART(part, parts, w) for (uint part = 0; part < parts; part++)
INLINE Pair group_total(Pair mine, uint rows, Walk w, __local float4 *scratch) { return mine; }

#else

// A pair is planes of float4, a little apart so that neighbouring items use different banks.
#define QUADS (WIDTH / 2)
#define PLANE (ITEMS + 4)
#define SCRATCH __local float4 scratch[QUADS * PLANE]
#define ROW(w) quotient(get_local_id(0), w.lanes)
#define LANE(w) ((uint)get_local_id(0) - ROW(w) * w.lanes.value)
INLINE Share item_share(Walk w) {
    uint channel = (get_group_id(0) * w.lanes.value + LANE(w)) * WIDTH;
    bool busy = ROW(w) < w.rows && channel < w.padded;
    uint first = PART * w.rows + ROW(w), step = w.step.value;
    uint count = busy ? quotient(w.pixels + step - 1 - first, w.step) : 0;
    // A pass that starts where the last one ended finds its first pixels in the cache.
    if (w.reversed) first = w.pixels - 1 - first, step = -step;
    return (Share){busy ? channel : 0, first, step, count, busy && ROW(w) == 0, false, true};
}
#define EACH_SHARE(share, w) Share share = item_share(w);
// In rounds of two, of which the last may run past the end.
#define EACH_PART(part, parts, w) \
    for (uint start = ROW(w); start < parts; start += 2 * w.rows) \
        EACH(u, 2) for (uint part = start + u * w.rows, once = 1; once; once = 0)

// Sums over the group's first `rows` by a wide tree, and gives every item its lane's total.
#define BRANCHES 12
INLINE Pair group_total(Pair mine, uint rows, Walk w, __local float4 *scratch) {
    union { Pair pair; float4 quads[QUADS]; } sum = {mine};
    EACH(q, QUADS) if (ROW(w) < rows) scratch[q * PLANE + get_local_id(0)] = sum.quads[q];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint left = min(rows, w.rows), kept; left > 1; left = kept) {
        kept = (left + BRANCHES - 1) / BRANCHES;
        for (uint task = ROW(w); ROW(w) < w.rows && task < kept * QUADS; task += w.rows) {
            __local float4 *at = scratch + task % QUADS * PLANE + task / QUADS * w.lanes.value + LANE(w);
            float4 total = 0.0f;
            EACH(branch, BRANCHES)
                total += task / QUADS + branch * kept < left ? at[branch * kept * w.lanes.value] : (float4)0.0f;
            *at = total;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (rows > 0) EACH(q, QUADS) sum.quads[q] = scratch[q * PLANE + LANE(w)];
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum.pair;
}

#endif

// A vector as it lies in memory, which in bf16 takes half the registers.
#if BF16 && WIDTH == 8
typedef uint4 packed;
INLINE packed load_packed(__global const stored *p) { return *(__global const uint4 *)p; }
#define unpack unpack_chunk
#else
typedef floats packed;
#define load_packed LOAD
#define unpack(v) (v)
#endif

// A share is walked in rounds. Each is fetched while the one before is used, and the first while
// the constants are found: left to itself, a compiler waits for memory several times a round.
typedef struct { packed at[LOADS]; } Round;
#define EACH_OF_ROUND(u, pixels) EACH(u, pixels) if (n + u < share.count)
INLINE uint nth(Share share, uint n) { return share.first + n * share.step; }

// `count` pixels of the share from its `n`th on; zeros past its end. The loop's bound is a
// constant, as one that is only known after inlining may not be unrolled.
INLINE Round fetch(CONST_TENSOR(x), Share share, uint n, uint count) {
    Round round;
    EACH(u, LOADS) if (u < count)
        round.at[u] = n + u < share.count ? load_packed(AT(x, nth(share, n + u), share.channel)) : (packed)0;
    return round;
}

// Stores a group's sums in partials[parts][2][padded].
INLINE void put_part(__global float *partials, Pair sums, Walk w, Share share) {
    __global float *to = partials + PART * 2 * w.padded + share.channel;
    if (share.writes) deposit(to, sums.a, share.resumes), deposit(to + w.padded, sums.b, share.resumes);
}

// One plane of a part, or zeros past the last.
#define OF_PART(values, planes, plane) \
    (part < parts ? get(values + (part * planes + plane) * w.padded + share.channel) : (floats)0.0f)

// An item's share of partials[parts][2][padded], for `group_total`. The whole group must go on to
// that even with no parts to add: some compilers mistranslate a barrier that is under a condition.
INLINE Pair own_parts(__global const float *partials, uint parts, Walk w, Share share) {
    Pair sums = {(floats)0.0f, (floats)0.0f};
    EACH_PART(part, parts, w) sums.a += OF_PART(partials, 2, 0), sums.b += OF_PART(partials, 2, 1);
    return sums;
}
#define MERGE_PARTS(partials) group_total(own_parts(START(partials), parts, w, share), parts, w, scratch)

// Likewise of moments[parts][3][padded]: the sums of deviations and of their squares. These are
// taken from the first part's mean, so that a large mean does not swamp a small variance.
typedef struct { floats origin; Pair sums; } Deviations;
INLINE Deviations own_moments(__global const float *moments, uint parts, Walk w, Share share) {
    Deviations own = {get(moments + w.padded + share.channel), {(floats)0.0f, (floats)0.0f}};
    EACH_PART(part, parts, w) {
        floats apart = OF_PART(moments, 3, 1) - own.origin, weighted = OF_PART(moments, 3, 0) * apart;
        own.sums.a += weighted, own.sums.b += fma(weighted, apart, OF_PART(moments, 3, 2));
    }
    return own;
}

// The mean and variance of all `count` values.
INLINE Pair merge_moments(Deviations own, uint parts, float count, Walk w, __local float4 *scratch) {
    Pair sums = group_total(own.sums, parts, w, scratch);
    floats shift = sums.a * (1.0f / count), variance = sums.b * (1.0f / count) - shift * shift;
    return (Pair){own.origin + shift, variance < 0.0f ? (floats)0.0f : variance};
}
