// conv_tiled_product: `to` = the gathered `from` times `packed`, which is a forward pass or one
// phase of an input gradient.
//
// Reads    packed[planes][panels][steps * TILE_K][TILE_N]
// Writes   to, overwritten or added to; moments[tiles of cells][3][to_padded] if wanted
// Defines  those of tiled.cl, with SLICES = 1, TILE_K = 4, 8, 16 or 32 and TILE_M a multiple of 32
// Launch   a group per tile, panels first, by planes

// QUADS items fetch a cell's values for a step, and transpose them into the stage.
#define QUADS (TILE_K / 4)
#define SWIZZLE (QUADS == 1 ? 0 : 8 / QUADS)
#define LEFT_LOADS CEIL(TILE_M * QUADS, ITEMS)
#define RIGHT_LOADS CEIL(TILE_K * RIGHT_ROW, ITEMS)
#define TALLIES ((2 * ITEMS_M + 1) * RIGHT_ROW)

// Writes the statistics of the tile's first `rows` rows. Every item calls this.
INLINE void tally_tile(float4 sums[BLOCK_M][BLOCK_N / 4], Seat seat, int rows,
                       __local float4 *shared, __global float *moments, int part, int first_channel,
                       int padded) {
    __local float4 *shifts = shared + 2 * ITEMS_M * RIGHT_ROW;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (seat.m == 0) EACH(j, BLOCK_N / 4) shifts[block_column(seat, j) / 4] = sums[0][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(j, BLOCK_N / 4) {
        int n = block_column(seat, j) / 4;
        Tally tally = {shifts[n], (float4)(0.0f), (float4)(0.0f)};
        EACH(i, BLOCK_M) if (block_row(seat, i) < rows) tally = add_sample(tally, sums[i][j]);
        shared[2 * seat.m * RIGHT_ROW + n] = tally.sum;
        shared[(2 * seat.m + 1) * RIGHT_ROW + n] = tally.squares;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int n = get_local_id(0); n < RIGHT_ROW && first_channel + 4 * n < padded; n += ITEMS) {
        Tally tally = {shifts[n], (float4)(0.0f), (float4)(0.0f)};
#pragma unroll 4
        for (int m = 0; m < ITEMS_M; m++) {
            tally.sum += shared[2 * m * RIGHT_ROW + n];
            tally.squares += shared[(2 * m + 1) * RIGHT_ROW + n];
        }
        store_moments(moments, part, padded, first_channel + 4 * n, tally, rows);
    }
}

__kernel GROUP(ITEMS, 1) void conv_tiled_product(
    CONST_TENSOR(from), SLICE(const float, packed), TENSOR(to), Gather g, uint from_plane,
    uint packed_plane, uint to_plane, SLICE(const float, bias), uint has_bias, uint accumulate,
    SLICE(float, moments), uint has_moments) {
    __local float4 stages[2 * STAGE > TALLIES ? 2 * STAGE : TALLIES];
    uint item = get_local_id(0), plane = get_group_id(1), panels = CEIL(g.to_padded, TILE_N);
    uint part = (uint)get_group_id(0) / panels, panel = (uint)get_group_id(0) - part * panels;
    int first = part * TILE_M, cells = cell_count(g), depth = gathered_count(g);
    int steps = CEIL(depth, TILE_K), quad = item % QUADS, own = item / QUADS;

    // Rows past the end repeat the last cell, and are not stored.
    __global const float *source = START(from) + plane * from_plane;
    int offsets[LEFT_LOADS], rows[LEFT_LOADS], columns[LEFT_LOADS];
    EACH(l, LEFT_LOADS) {
        int index = min(first + own + l * (ITEMS / QUADS), cells - 1);
        Cell cell = cell_at(g, index);
        rows[l] = source_row(g, cell), columns[l] = source_column(g, cell);
        offsets[l] = (MATRIX ? index : source_pixel(g, cell)) * from_stride;
    }
    __global const float *weights =
        START(packed) + (plane * packed_plane + panel * steps * TILE_K * TILE_N + item * 4);
    Tap tap = {0, 0, quad * 4};

    float4 sums[BLOCK_M][BLOCK_N / 4], left[LEFT_LOADS], right[RIGHT_LOADS];
    EACH(i, BLOCK_M) EACH(j, BLOCK_N / 4) sums[i][j] = 0.0f;
    Seat seat = seat_of(item);
    for (int step = 0; step <= steps; step++) {
        if (step < steps) {
            while (!MATRIX && tap.channel >= g.from_padded) {
                tap.channel -= g.from_padded, tap.across += g.tap_step;
                if (tap.across == g.taps_across * g.tap_step)
                    tap.across = 0, tap.down += g.tap_step;
            }
            bool live = step * TILE_K + quad * 4 < depth;
            int offset = tap_offset(g, tap, from_stride);
            EACH(l, LEFT_LOADS) {
                bool inside = MATRIX || is_inside(g, rows[l] + tap.down, columns[l] + tap.across);
                left[l] = load_if(live & inside, source + (offsets[l] + offset));
            }
            EACH(l, RIGHT_LOADS) {
                if ((l + 1) * ITEMS <= TILE_K * RIGHT_ROW || item + l * ITEMS < TILE_K * RIGHT_ROW)
                    right[l] = load4(weights + l * ITEMS * 4);
            }
            tap.channel += TILE_K, weights += TILE_K * TILE_N;
        }
        if (step > 0) multiply_stage(stages + (step - 1) % 2 * STAGE, seat, SWIZZLE, sums);
        if (step == steps) break;
        __local float4 *stage = stages + step % 2 * STAGE;
        EACH(l, LEFT_LOADS) {
            int m = own + l * (ITEMS / QUADS);
            if ((l + 1) * ITEMS > TILE_M * QUADS && m >= TILE_M) continue;
            __local float *place =
                (__local float *)stage + quad * 4 * TILE_M + (m ^ quad * SWIZZLE * 4);
            place[0] = left[l].x, place[TILE_M] = left[l].y;
            place[2 * TILE_M] = left[l].z, place[3 * TILE_M] = left[l].w;
        }
        EACH(l, RIGHT_LOADS) {
            if ((l + 1) * ITEMS <= TILE_K * RIGHT_ROW || item + l * ITEMS < TILE_K * RIGHT_ROW)
                stage[RIGHT + item + l * ITEMS] = right[l];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    int first_channel = panel * TILE_N;
    if (has_bias || !IS_LINEAR) {
        EACH(j, BLOCK_N / 4) {
            int channel = first_channel + block_column(seat, j);
            float4 offset = load_if(has_bias && channel < g.to_padded, START(bias) + channel);
            EACH(i, BLOCK_M) {
                float4 sum = sums[i][j] + offset;
                sums[i][j] = keep_lanes(ACTIVATE(sum), g.to_channels - channel);
            }
        }
    }
    __global float *out = START(to) + (plane * to_plane + first_channel);
    EACH(four, BLOCK_M / 4) {
        int index = first + block_row(seat, 4 * four), places[4];
        EACH(i, 4) places[i] = (index + i) * to_stride;
        if (!MATRIX && g.to_step > 1) {
            Cell cell = cell_at(g, index), one = {0, 0, 1};
            EACH(i, 4)
                places[i] = target_pixel(g, cell) * to_stride, cell = add_cells(g, cell, one);
        }
#define EACH_INSIDE                 \
    EACH(i, 4) EACH(j, BLOCK_N / 4) \
        if ((index + i < cells) & (first_channel + block_column(seat, j) < g.to_padded))
        if (accumulate)
            EACH_INSIDE sums[4 * four + i][j] += load4(out + places[i] + block_column(seat, j));
        EACH_INSIDE store4(out + places[i] + block_column(seat, j), sums[4 * four + i][j]);
    }
    if (has_moments)
        tally_tile(sums, seat, min(TILE_M, cells - first), stages, START(moments), part,
                   first_channel, g.to_padded);
}
