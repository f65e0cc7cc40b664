// conv_mma_weights: the weight gradient, as an implicit GEMM on `mma.sync`.
//
// The product's rows are filters, its columns are taps and channels, and the sum runs over pixels.
//
// Reads    x, dy
// Writes   dw[parts][filters][taps][channels], overwritten or added to as the clock says
// Defines  those of mma_tiles.cl, with both operands transposed
// Launch   groups: tiles of columns, tiles of filters, parts of `steps` steps
// Order    fixed

// Items that share a pixel of x. Each copies several columns, because finding a pixel is costly.
#define ROW_ITEMS 8
#define COLUMNS (TILE_N / PIECE / ROW_ITEMS)

typedef struct {
    __global const stored *x, *dy;
    uint x_stride, dy_stride;
    int first_pixel, pixels, first_filter;
    Divisor width, height;
    // For each column that this item copies: its tap's place relative to the window.
    int right[COLUMNS], below[COLUMNS];
    uint shift[COLUMNS];
} Operands;

INLINE void load_step(const Operands *o, Geometry g, int step, __local uint4 *stage) {
    int item = get_local_id(0), first_pixel = o->first_pixel + step * TILE_K;
    UNROLL for (int first = 0; first < A_CHUNKS; first += ITEMS) {
        if (ITEMS > A_CHUNKS && item >= A_CHUNKS) break;
        int row = (first + item) / (TILE_M / 8), column = item % (TILE_M / 8) * 8;
        int pixel = first_pixel + row, filter = o->first_filter + column;
        copy_to_tile(stage, TILE_M, row, column, 8, o->dy + (pixel * o->dy_stride + filter),
                     (pixel < o->pixels) & (filter < g.padded_filters));
    }
    UNROLL for (int first = 0; first < TILE_K; first += ITEMS / ROW_ITEMS) {
        int row = first + item / ROW_ITEMS;
        int3 at = split_index(first_pixel + row, o->width, o->height);
        int left = at.x * g.stride, top = at.y * g.stride;
        uint offset = (uint)((at.z * g.in_height + top) * g.in_width + left) * o->x_stride;
        UNROLL for (int i = 0; i < COLUMNS; i++) {
            bool valid = (at.z < g.batch) & ((uint)(left + o->right[i]) < g.in_width) & ((uint)(top + o->below[i]) < g.in_height);
            copy_to_tile(stage + A_CHUNKS, TILE_N, row, (item % ROW_ITEMS + i * ROW_ITEMS) * PIECE, PIECE,
                         o->x + (offset + o->shift[i]), valid);
        }
    }
}

__kernel GROUP(ITEMS, 1) void conv_mma_weights(CONST_TENSOR(x), CONST_TENSOR(dy), SLICE(float, dw), Geometry g,
                                               Divisor width, Divisor height, int steps, Clock clock) {
    __local uint4 stages[STAGES * STAGE_CHUNKS];
    WARP(warp, ITEMS);
    int first_column = get_group_id(0) * TILE_N, part = get_group_id(2);
    int length = g.size * g.size * g.padded_channels;

    Operands o;
    o.x = AT(x, 0, 0), o.dy = AT(dy, 0, 0), o.x_stride = x_stride, o.dy_stride = dy_stride;
    o.first_pixel = part * steps * TILE_K, o.pixels = g.batch * g.out_height * g.out_width;
    o.first_filter = get_group_id(1) * TILE_M, o.width = width, o.height = height;
    UNROLL for (int i = 0; i < COLUMNS; i++) {
        int column = first_column + ((int)get_local_id(0) % ROW_ITEMS + i * ROW_ITEMS) * PIECE;
        int tap = column / g.padded_channels;
        o.right[i] = column < length ? tap % g.size * g.dilation - g.padding : INT_MIN;
        o.below[i] = tap / g.size * g.dilation - g.padding;
        o.shift[i] = ((uint)o.below[i] * g.in_width + o.right[i]) * x_stride + column % g.padded_channels;
    }
    steps = min(steps, (o.pixels - o.first_pixel + TILE_K - 1) / TILE_K);
    Sums sums;
#define LOAD(step, stage) load_step(&o, g, step, stage)
    MULTIPLY(warp, stages, sums, steps, LOAD);

    EACH_FRAGMENT(m, n) UNROLL for (int lower = 0; lower < 2; lower++) {
        int2 at = fragment_place(warp, m, n) + (int2)(first_column, o.first_filter + 8 * lower);
        if (at.x >= length || at.y >= g.padded_filters) continue;
        __global float2 *to = (__global float2 *)(START(dw) + ((uint)(part * g.padded_filters + at.y) * length + at.x));
        float2 value = lower ? sums[m][n].hi : sums[m][n].lo;
        *to = clock.accumulate ? *to + value : value;
    }
}
