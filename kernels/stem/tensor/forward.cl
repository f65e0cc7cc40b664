// stem_forward: y = pool(activation(normalised convolution)), without storing anything between.
//
// Reads    x, w; with TRAINING moments[parts][filters] of (Σ z, Σ z²), or if `parts` is 0 the
//          finished statistics; else bias
// Writes   y; with TRAINING, the statistics and rolling sums of formulas.cl
// Defines  TRAINING; FILTER_TILES, the 8-filter tiles in a slab: 1, 2 or 4
// Launch   see cells.cl; groups of 4 warps

#define SLAB (8 * FILTER_TILES)
#define EACH_TILE(tile) UNROLL for (int tile = 0; tile < FILTER_TILES; tile++)

// The filter in a column of a tile. This order leaves each lane with adjacent filters.
INLINE int tile_filter(int tile, int column) { return column / 2 * 2 * FILTER_TILES + 2 * tile + column % 2; }

INLINE void store_filters(__global stored *to, const uint pairs[FILTER_TILES]) {
#if FILTER_TILES == 4
    *(__global uint4 *)to = (uint4)(pairs[0], pairs[1], pairs[2], pairs[3]);
#elif FILTER_TILES == 2
    *(__global uint2 *)to = (uint2)(pairs[0], pairs[1]);
#else
    *(__global uint *)to = pairs[0];
#endif
}

__kernel GROUP(128, 1) void stem_forward(CONST_TENSOR(x), SLICE(const stored, w), TENSOR(y), Layer l,
#if TRAINING
                                         SLICE(const float, moments), int parts, FORWARD_ARRAYS
#else
                                         SLICE(const float, bias)
#endif
) {
    __local uint4 buffers[4 * 2 * BAND_CHUNKS];
    __local float4 shares[128];
    __local float gains[SLAB];
    __local float2 affines[SLAB];
    WARP(warp, 128);
#define FETCH(at, buffer) fetch_band(warp, l, AT(x, 0, 0), at, buffer)
    FIRST_TASK(warp, l, buffers, BAND_CHUNKS, 4);

    int item = get_local_id(0), first = get_group_id(0) * SLAB;
#if TRAINING
    // Every group adds up the parts for itself, which is quicker than another launch.
    float4 share = 0.0f;
    int two = first + item % (SLAB / 2) * 2;
#pragma unroll 8
    for (int part = item / (SLAB / 2); part < (two < l.padded_filters ? parts : 0); part += 256 / SLAB)
        share += *(__global const float4 *)(START(moments) + 2 * (part * l.padded_filters + two));
    shares[item] = share;
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (item < SLAB) {
        int filter = min(first + item, l.padded_filters - 1);
#if TRAINING
        float2 sums = 0.0f;
        for (int other = item; other < 256; other += SLAB) sums += ((__local float2 *)shares)[other];
        sums /= count;
        float variance = fma(-sums.x, sums.x, sums.y);
        Statistics s = FINISH_STATISTICS(sums.x, variance < 0.0f ? 0.0f : variance, filter, l.padded_filters,
                                         get_group_id(1) == 0 && filter == first + item && parts > 0);
        if (parts == 0) s = get_statistics(START(statistics) + filter, l.padded_filters);
#else
        Statistics s = {0.0f, 1.0f, START(bias)[filter], 1.0f};
#endif
        gains[item] = s.gain, affines[item] = affine(s);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    int quad = warp.lane / 4, pair = warp.lane % 4 * 2, channel = first + tile_filter(0, pair);
    uint2 weights[FILTER_TILES][SIDE][3];
    float4 factor[FILTER_TILES], term[FILTER_TILES];
    uint real[FILTER_TILES];
    EACH_TILE(tile) {
        int filter = tile_filter(tile, quad), own = tile_filter(tile, pair);
        UNROLL for (int right = 0; right < SIDE; right++) UNROLL for (int row = 0; row < 3; row++)
            weights[tile][right][row] = (uint2)(weight_pair(l, START(w), first + filter, row, right, pair, gains[filter]),
                                                weight_pair(l, START(w), first + filter, row, right, pair + 8, gains[filter]));
        float4 both = (float4)(affines[own], affines[own + 1]);
        factor[tile] = both.xzxz, term[tile] = both.ywyw;
        real[tile] = first + own + 1 < l.filters ? 0xffffffffu : first + own < l.filters ? 0xffffu : 0;
    }

    int2 size = cells(l);
    EACH_TASK(warp, l) {
        int rows = at.z < l.batch && channel < l.padded_filters ? size.y - at.y : 0;
        __global stored *corner = AT(y, cell_pixel(l, at) + quad * KEPT, channel);
        UNROLL for (int row = 0; row < ROWS; row++) {
            uint4 windows[WINDOW];
            UNROLL for (int i = 0; i < WINDOW; i++) windows[i] = load_windows(warp, buffer, 2 * row + i, down_first(warp), false);
            float4 out[FILTER_TILES];
            UNROLL for (int place = 0; place < SIDE * SIDE; place++) {
                int below = place / 2, right = place % 2;
                EACH_TILE(tile) {
                    float4 z = 0.0f;
                    UNROLL for (int i = 0; i < 3; i++) z = mma(warp, windows[below + i], weights[tile][right][i], z);
                    if (!EARLY_POOL) z = fma(z, factor[tile], term[tile]), z = ACTIVATE(z);
                    out[tile] = POOL && place > 0 ? fmax(out[tile], z) : z;
                }
                if (POOL && place < 3) continue;
                uint upper[FILTER_TILES], lower[FILTER_TILES];
                EACH_TILE(tile) {
                    float4 v = out[tile];
                    if (EARLY_POOL) v = fma(v, factor[tile], term[tile]), v = ACTIVATE(v);
                    upper[tile] = pack_bf16(v.x, v.y) & real[tile], lower[tile] = pack_bf16(v.z, v.w) & real[tile];
                }
                int pixel = POOL ? row * size.x : (row * KEPT + below) * KEPT * size.x + right;
                if (row < rows && at.x + quad < size.x) store_filters(corner + pixel * y_stride, upper);
                if (row < rows && at.x + quad + 8 < size.x) store_filters(corner + (pixel + 8 * KEPT) * y_stride, lower);
            }
        }
    }
    AWAIT_COPIES(0);
}
#undef FETCH
