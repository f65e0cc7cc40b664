// Winograd for CPUs in one launch: each group transforms and multiplies BATCH tiles at a time in
// scratch memory of its own, which stays in its core's cache.
//
// Defines  PART   the tiles in a part of the moments
//          BATCH  a multiple of ROWS and of PART
// Launch   a group per `share` tiles, a multiple of BATCH

#define SHARE \
    Gather g, Sheets sheets, SLICE(float, scratch), uint left_step, uint right_step, uint share

// This group's planes for the channels of `from`, and for those of `to`.
#define OWN_PLANES                                                                              \
    Planes left = {START(scratch) + get_group_id(0) * 36 * (left_step + right_step), left_step, \
                   g.from_padded};                                                              \
    Planes right = {left.values + 36 * left_step, right_step, g.to_padded}

#define EACH_BATCH                                                                            \
    for (int first = get_group_id(0) * share, end = min(first + (int)share, cell_count(g)), count; \
         (count = min(BATCH, end - first)) > 0; first += BATCH)

INLINE void spread_batch(bool is_delta, __global const float *x, uint stride, Sheets sheets,
                         int first, int count, Planes planes) {
    ROLLED for (int tile = 0; tile < count; tile++) {
        int rows[6], columns[6];
        locate(sheets, first + tile, rows, columns);
        ROLLED for (int channel = 0; channel < planes.padded; channel += LANES)
            spread_tile(is_delta, x, stride, rows, columns, planes, tile, channel);
    }
}

// Asks for the 4x4 pixels of one tile, a `shift` further down and across. The products call this
// for a few tiles each, so that the transforms do not wait for memory.
INLINE void prefetch_tile(__global const float *x, uint stride, int padded, Sheets sheets, int tile,
                          int shift) {
    int rows[6], columns[6];
    locate(sheets, tile, rows, columns);
    EACH(i, 4) EACH(j, 4) {
        __global const float *pixel =
            x + (rows[i + 1 + shift] + columns[j + 1 + shift]) * (ptrdiff_t)stride;
        ROLLED for (int channel = 0; channel < padded; channel += 16)
            PREFETCH(pixel + channel);
    }
}

// Reads    packed[36][panels][from_padded][PANEL]
// Writes   y, overwritten or added to; moments, if wanted
__kernel GROUP(1, 1) void winograd_simd_product(OUTPUT, CONST_TENSOR(x), SLICE(const float, packed),
                                                uint packed_plane, SHARE) {
    OWN_PLANES;
    g.taps_down = g.taps_across = 1; // as constants, which removes their loops
    EACH_BATCH {
        spread_batch(false, START(x), x_stride, sheets, first, count, left);
        ROLLED for (int plane = 0; plane < 36; plane++) {
            if (plane < count)
                prefetch_tile(START(y), y_stride, g.to_padded, sheets, first + plane, 0);
            if (35 - plane < count)
                prefetch_tile(START(x), x_stride, g.from_padded, sheets, first + BATCH + 35 - plane,
                              1);
            ROLLED for (int column = 0; column < g.to_padded; column += PANEL) {
                __global const float *panel =
                    START(packed) + (plane * packed_plane + column * g.from_padded);
                ROLLED for (int tile = 0; tile < count; tile += ROWS) {
                    Block block;
                    EACH(i, ROWS) block.pixel[i] = min(tile + i, count - 1);
                    lanes sums[VECTORS][ROWS];
                    BY_VECTORS(g.to_padded - column, multiply_block(vectors, true, g, &block,
                        in_planes(left, plane, 0, 0), g.from_padded, 0, panel, sums));
                    ROLLED for (int v = 0; v < VECTORS && column + v * LANES < g.to_padded; v++)
                        EACH(i, ROWS)
                            store_lanes(in_planes(right, plane, tile + i, column + v * LANES),
                                        sums[v][i]);
                }
            }
        }
        ROLLED for (int slot = 0; slot < count; slot += PART) {
            ROLLED for (int channel = 0; channel < g.to_padded; channel += LANES)
                finish_tiles(PASS_OUTPUT, sheets, right, first + slot, slot,
                             min(PART, count - slot), (first + slot) / PART, channel);
        }
    }
}

// Writes   sums[groups][36][to_padded][from_padded], overwritten
// Order    a batch is summed at a time, and the batches in order
__kernel GROUP(1, 1) void winograd_simd_correlation(CONST_TENSOR(x), CONST_TENSOR(dy),
                                                    SLICE(float, sums), SHARE) {
    OWN_PLANES;
    EACH_BATCH {
        spread_batch(false, START(x), x_stride, sheets, first, count, left);
        spread_batch(true, START(dy), dy_stride, sheets, first, count, right);
        ROLLED for (int plane = 0; plane < 36; plane++) {
            if (plane < count)
                prefetch_tile(START(dy), dy_stride, g.to_padded, sheets, first + BATCH + plane, 0);
            if (35 - plane < count)
                prefetch_tile(START(x), x_stride, g.from_padded, sheets, first + BATCH + 35 - plane,
                              1);
            __global float *out =
                START(sums) + (get_group_id(0) * 36 + plane) * g.to_padded * g.from_padded;
            ROLLED for (int column = 0; column < g.from_padded; column += PANEL) {
                int room = min(PANEL, g.from_padded - column);
                lanes panel[BATCH * VECTORS];
                ROLLED for (int v = 0; v * LANES < room; v++) {
                    ROLLED for (int k = 0; k < count; k++)
                        panel[k * VECTORS + v] =
                            load_lanes(in_planes(left, plane, k, column + v * LANES));
                }
                ROLLED for (int filter = 0; filter < g.to_padded; filter += ROWS) {
                    BY_VECTORS(room, correlate_block(vectors, in_planes(right, plane, 0, filter),
                        g.to_padded, panel, count, out + filter * g.from_padded + column,
                        g.from_padded, room, first > get_group_id(0) * share, 0, 0));
                }
            }
        }
    }
}
