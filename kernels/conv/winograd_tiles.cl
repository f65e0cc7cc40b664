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
    lanes near_even = v[0] + NEAR2 * v[2 * s], far_even = v[0] + FAR2 * v[2 * s];
    lanes near_odd = count == 4 ? v[s] + NEAR2 * v[3 * s] : v[s];
    lanes far_odd = count == 4 ? v[s] + FAR2 * v[3 * s] : v[s];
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

// A stretch of transformed tiles, as `[36][tiles][padded]` with planes `step` apart.
typedef struct {
    __global float *values;
    uint step, padded;
} Planes;

INLINE __global float *in_planes(Planes planes, int plane, uint tile, uint channel) {
    return planes.values + (plane * planes.step + tile * planes.padded + channel);
}

// Transforms a vector of a located tile's patch, or for a δ of the tile itself, into `slot`.
INLINE void spread_tile(bool is_delta, __global const float *x, uint stride, const int rows[6],
                        const int columns[6], Planes planes, uint slot, uint channel) {
    lanes v[36];
    int edge = is_delta;
    EACH(i, 6) EACH(j, 6) if (i + 2 * edge < 6 && j + 2 * edge < 6) {
        int row = rows[i + edge], column = columns[j + edge];
        v[6 * i + j] = 0.0f;
        if ((row | column) >= 0) v[6 * i + j] = load_lanes(x + ((row + column) * stride + channel));
    }
    if (is_delta) {
        evaluate_square(v, 4);
    } else {
        EACH(j, 6) spread_input(v + j, 6);
        EACH(i, 6) spread_input(v + 6 * i, 1);
    }
    EACH(plane, 36) store_lanes(in_planes(planes, plane, slot, channel), v[plane]);
}

// What turns planes into the tensor `y`.
#define OUTPUT                                                                                  \
    TENSOR(y), SLICE(const float, bias), uint has_bias, uint accumulate, SLICE(float, moments), \
        uint has_moments, uint channels
#define PASS_OUTPUT \
    PASS(y), bias_base, bias_offset, has_bias, accumulate, moments_base, moments_offset, has_moments, channels

// Writes or adds a vector of `count` tiles from `first` on, which lie in the planes from `slot` on,
// and their statistics as `part`.
INLINE void finish_tiles(OUTPUT, Sheets sheets, Planes planes, uint first, uint slot, uint count,
                         uint part, uint channel) {
    lanes offset = 0.0f;
    if (has_bias) offset = load_lanes(START(bias) + channel);
    Tally tally = {(lanes)(0.0f), (lanes)(0.0f), (lanes)(0.0f)};
    int samples = 0;
    for (uint tile = 0; tile < count; tile++) {
        int rows[6], columns[6];
        locate(sheets, first + tile, rows, columns);
        lanes v[36];
        EACH(plane, 36) v[plane] = load_lanes(in_planes(planes, plane, slot + tile, channel));
        collect_square(v, 4);
#define EACH_INSIDE EACH(i, 4) EACH(j, 4) if ((rows[i + 1] | columns[j + 1]) >= 0)
#define PLACE AT(y, rows[i + 1] + columns[j + 1], channel)
        if (accumulate) { // all the loads come first, so that none waits for another
            lanes old[16];
            EACH(at, 16) old[at] = 0.0f;
            EACH_INSIDE old[4 * i + j] = load_lanes(PLACE);
            EACH(i, 4) EACH(j, 4) v[6 * i + j] += old[4 * i + j];
        }
        EACH_INSIDE {
            lanes sum = v[6 * i + j] + offset;
            store_lanes(PLACE, keep_lanes(ACTIVATE(sum), (int)(channels - channel)));
            if (samples++ == 0) tally.shift = sum;
            tally = add_sample(tally, sum);
        }
    }
    if (has_moments) store_moments(START(moments), part, planes.padded, channel, tally, samples);
}
