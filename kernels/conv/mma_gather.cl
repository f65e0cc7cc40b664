// conv_mma_gather: the forward pass or the input gradient, as an implicit GEMM on `mma.sync`.
//
// The product's rows are pixels of `to`, its columns are their channels, and the sum runs over taps
// and the channels of `from`. The input gradient of a strided convolution splits into stride^2
// phases: the pixels at one offset in the stride's grid, which all have the same taps.
//
// Reads    from (x or dy), w, bias
// Writes   to (y or dx); with MOMENTS, moments[parts][3][channels] of the values as stored
// Defines  those of mma_tiles.cl, where B_TRANSPOSED selects the input gradient; MOMENTS; ACTIVATION
// Launch   a row of groups: tiles of channels, then phases, then `parts`, which take turns at the
//          tiles of pixels
// Order    fixed

#define BACKWARD B_TRANSPOSED
#define ROW_ITEMS (TILE_K / PIECE)
#define ROWS_AT_ONCE (ITEMS / ROW_ITEMS)
#define OUT_ITEMS (TILE_N / 8)

// The taps of one phase along one axis. Tap i is the kernel's `first + i * skip`, and for the
// pixel at p in the phase it reads `p * pace + origin + i * reach`.
typedef struct {
    int count, first, skip, pace, origin, reach;
} Axis;

INLINE Axis axis(Geometry g, int phase) {
    if (!BACKWARD) return (Axis){g.size, 0, 1, g.stride, -g.padding, g.dilation};
    if (g.stride == 1) return (Axis){g.size, 0, 1, 1, g.padding, -g.dilation};
    int first = 0, skip = 1;
    while (first < g.size && (phase + g.padding - first * g.dilation) % g.stride) first++;
    while (skip * g.dilation % g.stride) skip++;
    return (Axis){(g.size - first + skip - 1) / skip, first, skip, 1,
                  (phase + g.padding - first * g.dilation) / g.stride, -skip * g.dilation / g.stride};
}

typedef struct {
    __global const stored *from, *w;
    int stride, width, height, channels, first_channel, taps, length;
    Divisor depth;
    Axis across, down;
    float per_row; // 1 / across.count
    // For each row that this item copies: where its first tap reads.
    int column[TILE_M / ROWS_AT_ONCE], row[TILE_M / ROWS_AT_ONCE];
    uint offset[TILE_M / ROWS_AT_ONCE];
} Operands;

// Splits a place in the sum into the tap's column and row, and the channel.
INLINE int3 split_sum(const Operands *o, int k) {
    int tap = quotient(k, o->depth), row = (int)((tap + 0.5f) * o->per_row);
    return (int3)(tap - row * o->across.count, row, k - tap * o->depth.value);
}

INLINE void load_step(const Operands *o, Geometry g, int step, __local uint4 *stage) {
    int item = get_local_id(0), column = item % ROW_ITEMS * PIECE, k = step * TILE_K + column;
    int3 tap = split_sum(o, k);
    int right = tap.x * o->across.reach, below = tap.y * o->down.reach;
    uint shift = (uint)(below * o->width + right) * o->stride + tap.z;
    UNROLL for (int i = 0; i < TILE_M / ROWS_AT_ONCE; i++) {
        bool valid = (k < o->length) & ((uint)(o->column[i] + right) < o->width) & ((uint)(o->row[i] + below) < o->height);
        copy_to_tile(stage, TILE_K, item / ROW_ITEMS + i * ROWS_AT_ONCE, column, PIECE,
                     o->from + (o->offset[i] + shift), valid);
    }
#if BACKWARD
    // Few rows and several chunks of each, because finding a row costs more than finding a chunk.
    const int row_items = LARGER(ITEMS / TILE_K, 2) < OUT_ITEMS ? LARGER(ITEMS / TILE_K, 2) : OUT_ITEMS;
    UNROLL for (int first = 0; first < TILE_K; first += ITEMS / row_items) {
        int row = first + item / row_items;
        if (ITEMS / row_items > TILE_K && row >= TILE_K) break;
        int3 at = split_sum(o, step * TILE_K + row);
        int place = (o->down.first + at.y * o->down.skip) * g.size + o->across.first + at.x * o->across.skip;
        uint offset = (uint)(at.z * o->taps + place) * o->channels + o->first_channel;
        UNROLL for (int i = 0; i < OUT_ITEMS / row_items; i++) {
            int n = (item % row_items + i * row_items) * 8;
            bool valid = (step * TILE_K + row < o->length) & (o->first_channel + n < o->channels);
            copy_to_tile(stage + A_CHUNKS, TILE_N, row, n, 8, o->w + (offset + n), valid);
        }
    }
#else
    int filters = k < o->length ? o->channels : 0;
    UNROLL for (int first = 0; first < TILE_N; first += ROWS_AT_ONCE) {
        int row = first + item / ROW_ITEMS, filter = o->first_channel + row;
        if (ROWS_AT_ONCE > TILE_N && row >= TILE_N) break;
        copy_to_tile(stage + A_CHUNKS, TILE_K, row, column, PIECE, o->w + ((uint)filter * o->length + k), filter < filters);
    }
#endif
}

// The pixel of `to` for a row of the product, or -1.
INLINE int written_pixel(Geometry g, int row, int rows, int2 phase, Divisor width, Divisor height) {
    if (!BACKWARD || g.stride == 1) return row < rows ? row : -1;
    int3 at = split_index(row, width, height);
    int2 place = at.xy * g.stride + phase;
    bool inside = row < rows && place.x < g.in_width && place.y < g.in_height;
    return inside ? (at.z * g.in_height + place.y) * g.in_width + place.x : -1;
}

// Merges the items' statistics, each of `count` values of 8 channels, into one part's.
INLINE void write_moments(__local float *shared, float count, float8 mean, float8 squares,
                          __global float *part, int first_channel, int channels) {
    int item = get_local_id(0);
    vstore8(mean, item, shared);
    vstore8(squares, ITEMS + item, shared);
    shared[16 * ITEMS + item] = count;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= TILE_N || first_channel + item >= channels) return;
    float total = 0.0f, average = 0.0f, deviations = 0.0f;
    for (int other = 0; other < ITEMS / OUT_ITEMS; other++) {
        float more = shared[16 * ITEMS + other * OUT_ITEMS], gap = shared[other * TILE_N + item] - average;
        float share = DIVIDE(more, fmax(total + more, 1.0f));
        deviations += shared[8 * ITEMS + other * TILE_N + item] + gap * gap * total * share;
        average += gap * share, total += more;
    }
    part += first_channel + item;
    part[0] = total, part[channels] = average, part[2 * channels] = deviations;
}

// `width` and `height` are a phase's, and `depth` is the padded channels of `from`. `extra` says
// whether there is a bias, or for the input gradient whether to accumulate.
__kernel GROUP(ITEMS, 1) void conv_mma_gather(CONST_TENSOR(from), SLICE(const stored, w), TENSOR(to),
                                              SLICE(const float, bias), SLICE(float, moments), uint extra,
                                              Geometry g, Divisor width, Divisor height, Divisor depth, int parts) {
    __local uint4 stages[LARGER(LARGER(STAGES * STAGE_CHUNKS, TILE_M * OUT_ITEMS), 5 * ITEMS)];
    WARP(warp, ITEMS);
    int item = get_local_id(0), rows = g.batch * height.value * width.value;
    int channels = BACKWARD ? g.padded_channels : g.padded_filters, phases = BACKWARD ? g.stride : 1;
    uint channel_tiles = (channels + TILE_N - 1) / TILE_N, rest = (uint)get_group_id(0) / channel_tiles;
    int2 phase = (int2)(rest % phases, rest / phases % phases);
    int part = rest / phases / phases;

    Operands o;
    o.from = AT(from, 0, 0), o.w = START(w), o.stride = from_stride, o.depth = depth;
    o.width = BACKWARD ? g.out_width : g.in_width, o.height = BACKWARD ? g.out_height : g.in_height;
    o.channels = channels, o.first_channel = (uint)get_group_id(0) % channel_tiles * TILE_N;
    o.across = axis(g, phase.x), o.down = axis(g, phase.y), o.taps = g.size * g.size;
    o.per_row = 1.0f / max(o.across.count, 1), o.length = o.across.count * o.down.count * depth.value;
    int steps = (o.length + TILE_K - 1) / TILE_K, channel = o.first_channel + item % OUT_ITEMS * 8;

    // Sums of deviations from the item's first value, which keep a small variance under a large mean.
    float8 pivot = 0.0f, sum = 0.0f, squares = 0.0f;
    float count = 0.0f;
    for (int first = part * TILE_M; first < rows; first += parts * TILE_M) {
        UNROLL for (int i = 0; i < TILE_M / ROWS_AT_ONCE; i++) {
            int row = first + item / ROW_ITEMS + i * ROWS_AT_ONCE;
            int3 at = split_index(min(row, rows - 1), width, height);
            o.column[i] = at.x * o.across.pace + o.across.origin;
            o.row[i] = at.y * o.down.pace + o.down.origin;
            o.offset[i] = (uint)((at.z * o.height + o.row[i]) * o.width + o.column[i]) * from_stride;
        }
        Sums sums;
#define LOAD(step, stage) load_step(&o, g, step, stage)
        MULTIPLY(warp, stages, sums, steps, LOAD);

        // The tile goes through local memory, so that each item stores whole chunks.
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int m = 0; m < WARP_M / 16; m++) UNROLL for (int lower = 0; lower < 2; lower++) {
            int row = fragment_place(warp, m, 0).y + 8 * lower;
            int pixel = BACKWARD && extra ? written_pixel(g, first + row, rows, phase, width, height) : -1;
            UNROLL for (int n = 0; n < WARP_N / 8; n++) {
                int column = fragment_place(warp, m, n).x, c = o.first_channel + column;
                float2 value = lower ? sums[m][n].hi : sums[m][n].lo;
#if BACKWARD
                if (pixel >= 0 && c < channels) value += unpack_bf16(*(__global const uint *)AT(to, pixel, c));
#elif !MOMENTS
                if (extra && c < channels) value += vload2(0, START(bias) + c);
                value = (float2)(c < g.filters ? ACTIVATE(value.x) : 0.0f, c + 1 < g.filters ? ACTIVATE(value.y) : 0.0f);
#endif
                ((__local uint *)(stages + swizzled(row, column / 8, OUT_ITEMS)))[warp.lane % 4] = pack_bf16(value.x, value.y);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 2
        for (int row = item / OUT_ITEMS; row < TILE_M; row += ITEMS / OUT_ITEMS) {
            int pixel = written_pixel(g, first + row, rows, phase, width, height);
            if (pixel < 0) continue;
            uint4 chunk = stages[swizzled(row, item % OUT_ITEMS, OUT_ITEMS)];
            if (channel < channels) *(__global uint4 *)AT(to, pixel, channel) = chunk;
#if MOMENTS
            float8 value = unpack_chunk(chunk);
            if (count == 0.0f) pivot = value;
            value -= pivot;
            sum += value, squares += value * value, count += 1.0f;
#endif
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#if MOMENTS
    float8 mean = sum * (1.0f / fmax(count, 1.0f));
    write_moments((__local float *)stages, count, pivot + mean, fmax(squares - sum * mean, 0.0f),
                  START(moments) + part * 3 * channels, o.first_channel, channels);
#endif
}
