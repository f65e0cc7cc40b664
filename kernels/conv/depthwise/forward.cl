// conv_depthwise: the forward pass; see tiles.cl.
//
// Writes  y; moments[parts][3][padded] if MOMENTS, in which case there is no bias

#define WINDOW(n) (((n) - 1) * STRIDE + REACH + 1)
// The tile's row whose window has its row `i` at `offset`, or else -1.
#define TILE_ROW(i, offset) ((i) >= (offset) && ((i) - (offset)) % STRIDE == 0 ? ((i) - (offset)) / STRIDE : -1)

__kernel GROUP(GROUP_SIZE, 1) void conv_depthwise(CONST_TENSOR(x), SLICE(const float, x_statistics),
                                                  SLICE(const stored, w), SLICE(const float, bias), uint has_bias,
                                                  TENSOR(y), SLICE(float, moments), Tiles t) {
    Share share = own_share(t);
    ARRAY(x);
    ARRAY(y);
    lanes weights[TAPS], start = 0.0f;
    EACH(tap, TAPS) weights[tap] = unpack(*(__global const bits *)(START(w) + tap * t.padded + share.channel));
    if (!MOMENTS && has_bias) start = load_lanes(START(bias) + share.channel);
    Folded norm = {start};
    if (X_NORM) norm = fold(START(x_statistics) + share.channel, t.padded);
    // What an image filled with one pixel would give: near the mean, and the same for all items.
    Tally tally = {start, start, start};
    Line middle = row_at(0, t.from_height / 2, t.from_height, t.from_width);
    lanes pixel = input_value(unpack(CELL(x, middle, column_at(t.from_width / 2, t.from_width))), norm);
    EACH(tap, TAPS) tally.shift += weights[tap] * pixel;
    float count = 0.0f;

    for (uint index = share.first; index < share.end; index += share.sharers) {
        Tile tile = tile_at(t, index);
        Line rows[WINDOW(ROWS)], columns[WINDOW(COLUMNS)];
        bits window[WINDOW(ROWS)][WINDOW(COLUMNS)];
        lanes sums[ROWS][COLUMNS];
        EACH(j, WINDOW(COLUMNS)) columns[j] = column_at(tile.column * STRIDE - PADDING + j, t.from_width);
        EACH(r, ROWS) EACH(c, COLUMNS) sums[r][c] = start;
        EACH_STEP(next, WINDOW(ROWS) + AHEAD) {
            if (next < WINDOW(ROWS)) {
                rows[next] = row_at(tile.image, tile.row * STRIDE - PADDING + next, t.from_height, t.from_width);
                EACH(j, WINDOW(COLUMNS)) window[next][j] = CELL(x, rows[next], columns[j]);
            }
            int i = next - AHEAD;
            if (i < 0) continue;
            lanes values[WINDOW(COLUMNS)];
            EACH(j, WINDOW(COLUMNS)) values[j] = masked(input_value(unpack(window[i][j]), norm), rows[i], columns[j]);
            EACH(down, SIZE) {
                int r = TILE_ROW(i, down * DILATION);
                if (WITHIN(r, ROWS)) EACH(across, SIZE) EACH(c, COLUMNS)
                    sums[r][c] += weights[down * SIZE + across] * values[c * STRIDE + across * DILATION];
            }
            int done = TILE_ROW(i, REACH);
            if (done < 0) continue;
            Line row = row_at(tile.image, tile.row + done, t.to_height, t.to_width);
            EACH(c, COLUMNS) {
                Line column = column_at(tile.column + c, t.to_width);
                lanes deviation = masked(sums[done][c] - tally.shift, row, column), value = ACTIVATE(sums[done][c]);
                tally.sum += deviation, tally.squares += deviation * deviation;
                if (ACTIVATE(0.0f) != 0.0f) value = keep_lanes(value, t.channels - (int)share.channel);
                if (row.mask & column.mask) CELL(y, row, column) = pack(value);
            }
        }
        count += min(ROWS, t.to_height - tile.row) * min(COLUMNS, t.to_width - tile.column);
    }

#if MOMENTS
#if GROUP_SIZE > 1
    __local lanes shared[3][GROUP_SIZE];
    uint item = get_local_id(0);
    shared[0][item] = tally.sum, shared[1][item] = tally.squares, shared[2][item] = count;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= t.band || share.end == 0) return;
    tally.sum = band_sum(shared[0], t, share), tally.squares = band_sum(shared[1], t, share);
    count = band_sum(shared[2], t, share).x;
#endif
    store_moments(START(moments), get_group_id(1), t.padded, share.channel, tally, count);
#endif
}
