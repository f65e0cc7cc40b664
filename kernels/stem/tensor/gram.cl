// stem_gram: batch norm's sums from the Gram matrix; see project.cl. Products of bf16 values are
// exact, so the only error is that of adding in f32.
//
// Reads    x, w
// Writes   moments[parts][filters] of (Σ z, Σ z²)
//          projections[filters + 1][parts][RECORD] of Σ z p for each filter, and last Σ p
// Defines  GRAM_WARPS, the warps in a group
// Launch   see cells.cl; one slab, of at most 64 filters
// Order    fixed

#define GRAM_BLOCK(row, other) (2 * ROW_PAIR(row, other))
#define SUM_BLOCK(row) (2 * ROW_PAIRS + (row))
#define GRAM_BLOCKS SUM_BLOCK(WINDOW)

INLINE float window_sum(__local const float *totals, int row, int value, int other_row, int other_value) {
    return total_at(totals, other_row < 0 ? SUM_BLOCK(row) : GRAM_BLOCK(row, other_row), value, other_row < 0 ? 0 : other_value);
}

__kernel GROUP(32 * GRAM_WARPS, 1) void stem_gram(CONST_TENSOR(x), SLICE(const stored, w), Layer l,
                                                  SLICE(float, moments), SLICE(float, projections)) {
    __local uint4 buffers[GRAM_WARPS * 2 * BAND_CHUNKS];
    __local float4 totals[32 * GRAM_BLOCKS];
    __local float gram[PATCH + 1][PATCH];
    WARP(warp, 32 * GRAM_WARPS);
#define FETCH(at, buffer) fetch_band(warp, l, AT(x, 0, 0), at, buffer)
    FIRST_TASK(warp, l, buffers, BAND_CHUNKS, GRAM_WARPS);

    float4 sums[GRAM_BLOCKS];
    UNROLL for (int i = 0; i < GRAM_BLOCKS; i++) sums[i] = 0.0f;
    int2 size = cells(l);
    EACH_TASK(warp, l) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            // A window past the edge can still hold pixels of the image.
            int inside = at.y + row < size.y ? size.x - at.x - warp.lane % 4 * 2 : 0;
            uint left = (inside > 0 ? 0xffffu : 0) | (inside > 1 ? 0xffff0000u : 0);
            uint right = (inside > 8 ? 0xffffu : 0) | (inside > 9 ? 0xffff0000u : 0);
            uint4 windows[WINDOW];
            UNROLL for (int i = 0; i < WINDOW; i++) windows[i] = load_windows(warp, buffer, 2 * row + i, down_first(warp), true);
            UNROLL for (int i = 0; i < WINDOW; i++) {
                uint4 a = windows[i].xzyw & (uint4)(left, left, right, right);
                sums[SUM_BLOCK(i)] = mma(warp, a, ONES, sums[SUM_BLOCK(i)]);
                UNROLL for (int other = i; other < WINDOW && other < i + 3; other++) {
                    int block = GRAM_BLOCK(i, other);
                    sums[block] = mma(warp, a, windows[other].lo, sums[block]);
                    sums[block + 1] = mma(warp, a, windows[other].hi, sums[block + 1]);
                }
            }
        }
    }
    ADD_WARPS(warp, sums, GRAM_BLOCKS, buffers, BAND_CHUNKS, totals);
    int item = get_local_id(0), part = get_group_id(1), filters = l.padded_filters;
    project((__local float *)totals, gram, START(w), filters, START(projections));
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (item >= 2 * filters) return;
    __global const float4 *with = (__global const float4 *)START(projections) +
                                  ((item % 2 ? item / 2 : filters) * get_num_groups(1) + part) * (RECORD / 4);
    float sum = 0.0f;
    EACH(j, PATCH / 4) sum += dot(load4(START(w) + item / 2 * PATCH + 4 * j), with[j]);
    START(moments)[2 * part * filters + item] = sum;
}
#undef FETCH
