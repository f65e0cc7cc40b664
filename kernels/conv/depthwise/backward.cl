// conv_depthwise_backward: either gradient or both, from one window of δz; see tiles.cl.
//
// Defines  ROWS, COLUMNS  multiples of STRIDE
//          DX, DW         1 to write that gradient
//          Z_NORM         1 to work δz out from dy and z; otherwise dy is δz
// Writes   dx, overwritten or added to; partials[parts][TAPS][padded];
//          x_sums[parts][2][padded] if X_NORM

// Along one axis: the window starts BEFORE places ahead of the tile, and has this length.
#define BEFORE ((REACH > PADDING ? REACH - PADDING : 0) / STRIDE)
#define WINDOW(n) (((n) - 1 + PADDING) / STRIDE + BEFORE + 1)
// The tile's row or column that place `i` of the window read, `offset` into its filter.
#define READ_BY(i, offset) (((i) - BEFORE) * STRIDE - PADDING + (offset))
// A row of the tile is complete this many window rows after it is first needed.
#define SPAN (REACH / STRIDE)
// The STRIDE rows of the tile that row `i` of the window completes.
#define EACH_COMPLETED(r, i) \
    _Pragma("unroll") for (int r = READ_BY(i, 0); r < READ_BY(i, STRIDE); r++) if (WITHIN(r, ROWS))

__kernel GROUP(GROUP_SIZE, 1) void conv_depthwise_backward(
    CONST_TENSOR(x), SLICE(const float, x_statistics), SLICE(const stored, w), CONST_TENSOR(z), CONST_TENSOR(dy),
    SLICE(const float, statistics), SLICE(const float, coefficients), TENSOR(dx), uint accumulate,
    SLICE(float, partials), SLICE(float, x_sums), Tiles t) {
    Share share = own_share(t);
    ARRAY(x);
    ARRAY(z);
    ARRAY(dy);
    ARRAY(dx);
    // Each tap's gradient, and then the backward sums of x.
    lanes weights[TAPS], totals[TAPS + 2];
    EACH(tap, TAPS + 2) totals[tap] = 0.0f;
    if (DX) EACH(tap, TAPS) weights[tap] = unpack(*(__global const bits *)(START(w) + tap * t.padded + share.channel));
    Folded x_norm = {totals[0]}, norm = x_norm;
    if (X_NORM) x_norm = fold(START(x_statistics) + share.channel, t.padded);
    if (Z_NORM) norm = fold_backward(START(statistics) + share.channel, START(coefficients) + share.channel, t.padded);

    for (uint index = share.first; index < share.end; index += share.sharers) {
        Tile tile = tile_at(t, index);
        Line rows[WINDOW(ROWS)], columns[WINDOW(COLUMNS)], own_rows[ROWS], own_columns[COLUMNS];
        bits deltas[WINDOW(ROWS)][WINDOW(COLUMNS)], outputs[WINDOW(ROWS)][WINDOW(COLUMNS)], inputs[ROWS][COLUMNS];
        lanes sums[ROWS][COLUMNS], values[ROWS][COLUMNS];
        EACH(j, WINDOW(COLUMNS)) columns[j] = column_at(tile.column / STRIDE - BEFORE + j, t.from_width);
        EACH(c, COLUMNS) own_columns[c] = column_at(tile.column + c, t.to_width);
        EACH_STEP(step, SPAN + WINDOW(ROWS) + AHEAD) {
            int next = step - SPAN, i = next - AHEAD;
            EACH_COMPLETED(r, next + SPAN) {
                own_rows[r] = row_at(tile.image, tile.row + r, t.to_height, t.to_width);
                if (DW) EACH(c, COLUMNS) inputs[r][c] = CELL(x, own_rows[r], own_columns[c]);
            }
            if (WITHIN(next, WINDOW(ROWS))) {
                rows[next] = row_at(tile.image, tile.row / STRIDE - BEFORE + next, t.from_height, t.from_width);
                EACH(j, WINDOW(COLUMNS)) {
                    deltas[next][j] = CELL(dy, rows[next], columns[j]);
                    if (Z_NORM) outputs[next][j] = CELL(z, rows[next], columns[j]);
                }
            }
            EACH_COMPLETED(r, i + SPAN) EACH(c, COLUMNS) {
                sums[r][c] = 0.0f;
                if (DW) values[r][c] = masked(input_value(unpack(inputs[r][c]), x_norm), own_rows[r], own_columns[c]);
            }
            if (i < 0) continue;
            lanes line[WINDOW(COLUMNS)];
            EACH(j, WINDOW(COLUMNS)) {
                lanes delta = unpack(deltas[i][j]);
                if (Z_NORM) delta = output_delta(delta, unpack(outputs[i][j]), norm);
                line[j] = masked(delta, rows[i], columns[j]);
            }
            EACH(down, SIZE) {
                int r = READ_BY(i, down * DILATION);
                if (WITHIN(r, ROWS)) EACH(j, WINDOW(COLUMNS)) EACH(across, SIZE) {
                    int c = READ_BY(j, across * DILATION), tap = down * SIZE + across;
                    if (DX && WITHIN(c, COLUMNS)) sums[r][c] += weights[tap] * line[j];
                    if (DW && WITHIN(c, COLUMNS)) totals[tap] += values[r][c] * line[j];
                }
            }
            if (DX) EACH_COMPLETED(r, i) EACH(c, COLUMNS) {
                Line row = own_rows[r], column = own_columns[c];
                lanes delta = sums[r][c];
                if (X_NORM) delta = input_delta(masked(delta, row, column), unpack(inputs[r][c]), x_norm, totals + TAPS);
                if (!(row.mask & column.mask)) continue;
                if (!X_NORM && accumulate) delta += unpack(CELL(dx, row, column));
                CELL(dx, row, column) = pack(delta);
            }
        }
    }

#if DW
#define TOTALS (TAPS + 2 * X_NORM)
#define PLACE(total) \
    ((total) < TAPS ? START(partials) + (get_group_id(1) * TAPS + (total)) * t.padded + share.channel \
                    : START(x_sums) + (get_group_id(1) * 2 + (total) - TAPS) * t.padded + share.channel)
#if GROUP_SIZE > 1
    __local lanes shared[TOTALS][GROUP_SIZE];
    EACH(total, TOTALS) shared[total][get_local_id(0)] = totals[total];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint total = get_local_id(0) / t.band; share.end > 0 && total < TOTALS; total += share.sharers)
        store_lanes(PLACE(total), band_sum(shared[total], t, share));
#else
    EACH(total, TOTALS) store_lanes(PLACE(total), totals[total]);
#endif
#endif
}
