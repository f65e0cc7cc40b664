// conv_tiled_correlation: the transpose of `to` times the gathered `from`, which is a weight
// gradient. A tile's rows are filters, its columns are taps and channels, and its depth is cells.
//
// Writes   out[chunks * SLICES][planes][to_padded][gathered], overwritten or added to as the clock says
// Defines  those of tiled.cl, with ITEMS a multiple of TILE_K
// Launch   a group per tile, by planes, by `chunk` cells (a multiple of TILE_K)
// Order    each slice sums its cells in order

// CREW items fetch both rows of a cell.
#define CREW (ITEMS / TILE_K)
#define LEFT_LOADS CEIL(LEFT_ROW, CREW)
#define RIGHT_LOADS CEIL(RIGHT_ROW, CREW)
#define IN_ROW(l, row) (((l) + 1) * CREW <= (row) || member + (l) * CREW < (row))

__kernel GROUP(ITEMS, 1) void conv_tiled_correlation(CONST_TENSOR(from), CONST_TENSOR(to),
                                                     SLICE(float, out), Gather g, uint from_plane,
                                                     uint to_plane, Clock clock,
                                                     uint chunk) {
    __local float4 stages[2 * STAGE];
    int gathered = gathered_count(g);
    int own = (uint)get_local_id(0) / CREW, member = (uint)get_local_id(0) % CREW;
    uint tile = get_group_id(0), plane = get_group_id(1), across = CEIL(gathered, TILE_N);
    int first_filter = tile / across * TILE_M, first_column = tile % across * TILE_N;
    int first = get_group_id(2) * chunk, end = min(first + (int)chunk, cell_count(g));
    int steps = CEIL(max(end - first, 0), TILE_K);

    // Rows and columns past the end repeat the last vector, and are not stored.
    __global const float *source = START(from) + plane * from_plane;
    __global const float *delta = START(to) + plane * to_plane;
    int filters[LEFT_LOADS], offsets[RIGHT_LOADS];
    Tap taps[RIGHT_LOADS];
    EACH(l, LEFT_LOADS) filters[l] = min(first_filter + (member + l * CREW) * 4, g.to_padded - 4);
    EACH(l, RIGHT_LOADS) {
        int column = min(first_column + (member + l * CREW) * 4, gathered - 4);
        taps[l] = tap_at(g, column);
        offsets[l] = MATRIX ? column : tap_offset(g, taps[l], from_stride);
    }
    int index = first + own;
    Cell cell = cell_at(g, index), hop = cell_at(g, TILE_K);

    float4 sums[BLOCK_M][BLOCK_N / 4], left[LEFT_LOADS], right[RIGHT_LOADS];
    EACH(i, BLOCK_M) EACH(j, BLOCK_N / 4) sums[i][j] = 0.0f;
    Seat seat = seat_of(get_local_id(0));
    for (int step = 0; step <= steps; step++) {
        if (step < steps) {
            int row = source_row(g, cell), column = source_column(g, cell);
            int offset = (MATRIX ? index : source_pixel(g, cell)) * from_stride;
            EACH(l, LEFT_LOADS) if (IN_ROW(l, LEFT_ROW)) {
                left[l] = load_if(index < end, delta + (index * to_stride + filters[l]));
            }
            EACH(l, RIGHT_LOADS) if (IN_ROW(l, RIGHT_ROW)) {
                bool inside = MATRIX || is_inside(g, row + taps[l].down, column + taps[l].across);
                right[l] = load_if((index < end) & inside, source + (offset + offsets[l]));
            }
            index += TILE_K, cell = add_cells(g, cell, hop);
        }
        if (step > 0) multiply_stage(stages + (step - 1) % 2 * STAGE, seat, 0, sums);
        if (step == steps) break;
        __local float4 *stage = stages + step % 2 * STAGE + member;
        EACH(l, LEFT_LOADS) if (IN_ROW(l, LEFT_ROW)) stage[own * LEFT_ROW + l * CREW] = left[l];
        EACH(l, RIGHT_LOADS)
            if (IN_ROW(l, RIGHT_ROW)) stage[RIGHT + own * RIGHT_ROW + l * CREW] = right[l];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    uint part = get_group_id(2) * SLICES + seat.slice;
    __global float *matrix =
        START(out) + (part * get_num_groups(1) + plane) * g.to_padded * gathered;
    EACH(i, BLOCK_M) EACH(j, BLOCK_N / 4) {
        int filter = first_filter + block_row(seat, i);
        int column = first_column + block_column(seat, j);
        __global float *place = matrix + (filter * gathered + column);
        if (filter < g.to_padded && column < gathered)
            store4(place, sums[i][j] + load_if(clock.accumulate, place));
    }
}
