// stem_gram: the sums over z = w p that batch norm needs, from the image's patches p alone.
//
// With the Gram matrix P = Σ p pᵀ, Σ z p is P w and Σ z² is wᵀ P w. P is the sum, over a cell's
// outputs, of parts of the windows' Gram matrix, which takes fewer `mma`s than z itself would.
// Products of bf16 values are exact, so the only error is that of adding in f32.
//
// Reads    x, w
// Writes   moments[parts][filters] of (Σ z, Σ z²)
//          projections[filters + 1][parts][RECORD] of Σ z p for each filter, and last Σ p
// Defines  GRAM_WARPS, the warps in a group
// Launch   see cells.cl; one slab, of at most 64 filters
// Order    fixed

// Rows of a window that are more than 2 apart share no patch.
#define GRAM_BLOCK(row, other) (7 * (row) + 2 * ((other) - (row)))
#define SUM_BLOCK(row) (7 * (row) + 6)
#define GRAM_BLOCKS (7 * WINDOW_ROWS)

// P[first][second], or with `first` = PATCH, Σ p[second].
INLINE float patch_sum(__local const float4 *totals, int first, int second) {
    int low = min(first, second), high = max(first, second);
    float sum = 0.0f;
    for (int place = 0; place < SIDE * SIDE; place++) {
        int below = place / 2, shift = place % 2 * 4, row = low / 12 + below;
        sum += first == PATCH ? total_at(totals, SUM_BLOCK(row), low % 12 + shift, 0)
                              : total_at(totals, GRAM_BLOCK(row, high / 12 + below), low % 12 + shift, high % 12 + shift);
    }
    return sum;
}

__kernel GROUP(32 * GRAM_WARPS, 1) void stem_gram(CONST_TENSOR(x), SLICE(const stored, w), Layer l,
                                                  SLICE(float, moments), SLICE(float, projections)) {
    __local uint4 buffers[LARGER(GRAM_WARPS * 2 * BAND_CHUNKS, 32 * GRAM_BLOCKS)];
    __local float gram[PATCH + 1][PATCH];
    WARP(warp, 32 * GRAM_WARPS);
#define FETCH(at, buffer) fetch_band(warp, l, AT(x, 0, 0), at, buffer)
    FIRST_TASK(warp, l, buffers, BAND_CHUNKS);

    float4 sums[GRAM_BLOCKS];
    UNROLL for (int i = 0; i < GRAM_BLOCKS; i++) sums[i] = 0.0f;
    int2 size = cells(l);
    EACH_TASK(warp, l) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            // A window past the edge can still hold pixels of the image.
            int inside = at.y + row < size.y ? size.x - at.x - warp.lane % 4 * 2 : 0;
            uint left = (inside > 0 ? 0xffffu : 0) | (inside > 1 ? 0xffff0000u : 0);
            uint right = (inside > 8 ? 0xffffu : 0) | (inside > 9 ? 0xffff0000u : 0);
            uint4 windows[WINDOW_ROWS];
            UNROLL for (int i = 0; i < WINDOW_ROWS; i++) windows[i] = load_windows(warp, buffer, 2 * row + i, down_first(warp), true);
            UNROLL for (int i = 0; i < WINDOW_ROWS; i++) {
                uint4 a = windows[i].xzyw & (uint4)(left, left, right, right);
                sums[SUM_BLOCK(i)] = mma(warp, a, ONES, sums[SUM_BLOCK(i)]);
                UNROLL for (int other = i; other < WINDOW_ROWS && other < i + 3; other++) {
                    int block = GRAM_BLOCK(i, other);
                    sums[block] = mma(warp, a, windows[other].lo, sums[block]);
                    sums[block + 1] = mma(warp, a, windows[other].hi, sums[block + 1]);
                }
            }
        }
    }
    __local float4 *totals = (__local float4 *)buffers;
    ADD_WARPS(warp, sums, GRAM_BLOCKS, totals);

    int item = get_local_id(0), part = get_group_id(1), parts = get_num_groups(1), filters = l.padded_filters;
    for (int i = item; i < (PATCH + 1) * PATCH; i += 32 * GRAM_WARPS) gram[i / PATCH][i % PATCH] = patch_sum(totals, i / PATCH, i % PATCH);
    barrier(CLK_LOCAL_MEM_FENCE);
    __local float *projected = (__local float *)buffers;
    for (int i = item; i < (filters + 1) * RECORD; i += 32 * GRAM_WARPS) {
        int filter = i / RECORD, k = i % RECORD;
        float sum = k < PATCH && filter == filters ? gram[PATCH][k] : 0.0f;
        if (k < PATCH && filter < filters) {
#pragma unroll
            for (int j = 0; j < PATCH; j += 4)
                sum += dot(load4(START(w) + filter * PATCH + j), (float4)(gram[j][k], gram[j + 1][k], gram[j + 2][k], gram[j + 3][k]));
        }
        START(projections)[(filter * parts + part) * RECORD + k] = projected[i] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= 2 * filters) return;
    __local const float *with = projected + (item % 2 ? item / 2 : filters) * RECORD;
    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < PATCH; j += 4) sum += dot(load4(START(w) + item / 2 * PATCH + j), vload4(0, with + j));
    START(moments)[2 * part * filters + item] = sum;
}
#undef FETCH
