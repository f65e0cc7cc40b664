// The launches around Winograd's 36 products. `winograd_tiles.cl` has the arithmetic.

// Tiles `first..first + count`, and their planes.
#define CHUNK SLICE(float, planes), uint step, uint padded, Sheets sheets, uint first, uint count

// Launch  one item per tile and vector of channels
#define SPREAD(name, is_delta)                                                 \
    __kernel void name(CONST_TENSOR(x), CHUNK) {                               \
        uint id = get_global_id(0), tile = id / (padded / LANES);              \
        if (tile >= count) return;                                             \
        int rows[6], columns[6];                                               \
        locate(sheets, first + tile, rows, columns);                           \
        Planes planes = {START(planes), step, padded};                         \
        spread_tile(is_delta, START(x), x_stride, rows, columns, planes, tile, \
                    id * LANES - tile * padded);                               \
    }
SPREAD(winograd_input, false)
SPREAD(winograd_delta, true)

// Writes   y, overwritten or added to; a part of `moments` per run, if wanted
// Launch   one item per `run` tiles and vector of channels; `first` is a multiple of `run`
__kernel void winograd_output(OUTPUT, CHUNK, uint run) {
    uint id = get_global_id(0), part = id / (padded / LANES), slot = part * run;
    if (slot >= count) return;
    Planes planes = {START(planes), step, padded};
    finish_tiles(PASS_OUTPUT, sheets, planes, first + slot, slot, min(run, count - slot),
                 first / run + part, id * LANES - part * padded);
}

// Reads    w[filters][9][channels]. An input gradient mirrors the taps, and its rows are filters.
// Writes   packed[36][panels][depth][width], with zeros past `rows` and `columns`
// Launch   one item per 8 rows and vector of columns
__kernel void winograd_weights(SLICE(const float, w), SLICE(float, packed), uint plane_step,
                               uint forward, uint rows, uint columns, uint panels, uint depth,
                               uint width) {
    uint id = get_global_id(0), across = id % (width / LANES) * LANES;
    uint line = id / (width / LANES) * 8;
    uint panel = line / depth, row = line - panel * depth, column = panel * width + across;
    if (panel >= panels) return;
    union {
        lanes vector;
        float lane[LANES];
    } taps[8][9];
    if (row >= rows || column >= columns) {
        EACH(r, 8) EACH(tap, 9) taps[r][tap].vector = 0.0f;
    } else if (forward) {
        for (int lane = 0; lane < LANES; lane++) EACH(tap, 9) {
            float8 eight = load8(START(w) + (((column + lane) * 9 + tap) * rows + row));
            const float values[8] = {eight.s0, eight.s1, eight.s2, eight.s3,
                                     eight.s4, eight.s5, eight.s6, eight.s7};
            EACH(r, 8) taps[r][tap].lane[lane] = values[r];
        }
    } else {
        EACH(r, 8) EACH(tap, 9)
            taps[r][8 - tap].vector =
                load_lanes(START(w) + (((row + r) * 9 + tap) * columns + column));
    }
#if !IS_CPU // a GPU cannot index its registers
#pragma unroll
#endif
    for (int r = 0; r < 8; r++) {
        lanes v[36];
        EACH(tap, 9) v[tap / 3 * 6 + tap % 3] = taps[r][tap].vector;
        evaluate_square(v, 3);
        __global float *to = START(packed) + ((line + r) * width + across);
        EACH(plane, 36) store_lanes(to + plane * plane_step, plane_weight(plane) * v[plane]);
    }
}

// Reads    sums[parts][36][filters][channels]
// Writes   gradient[filters][9][channels], overwritten or added to as the clock says
// Launch   one item per filter and vector of channels
// Order    the parts in order
__kernel void winograd_gradient(SLICE(const float, sums), SLICE(float, gradient), uint parts,
                                uint filters, uint channels, Clock clock) {
    uint at = get_global_id(0) * LANES, filter = at / channels, plane_step = filters * channels;
    if (filter >= filters) return;
    lanes v[36];
    EACH(plane, 36) v[plane] = 0.0f;
    for (uint part = 0; part < parts; part++)
        EACH(plane, 36)
            v[plane] += load_lanes(START(sums) + ((part * 36 + plane) * plane_step + at));
    EACH(plane, 36) v[plane] *= plane_weight(plane);
    collect_square(v, 3);
    EACH(tap, 9) {
        __global float *to = START(gradient) + (at + (filter * 8 + tap) * channels);
        lanes sum = v[tap / 3 * 6 + tap % 3];
        store_lanes(to, clock.accumulate ? load_lanes(to) + sum : sum);
    }
}
