// stem_backward: Σ g p and Σ g for each filter, where p is a patch and g the δ of the activation's
// input. It recomputes z, transposed so that g is born in the layout that the next `mma` reads.
//
// Reads    x, w, statistics, dy
// Writes   partials[filters][parts][RECORD] of Σ g p and then Σ g
// Launch   see cells.cl; groups of 4 warps, slabs of 16 filters
// Order    fixed

#define TASK_CHUNKS (BAND_CHUNKS + ROWS * KEPT * KEPT * 32)
#define DELTA_BLOCK(right, row) (6 * (right) + 2 * (row))
#define BIAS_BLOCK (6 * SIDE)

// Starts to copy a task's windows, and then its dy as blocks of 16 cells by 16 filters.
INLINE void fetch_task(Warp warp, Layer l, __global const stored *x, __global const stored *dy, uint dy_stride,
                       int3 at, __local uint4 *buffer) {
    fetch_band(warp, l, x, at, buffer);
    int2 size = cells(l);
    int cell = warp.lane / 2, channel = get_group_id(0) * 16 + warp.lane % 2 * 8;
    int rows = at.z < l.batch && at.x + cell < size.x && channel < l.padded_filters ? size.y - at.y : 0;
    dy += (cell_pixel(l, at) + cell * KEPT) * dy_stride + channel;
    UNROLL for (int block = 0; block < ROWS * KEPT * KEPT; block++)
        copy_async16(buffer + BAND_CHUNKS + 32 * block + swizzled(cell, warp.lane % 2, 2),
                     dy + (block / KEPT * KEPT * size.x + block % KEPT) * dy_stride, block / KEPT / KEPT < rows);
}

INLINE uint pack_pair(float2 v) { return pack_bf16(v.x, v.y); }

// Turns two registers of dy into g, given the activation's inputs.
INLINE uint2 through_activation(uint2 dy, float4 input) {
    float4 g = (float4)(unpack_bf16(dy.x), unpack_bf16(dy.y)) * SLOPE(input);
    return (uint2)(pack_pair(g.lo), pack_pair(g.hi));
}

// Masks, in the layout of `through_activation`, of where `second` is strictly larger.
INLINE uint2 beats(float4 first, float4 second) {
    float4 lead = first - second;
    return (uint2)(sign_masks(lead.lo), sign_masks(lead.hi));
}

// Gives the δ of the pooled value to the first largest of the four outputs, and returns their sum.
INLINE uint2 through_pool(uint2 dy, const float4 z[4], float4 factor, float4 term, uint2 g[4]) {
    float4 input[4], key[4];
    UNROLL for (int i = 0; i < 4; i++) input[i] = fma(z[i], factor, term), key[i] = EARLY_POOL ? z[i] : ACTIVATE(input[i]);
    float4 top = fmax(key[0], key[1]), bottom = fmax(key[2], key[3]);
    float4 won = EARLY_POOL ? fma(fmax(top, bottom), factor, term)
                            : bottom > top ? (key[3] > key[2] ? input[3] : input[2]) : (key[1] > key[0] ? input[1] : input[0]);
    uint2 all = through_activation(dy, won), lower = beats(top, bottom);
    uint2 second = beats(key[0], key[1]), fourth = beats(key[2], key[3]);
    g[0] = all & ~lower & ~second, g[1] = all & ~lower & second;
    g[2] = all & lower & ~fourth, g[3] = all & lower & fourth;
    return all;
}

__kernel GROUP(128, 1) void stem_backward(CONST_TENSOR(x), SLICE(const stored, w), CONST_TENSOR(dy), Layer l,
                                          SLICE(const float, statistics), SLICE(float, partials)) {
    __local uint4 buffers[4 * 2 * TASK_CHUNKS];
    __local float4 totals[32 * (BIAS_BLOCK + 1)];
    WARP(warp, 128);
#define FETCH(at, buffer) fetch_task(warp, l, AT(x, 0, 0), AT(dy, 0, 0), dy_stride, at, buffer)
    FIRST_TASK(warp, l, buffers, TASK_CHUNKS, 4);

    int first = get_group_id(0) * 16, filter = first + warp.lane / 4, pair = warp.lane % 4 * 2;
    Statistics upper = get_statistics(START(statistics) + filter, l.padded_filters);
    Statistics lower = get_statistics(START(statistics) + min(filter + 8, l.padded_filters - 1), l.padded_filters);
    float4 both = (float4)(affine(upper), affine(lower)), factor = both.xxzz, term = both.yyww;
    uint4 weights[SIDE][3];
    UNROLL for (int right = 0; right < SIDE; right++) UNROLL for (int row = 0; row < 3; row++)
        weights[right][row] = (uint4)(weight_pair(l, START(w), filter, row, right, pair, upper.gain),
                                      weight_pair(l, START(w), filter + 8, row, right, pair, lower.gain),
                                      weight_pair(l, START(w), filter, row, right, pair + 8, upper.gain),
                                      weight_pair(l, START(w), filter + 8, row, right, pair + 8, lower.gain));

    float4 sums[BIAS_BLOCK + 1];
    UNROLL for (int i = 0; i <= BIAS_BLOCK; i++) sums[i] = 0.0f;
    int2 across = across_first(warp);
    EACH_TASK(warp, l) {
        ROLLED for (int row = 0; row < ROWS; row++) {
            uint4 windows[WINDOW], deltas[KEPT * KEPT];
            UNROLL for (int i = 0; i < WINDOW; i++) windows[i] = load_windows(warp, buffer, 2 * row + i, across, false);
            UNROLL for (int i = 0; i < KEPT * KEPT; i++)
                deltas[i] = load_matrices(warp, buffer + BAND_CHUNKS + 32 * (row * KEPT * KEPT + i) + swizzled(across.y, across.x, 2), true);
            uint2 g[2][SIDE * SIDE], pooled[2];
            UNROLL for (int eight = 0; eight < 2; eight++) {
                float4 z[SIDE * SIDE];
                UNROLL for (int place = 0; place < SIDE * SIDE; place++) z[place] = 0.0f;
                UNROLL for (int i = 0; i < 3; i++) UNROLL for (int place = 0; place < SIDE * SIDE; place++) {
                    uint4 window = windows[place / 2 + i];
                    z[place] = mma(warp, weights[place % 2][i], eight ? window.hi : window.lo, z[place]);
                }
#if POOL
                pooled[eight] = through_pool(eight ? deltas[0].hi : deltas[0].lo, z, factor, term, g[eight]);
#else
                UNROLL for (int place = 0; place < SIDE * SIDE; place++)
                    g[eight][place] = through_activation(eight ? deltas[place].hi : deltas[place].lo, fma(z[place], factor, term));
#endif
            }
            UNROLL for (int i = 0; i < WINDOW; i++) windows[i] = load_windows(warp, buffer, 2 * row + i, down_first(warp), true);
            UNROLL for (int place = 0; place < SIDE * SIDE; place++) {
                uint4 a = (uint4)(g[0][place], g[1][place]);
                UNROLL for (int i = 0; i < 6; i++) {
                    uint4 window = windows[place / 2 + i / 2];
                    int block = DELTA_BLOCK(place % 2, 0) + i;
                    sums[block] = mma(warp, a, i % 2 ? window.hi : window.lo, sums[block]);
                }
#if !POOL
                sums[BIAS_BLOCK] = mma(warp, a, ONES, sums[BIAS_BLOCK]);
#endif
            }
#if POOL
            sums[BIAS_BLOCK] = mma(warp, (uint4)(pooled[0], pooled[1]), ONES, sums[BIAS_BLOCK]);
#endif
        }
    }
    ADD_WARPS(warp, sums, BIAS_BLOCK + 1, buffers, TASK_CHUNKS, totals);

    for (int i = get_local_id(0); i < min(16, l.padded_filters - first) * RECORD; i += 128) {
        int own = i / RECORD, k = i % RECORD;
        float sum = k == PATCH ? total_at((__local float *)totals, BIAS_BLOCK, own, 0) : 0.0f;
        for (int right = 0; right < SIDE && k < PATCH; right++) sum += total_at((__local float *)totals, DELTA_BLOCK(right, k / 12), own, k % 12 + 4 * right);
        START(partials)[((first + own) * get_num_groups(1) + get_group_id(1)) * RECORD + k] = sum;
    }
}
#undef FETCH
