// How the first layer's kernels walk an image of 4 padded channels, for a 3x3 convolution.
//
// A cell is 2x2 input pixels. Its window is the 4x4 pixels around it, and holds the patches of all
// its outputs: four with stride 1, which are one pool's contestants, or one with stride 2. A row of
// a window is 16 values, which is the depth of one `mma`, and neighbouring windows lie one chunk
// apart, so `load_matrices` takes them straight from a copy of the image. A task is ROWS rows of
// 16 cells. Each warp does its own tasks, and copies the next while it works on one.
//
// Defines  STRIDE, POOL, ROWS, ACTIVATION
//          MONOTONIC  1 if the activation never falls
// Launch   groups of whole warps: slabs of filters, then parts, which take turns at the tasks

#define SIDE (3 - STRIDE)          // outputs along a cell's side, before the pool
#define KEPT (POOL ? 1 : SIDE)     // and after it
#define WINDOW_ROWS (SIDE + 2)
#define LINE_CHUNKS 17
#define BAND_LINES (2 * ROWS + SIDE)
#define BAND_CHUNKS (BAND_LINES * LINE_CHUNKS)
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

// The contest can be held before the activation, among filters that carry their gain's sign.
#define EARLY_POOL (POOL && MONOTONIC)

// `strips` and `bands` count the tasks across and down an image.
typedef struct {
    int batch, height, width, filters, padded_filters;
    Divisor strips, bands;
} Layer;

// A task's first cell, as (column, row, image). Past the last task, the image is past the last.
INLINE int3 task_place(Layer l, int task) {
    return split_index(task, l.strips, l.bands) * (int3)(16, ROWS, 1);
}

INLINE int2 cells(Layer l) { return ((int2)(l.width, l.height) + 1) >> 1; }

// Starts to copy the pixels of a task's windows, with zeros outside the image.
INLINE void fetch_band(Warp warp, Layer l, __global const stored *x, int3 at, __local uint4 *band) {
    __local uint2 *pixels = (__local uint2 *)band;
    int top = 2 * at.y - 1, left = 2 * at.x - 1, height = at.z < l.batch ? l.height : 0;
    __global const uint2 *corner = (__global const uint2 *)x + ((at.z * l.height + top) * l.width + left);
    uint lines = (uint)(left + warp.lane) < l.width ? height : 0;
    UNROLL for (int line = 0; line < BAND_LINES; line++)
        copy_async8(pixels + line * 2 * LINE_CHUNKS + warp.lane, corner + (line * l.width + warp.lane), top + line < lines);
    int line = warp.lane / 2, last = 32 + warp.lane % 2;
    if (line < BAND_LINES)
        copy_async8(pixels + line * 2 * LINE_CHUNKS + last, corner + (line * l.width + last),
                    (left + last < l.width) & ((uint)(top + line) < height));
}

// FIRST_TASK starts the copies of a warp's first task, with FETCH(place, buffer), into the first
// of its two buffers of `size` chunks. EACH_TASK then heads a loop whose body finds the task `at`
// in `buffer`. All warps of a group go round equally often.
#define FIRST_TASK(warp, l, buffers, size)                                \
    const int warps = get_local_size(0) / 32, pace = get_num_groups(1) * warps; \
    int task = get_group_id(1) * warps + warp.index;                      \
    __local uint4 *buffer = buffers + 2 * warp.index * (size), *spare = buffer + (size), *swap; \
    int3 at = task_place(l, task), next;                                  \
    FETCH(at, buffer);                                                    \
    COMMIT_COPIES()
#define EACH_TASK(warp, l)                                                                       \
    for (; task - warp.index < l.batch * l.bands.value * l.strips.value &&                       \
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

// Adds up the warps' `count` results of `mma`, in order, as totals[count][32].
#define ADD_WARPS(warp, sums, count, totals)                                     \
    AWAIT_COPIES(0);                                                             \
    _Pragma("unroll 1") for (int turn = 0; turn < warps; turn++) {               \
        barrier(CLK_LOCAL_MEM_FENCE);                                            \
        if (turn == warp.index) {                                                \
            UNROLL for (int i = 0; i < (count); i++)                             \
                totals[32 * i + warp.lane] = turn ? totals[32 * i + warp.lane] + sums[i] : sums[i]; \
        }                                                                        \
    }                                                                            \
    barrier(CLK_LOCAL_MEM_FENCE)

// A value of consecutive 16x8 blocks of those totals, which lie side by side from `first` on.
INLINE float total_at(__local const float4 *totals, int first, int row, int column) {
    __local const float4 *lane = totals + 32 * (first + column / 8) + row % 8 * 4 + column % 8 / 2;
    return ((__local const float *)lane)[row / 8 * 2 + column % 2];
}

#define ONES ((uint2)(0x3f803f80u))
