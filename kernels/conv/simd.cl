// conv_simd_product: `to` = the gathered `from` times `packed`, which is a forward pass or one
// phase of an input gradient.
//
// Reads    packed[planes][panels][gathered][PANEL], zeros[from_channels]
// Writes   to, overwritten or added to; moments[chunks][3][to_padded] if wanted
// Launch   a group per panel, `chunk` cells and plane
__kernel GROUP(1, 1) void conv_simd_product(
    CONST_TENSOR(from), SLICE(const float, packed), TENSOR(to), Gather g, uint from_plane,
    uint packed_plane, uint to_plane, SLICE(const float, bias), uint has_bias, uint accumulate,
    SLICE(float, moments), uint has_moments, SLICE(const float, zeros), uint chunk) {
    int first_channel = get_group_id(0) * PANEL, plane = get_group_id(2);
    int columns = min(PANEL, g.to_padded - first_channel);
    int first = get_group_id(1) * chunk, end = min(first + (int)chunk, cell_count(g));
    __global const float *source = START(from) + plane * from_plane;
    __global const float *panel =
        START(packed) + plane * packed_plane + first_channel * gathered_count(g);
    int last_down = (g.taps_down - 1) * g.tap_step, last_across = (g.taps_across - 1) * g.tap_step;

    Tally tallies[VECTORS];
    Cell cell = cell_at(g, first), one = {0, 0, 1};
    for (int at = first; at < end; at += ROWS) {
        int count = min(ROWS, end - at), target[ROWS];
        Block block;
        bool interior = true;
        if (count == ROWS && cell.column + ROWS <= g.columns) {
            int row = source_row(g, cell), column = source_column(g, cell);
            EACH(i, ROWS) {
                block.row[i] = row;
                block.column[i] = column + i * g.from_step;
                block.pixel[i] = source_pixel(g, cell) + i * g.from_step;
                target[i] = target_pixel(g, cell) + i * g.to_step;
            }
            int last = column + (ROWS - 1) * g.from_step;
            interior =
                is_inside(g, row, column) & is_inside(g, row + last_down, last + last_across);
            cell.column += ROWS - 1;
            cell = add_cells(g, cell, one);
        } else {
            ROLLED for (int i = 0; i < ROWS; i++) { // rows past the end repeat the last cell
                int row = block.row[i] = source_row(g, cell);
                int column = block.column[i] = source_column(g, cell);
                block.pixel[i] = source_pixel(g, cell);
                target[i] = target_pixel(g, cell);
                interior &=
                    is_inside(g, row, column) & is_inside(g, row + last_down, column + last_across);
                if (at + i + 1 < end) cell = add_cells(g, cell, one);
            }
        }

        // This block's destination, and what the block after next is the first to read.
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < columns; j += 16)
                PREFETCH(AT(to, target[i], plane * to_plane + first_channel + j));
        int span = ROWS * g.from_step * from_stride;
        __global const float *ahead =
            source + (block.pixel[0] + last_down * g.from_width + last_across) * (int)from_stride;
        for (int j = 0; j < min(span, 1024); j += 16) PREFETCH(ahead + 2 * span + j);

        lanes sums[VECTORS][ROWS];
        if (interior) {
            BY_VECTORS(columns, multiply_block(vectors, true, g, &block, source, from_stride, 0,
                panel, sums));
        } else {
            BY_VECTORS(columns, multiply_block(vectors, false, g, &block, source, from_stride,
                START(zeros), panel, sums));
        }

        ROLLED for (int v = 0; v * LANES < columns; v++) {
            int channel = first_channel + v * LANES, room = g.to_padded - channel;
            __global float *out = START(to) + plane * to_plane + channel;
            if (has_moments) {
                Tally tally = {sums[v][0], (lanes)(0.0f), (lanes)(0.0f)};
                if (at > first) tally = tallies[v];
                ROLLED for (int i = 0; i < count; i++) {
                    tally = add_sample(tally, sums[v][i]);
                    store_within(out + target[i] * to_stride, sums[v][i], room);
                }
                tallies[v] = tally;
                continue;
            }
            lanes offset = has_bias ? load_within(START(bias) + channel, room) : (lanes)(0.0f);
            ROLLED for (int i = 0; i < count; i++) {
                __global float *place = out + target[i] * to_stride;
                lanes sum = sums[v][i] + (accumulate ? load_within(place, room) : offset);
                store_within(place, keep_lanes(ACTIVATE(sum), g.to_channels - channel), room);
            }
        }
    }
    for (int v = 0; has_moments && v * LANES < columns; v++)
        store_moments(START(moments), get_group_id(1), g.to_padded, first_channel + v * LANES,
                      tallies[v], end - first);
}

// conv_simd_correlation: the transpose of `to` times the gathered `from`, which is a weight
// gradient.
//
// Writes   out[parts][planes][to_padded][gathered], overwritten or added to as the clock says
// Launch   a group per `span` columns (whole panels), `chunk` cells (a part) and plane
// Order    RUN cells are summed at a time, and the runs in order
__kernel GROUP(1, 1) void conv_simd_correlation(CONST_TENSOR(from), CONST_TENSOR(to),
                                                SLICE(float, out), Gather g, uint from_plane,
                                                uint to_plane, Clock clock, uint chunk,
                                                uint span) {
    int part = get_group_id(1), plane = get_group_id(2), gathered = gathered_count(g);
    int first = part * chunk, end = min(first + (int)chunk, cell_count(g));
    int first_column = get_group_id(0) * span, end_column = min(first_column + (int)span, gathered);
    __global const float *source = START(from) + plane * from_plane;
    __global float *sums = START(out) + (part * get_num_groups(2) + plane) * g.to_padded * gathered;
    int unit = g.from_padded % LANES == 0 ? LANES : g.from_padded % 8 == 0 ? 8 : 4;

    lanes panel[RUN * VECTORS];
    for (int i = 0; i < RUN * VECTORS; i++) panel[i] = 0.0f;
    Cell cell = cell_at(g, first);
    for (int at = first; at == first || at < end; at += RUN) {
        int count = min(RUN, end - at), rows[RUN + 16], columns[RUN + 16], offsets[RUN + 16];
        for (int k = 0; k < count;) { // the rest of a row of cells at a time
            int length = min(count - k, g.columns - cell.column);
            for (int i = 0; i < length; i += 16) {
                int16 steps = (i + (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)) *
                              g.from_step;
                vstore16((int16)(source_row(g, cell)), 0, rows + k + i);
                vstore16(source_column(g, cell) + steps, 0, columns + k + i);
                vstore16((source_pixel(g, cell) + steps) * (int)from_stride, 0, offsets + k + i);
            }
            Cell hop = {0, 0, length};
            cell = add_cells(g, cell, hop), k += length;
        }
        for (int column = first_column; column < end_column; column += PANEL) {
            int room = min(PANEL, gathered - column);
            ROLLED for (int j = 0; j < room; j += unit) {
                Tap tap = tap_at(g, column + j);
                __global const float *tapped = source + tap_offset(g, tap, from_stride);
#define GATHER(type, load)                                                                     \
    ROLLED              for (int k = 0; k < count; k++)                                        \
        *(type *)((float *)panel + k * PANEL + j) =                                            \
            is_inside(g, rows[k] + tap.down, columns[k] + tap.across) ? load(tapped + offsets[k]) \
                                                                      : (type)(0.0f)
                if (unit == LANES) GATHER(lanes, load_lanes);
                else if (unit == 8) GATHER(float8, load8);
                else GATHER(float4, load4);
            }
            __global const float *ahead[VECTORS];
            EACH(v, VECTORS) {
                Tap tap = tap_at(g, column + min(v * LANES, room - 4));
                ahead[v] = source + (source_pixel(g, cell) * (int)from_stride +
                                     tap_offset(g, tap, from_stride));
            }
            for (int filter = 0; filter < g.to_padded; filter += ROWS) {
                BY_VECTORS(room, correlate_block(vectors, AT(to, at, plane * to_plane + filter),
                    to_stride, panel, count, sums + filter * gathered + column, gathered, room,
                    at > first || clock.accumulate, ahead[filter / ROWS % VECTORS],
                    max(g.from_step * (int)from_stride, 1)));
            }
        }
    }
}
