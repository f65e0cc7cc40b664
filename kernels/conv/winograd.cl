// The transforms of Winograd's F(4x4, 3x3), for CPUs and GPUs alike. With a 6x6 patch d of the
// input and a 3x3 filter g, a 4x4 tile of the output is At [(G g Gt) * (Bt d B)] A, where * is
// elementwise. Summed over channels, that is 36 matrix products: one per plane.
//
// Defines  LANES, which divides both padded channel counts; ACTIVATION
//
// Polynomials are evaluated at 0, +-NEAR, +-FAR and infinity. These points are exact in binary and
// nearly reciprocal, which rounds less than the customary 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define ZERO_WEIGHT (1.0f / (NEAR2 * FAR2))
#define NEAR_WEIGHT (0.5f / (NEAR2 * (NEAR2 - FAR2)))
#define FAR_WEIGHT (0.5f / (FAR2 * (FAR2 - NEAR2)))

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Each transform works in place on values that lie `s` apart.

// Bt: 6 inputs to 6 points.
INLINE void spread_input(lanes *v, int s) {
    lanes near_even = v[4 * s] - FAR2 * v[2 * s], near_odd = v[3 * s] - FAR2 * v[s];
    lanes far_even = v[4 * s] - NEAR2 * v[2 * s], far_odd = v[3 * s] - NEAR2 * v[s];
    v[0] = NEAR2 * FAR2 * v[0] + (v[4 * s] - (NEAR2 + FAR2) * v[2 * s]);
    v[5 * s] = NEAR2 * FAR2 * v[s] + (v[5 * s] - (NEAR2 + FAR2) * v[3 * s]);
    v[s] = near_even + NEAR * near_odd, v[2 * s] = near_even - NEAR * near_odd;
    v[3 * s] = far_even + FAR * far_odd, v[4 * s] = far_even - FAR * far_odd;
}

// A: a polynomial of `count` (3 or 4) coefficients to its values at the 6 points.
INLINE void evaluate(lanes *v, int s, int count) {
    lanes near_even = v[0] + NEAR2 * v[2 * s], near_odd = count == 4 ? v[s] + NEAR2 * v[3 * s] : v[s];
    lanes far_even = v[0] + FAR2 * v[2 * s], far_odd = count == 4 ? v[s] + FAR2 * v[3 * s] : v[s];
    v[5 * s] = v[(count - 1) * s];
    v[s] = near_even + NEAR * near_odd, v[2 * s] = near_even - NEAR * near_odd;
    v[3 * s] = far_even + FAR * far_odd, v[4 * s] = far_even - FAR * far_odd;
}

// At: the transpose of `evaluate`.
INLINE void collect(lanes *v, int s, int count) {
    lanes near_sum = v[s] + v[2 * s], near_difference = v[s] - v[2 * s];
    lanes far_sum = v[3 * s] + v[4 * s], far_difference = v[3 * s] - v[4 * s];
    v[0] += near_sum + far_sum;
    v[s] = NEAR * near_difference + FAR * far_difference;
    v[2 * s] = NEAR2 * near_sum + FAR2 * far_sum;
    v[3 * s] = NEAR * NEAR2 * near_difference + FAR * FAR2 * far_difference;
    v[(count - 1) * s] += v[5 * s];
}

INLINE void evaluate_square(lanes v[36], int count) {
    EACH(j, 4) if (j < count) evaluate(v + j, 6, count);
    EACH(i, 6) evaluate(v + 6 * i, 1, count);
}

INLINE void collect_square(lanes v[36], int count) {
    EACH(j, 6) collect(v + j, 6, count);
    EACH(i, 4) if (i < count) collect(v + 6 * i, 1, count);
}

// G is `evaluate` and then this factor.
INLINE float point_weight(int point) {
    return point == 0 ? ZERO_WEIGHT : point < 3 ? NEAR_WEIGHT : point < 5 ? FAR_WEIGHT : 1.0f;
}

INLINE float plane_weight(int plane) { return point_weight(plane / 6) * point_weight(plane % 6); }

// Images lie on sheets, one pixel of padding apart, and tiles cover the sheets: so 13x13 maps waste
// less than they would alone. Mirrors `Sheets` in src/ops/conv/winograd.rs.
typedef struct {
    int height, width, images_down, images_across, tiles_down, tiles_across;
} Sheets;

// Along one axis, what each of a patch's 6 places adds to a pixel's index; -1 in the padding.
INLINE void locate_axis(int tile, int size, int images, int image_step, int step, int places[6]) {
    int image = (uint)(tile * 4) / (uint)(size + 1), at = tile * 4 - image * (size + 1) - 1;
    EACH(i, 6) {
        places[i] = at >= 0 && at < size && image < images ? image * image_step + at * step : -1;
        if (++at > size) at = 0, image++;
    }
}

// Place (i, j) of the tile's patch is pixel `rows[i] + columns[j]`, unless either is negative.
INLINE void locate(Sheets s, uint tile, int rows[6], int columns[6]) {
    uint line = tile / (uint)s.tiles_across, sheet = line / (uint)s.tiles_down;
    int area = s.height * s.width, strip = s.images_across * area;
    locate_axis(line - sheet * s.tiles_down, s.height, s.images_down, strip, s.width, rows);
    locate_axis(tile - line * s.tiles_across, s.width, s.images_across, area, 1, columns);
    EACH(i, 6) if (rows[i] >= 0) rows[i] += sheet * s.images_down * strip;
}

// The arguments for tiles `first..first + count`, whose values lie in `planes[36][count][padded]`.
#define PLANES SLICE(float, planes), uint plane_step, Sheets sheets, uint first, uint count, uint padded

// Transforms each tile's patch, or for a δ the tile itself.
INLINE void to_planes(bool is_delta, CONST_TENSOR(x), PLANES) {
    uint id = get_global_id(0), tile = id / (padded / LANES), channel = id * LANES - tile * padded;
    if (tile >= count) return;
    int rows[6], columns[6], edge = is_delta;
    locate(sheets, first + tile, rows, columns);
    lanes v[36];
    EACH(i, 6) EACH(j, 6) if (i + 2 * edge < 6 && j + 2 * edge < 6) {
        int row = rows[i + edge], column = columns[j + edge];
        v[6 * i + j] = 0.0f;
        if ((row | column) >= 0) v[6 * i + j] = load_lanes(AT(x, row + column, channel));
    }
    if (is_delta) {
        evaluate_square(v, 4);
    } else {
        EACH(j, 6) spread_input(v + j, 6);
        EACH(i, 6) spread_input(v + 6 * i, 1);
    }
    EACH(plane, 36) store_lanes(START(planes) + (plane * plane_step + id * LANES), v[plane]);
}

// Launch  one item per tile and vector of channels, for both
__kernel void winograd_input(CONST_TENSOR(x), PLANES) {
    to_planes(false, x_base, x_offset, x_stride, planes_base, planes_offset, plane_step, sheets, first,
              count, padded);
}

__kernel void winograd_delta(CONST_TENSOR(dy), PLANES) {
    to_planes(true, dy_base, dy_offset, dy_stride, planes_base, planes_offset, plane_step, sheets, first,
              count, padded);
}

// Writes   y, overwritten or added to; a part of `moments` per run, if wanted
// Launch   one item per `run` tiles and vector of channels; `first` is a multiple of `run`
__kernel void winograd_output(TENSOR(y), PLANES, SLICE(const float, bias), uint has_bias,
                              uint accumulate, SLICE(float, moments), uint has_moments,
                              uint channels, uint run) {
    uint id = get_global_id(0), part = id / (padded / LANES), channel = id * LANES - part * padded;
    if (part * run >= count) return;
    lanes offset = 0.0f;
    if (has_bias) offset = load_lanes(START(bias) + channel);
    Tally tally = {offset, offset, offset};
    int samples = 0;
    for (uint tile = part * run; tile < min(part * run + run, count); tile++) {
        int rows[6], columns[6];
        locate(sheets, first + tile, rows, columns);
        lanes v[36];
        EACH(plane, 36) v[plane] = load_lanes(START(planes) + (plane * plane_step + tile * padded + channel));
        collect_square(v, 4);
#define EACH_INSIDE EACH(i, 4) EACH(j, 4) if ((rows[i + 1] | columns[j + 1]) >= 0)
#define PLACE AT(y, rows[i + 1] + columns[j + 1], channel)
        if (accumulate) EACH_INSIDE v[6 * i + j] += load_lanes(PLACE);
        EACH_INSIDE {
            lanes sum = v[6 * i + j] + offset;
            store_lanes(PLACE, keep_lanes(ACTIVATE(sum), (int)(channels - channel)));
            if (samples++ == 0) tally.shift = sum;
            tally = add_sample(tally, sum);
        }
    }
    if (has_moments) store_moments(START(moments), first / run + part, padded, channel, tally, samples);
}

// Reads    w[filters][9][channels]. An input gradient mirrors the taps, and its rows are filters.
// Writes   packed[36][panels][depth][width], with zeros past `rows` and `columns`
// Launch   one item per 8 rows and vector of columns
__kernel void winograd_weights(SLICE(const float, w), SLICE(float, packed), uint plane_step,
                               uint forward, uint rows, uint columns, uint panels, uint depth,
                               uint width) {
    uint id = get_global_id(0), across = id % (width / LANES) * LANES, line = id / (width / LANES) * 8;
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
            const float values[8] = {eight.s0, eight.s1, eight.s2, eight.s3, eight.s4, eight.s5, eight.s6, eight.s7};
            EACH(r, 8) taps[r][tap].lane[lane] = values[r];
        }
    } else {
        EACH(r, 8) EACH(tap, 9)
            taps[r][8 - tap].vector = load_lanes(START(w) + (((row + r) * 9 + tap) * columns + column));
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
        EACH(plane, 36) v[plane] += load_lanes(START(sums) + ((part * 36 + plane) * plane_step + at));
    EACH(plane, 36) v[plane] *= plane_weight(plane);
    collect_square(v, 3);
    EACH(tap, 9) {
        __global float *to = START(gradient) + (at + (filter * 8 + tap) * channels);
        lanes sum = v[tap / 3 * 6 + tap % 3];
        store_lanes(to, clock.accumulate ? load_lanes(to) + sum : sum);
    }
}
