// How the first layer's tensor-core kernels walk the image; cells.cl defines the terms.
//
// A row of a window is 16 values, which is the depth of one `mma`, and neighbouring windows lie one
// chunk apart, so `load_matrices` takes them straight from a copy of the image: a band. Each warp
// does its own tasks, which have 16 COLUMNS, and copies the next while it works on one.

#define LINE_CHUNKS 17
#define BAND_LINES (2 * ROWS + SIDE)
#define BAND_CHUNKS (BAND_LINES * LINE_CHUNKS)

// The contest can be held before the activation, among filters that carry their gain's sign.
#define EARLY_POOL (POOL && MONOTONIC)

INLINE void copy_band(Warp warp, Layer l, __global const stored *x, int3 at, __local uint4 *band, bool interior) {
    __local uint2 *pixels = (__local uint2 *)band;
    int top = 2 * at.y - 1, left = 2 * at.x - 1, height = at.z < l.batch ? l.height : 0;
    __global const uint2 *corner = (__global const uint2 *)x + ((at.z * l.height + top) * l.width + left + warp.lane);
    uint lines = (uint)(left + warp.lane) < l.width ? height : 0;
    UNROLL for (int line = 0; line < BAND_LINES; line++)
        copy_async8(pixels + line * 2 * LINE_CHUNKS + warp.lane, corner + line * l.width, interior || top + line < lines);
    int line = warp.lane / 2, last = 32 + warp.lane % 2;
    if (line < BAND_LINES)
        copy_async8(pixels + line * 2 * LINE_CHUNKS + last, corner + (line * l.width + last - warp.lane),
                    interior || (left + last < l.width) & ((uint)(top + line) < height));
}

// Starts to copy the pixels of a task's windows, with zeros outside the image.
INLINE void fetch_band(Warp warp, Layer l, __global const stored *x, int3 at, __local uint4 *band) {
    bool interior = (at.x > 0) & (at.y > 0) & (2 * at.x + 32 < l.width) & (2 * at.y + BAND_LINES <= l.height) & (at.z < l.batch);
    if (interior) copy_band(warp, l, x, at, band, true);
    else copy_band(warp, l, x, at, band, false);
}

// FIRST_TASK starts the copies of a warp's first task, with FETCH(place, buffer), into the first
// of its two buffers of `size` chunks. EACH_TASK then heads a loop whose body finds the task `at`
// in `buffer`. All warps of a group go round equally often.
#define FIRST_TASK(warp, l, buffers, size, warp_count)                    \
    const int warps = warp_count, pace = get_num_groups(1) * warps; \
    int task = get_group_id(1) * warps + warp.index;                      \
    __local uint4 *buffer = buffers + 2 * warp.index * (size), *spare = buffer + (size), *swap; \
    int3 at = task_place(l, task), next;                                  \
    FETCH(at, buffer);                                                    \
    COMMIT_COPIES()
#define EACH_TASK(warp, l)                                                                       \
    for (; task - warp.index < task_count(l) &&                                                  \
           (next = task_place(l, task + pace), sync_warp(), FETCH(next, spare), await_task(), 1); \
         task += pace, at = next, swap = buffer, buffer = spare, spare = swap)

INLINE void await_task(void) {
    COMMIT_COPIES();
    AWAIT_COPIES(1);
    sync_warp();
}

// One line of a band as a block of 16 cells by 16 values. `order` is down_first or across_first.
INLINE uint4 load_windows(Warp warp, __local const uint4 *band, int line, int2 order, bool transposed) {
    return load_matrices(warp, band + line * LINE_CHUNKS + order.y + order.x, transposed);
}

// The weights that meet values `value` and `value + 1` of a window's row, for the output that lies
// `right` pixels into the cell. For EARLY_POOL they are multiplied by the sign of `gain`.
INLINE uint weight_pair(Layer l, __global const stored *w, int filter, int row, int right, int value, float gain) {
    int place = value - 4 * right;
    if (filter >= l.padded_filters || place < 0 || place >= 12) return 0;
    uint pair = *(__global const uint *)(w + filter * PATCH + row * 12 + place);
    return !EARLY_POOL ? pair : gain == 0.0f ? 0 : gain < 0.0f ? pair ^ 0x80008000u : pair;
}

// The factor and the term that turn a sum over `weight_pair`s into the activation's input.
INLINE float2 affine(Statistics s) {
    return (float2)(EARLY_POOL ? fabs(s.gain) : s.gain, s.bias - s.mean * s.gain);
}

// Adds up the warps' `count` results of `mma`, in order, as totals[count][32]. They pass through
// the warps' buffers, as many at a time as fit.
#define ADD_WARPS(warp, sums, count, buffers, size, totals)                                      \
    AWAIT_COPIES(0);                                                                             \
    UNROLL for (int done = 0; done < (count); done += (size) / 16) {                             \
        int now = min((count) - done, (size) / 16);                                              \
        barrier(CLK_LOCAL_MEM_FENCE);                                                            \
        UNROLL for (int i = 0; i < (size) / 16; i++) if (done + i < (count))                     \
            buffers[2 * warp.index * (size) + 32 * i + warp.lane] = as_uint4(sums[done + i]);    \
        barrier(CLK_LOCAL_MEM_FENCE);                                                            \
        for (int i = get_local_id(0); i < 32 * now; i += 32 * warps) {                           \
            float4 sum = 0.0f;                                                                   \
            UNROLL for (int other = 0; other < warps; other++) sum += as_float4(buffers[2 * other * (size) + i]); \
            totals[32 * done + i] = sum;                                                         \
        }                                                                                        \
    }                                                                                            \
    barrier(CLK_LOCAL_MEM_FENCE)

// A value of consecutive 16x8 blocks of those totals, which lie side by side from `first` on.
INLINE float total_at(__local const float *totals, int first, uint row, uint column) {
    return totals[128 * (first + column / 8) + row % 8 * 16 + column % 8 / 2 * 4 + row / 8 * 2 + column % 2];
}

#define ONES ((uint2)(0x3f803f80u))
