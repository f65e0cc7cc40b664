// Convolution for CPUs: each work-group is one item, which keeps a block of ROWS x VECTORS
// vectors in registers and multiplies broadcast values of one matrix by vectors of the other.
//
// Defines  LANES, ROWS (4 or 8), RUN (the pixels of a weight gradient's panel)

#define VECTORS 3
#define PANEL (VECTORS * LANES)

// Makes `call` with the `vectors` that `columns` need as a constant, so that it can unroll.
#define WITH_VECTORS(count, call) { const int vectors = count; call; }
#define BY_VECTORS(columns, call)                          \
    if ((columns) > 2 * LANES) WITH_VECTORS(3, call)       \
    else if ((columns) > LANES) WITH_VECTORS(2, call)      \
    else WITH_VECTORS(1, call)

#define EACH_SUM(vectors) EACH(i, ROWS) EACH(v, VECTORS) if (v < (vectors))

// The cells of one register block, by where their first taps read.
typedef struct {
    int row[ROWS], column[ROWS], pixel[ROWS];
} Block;

// A block's product with one panel. No tap of an `interior` block is in the padding.
INLINE void multiply_block(int vectors, bool interior, Gather g, const Block *block,
                           __global const float *from, int stride, __global const float *zeros,
                           __global const float *panel, lanes result[VECTORS][ROWS]) {
    lanes sums[VECTORS][ROWS];
    EACH_SUM(vectors) sums[v][i] = 0.0f;
    __global const float *left[ROWS];
    EACH(i, ROWS) left[i] = from + block->pixel[i] * stride;
    ROLLED for (int down = 0; down < g.taps_down; down++) {
        ROLLED for (int across = 0; across < g.taps_across; across++) {
            Tap tap = {down * g.tap_step, across * g.tap_step, 0};
            ptrdiff_t k = tap_offset(g, tap, stride);
            if (!interior) {
                EACH(i, ROWS) {
                    bool inside =
                        is_inside(g, block->row[i] + tap.down, block->column[i] + tap.across);
                    left[i] = inside ? from + block->pixel[i] * stride + k : zeros;
                }
                k = 0;
            }
            __global const float *right = panel;
            ROLLED for (ptrdiff_t end = k + g.from_channels; k < end; k++, right += PANEL) {
                EACH_SUM(vectors) sums[v][i] += left[i][k] * load_lanes(right + v * LANES);
            }
            panel += g.from_padded * PANEL;
        }
    }
    EACH_SUM(vectors) result[v][i] = sums[v][i];
}

// ROWS filters' sums over `count` pixels, against one gathered panel. Meanwhile the next run's δ,
// and a line of each of its pixels from `ahead` on, come into the cache, if that has a stride.
INLINE void correlate_block(int vectors, __global const float *delta, int stride,
                            const lanes *panel, int count, __global float *out, int out_stride,
                            int room, bool add, __global const float *ahead, int ahead_stride) {
    lanes sums[VECTORS][ROWS];
    EACH_SUM(vectors) sums[v][i] = 0.0f;
    ROLLED for (int k = 0; k < count;
                k++, delta += stride, panel += VECTORS, ahead += ahead_stride) {
        if (ahead_stride > 0) PREFETCH(delta + RUN * stride), PREFETCH(ahead);
        EACH_SUM(vectors) sums[v][i] += delta[i] * panel[v];
    }
    if (room >= vectors * LANES) {
        EACH_SUM(vectors) {
            __global float *place = out + i * out_stride + v * LANES;
            if (add) sums[v][i] += PASTE(vload, LANES)(0, place);
            PASTE(vstore, LANES)(sums[v][i], 0, place);
        }
        return;
    }
    lanes rows[ROWS][VECTORS];
    EACH_SUM(vectors) rows[i][v] = sums[v][i];
    ROLLED for (int i = 0; i < ROWS; i++) {
        ROLLED for (int column = 0; column < room; column += 4) {
            __global float *place = out + i * out_stride + column;
            float4 sum = ((const float4 *)rows[i])[column / 4];
            store4(place, add ? load4(place) + sum : sum);
        }
    }
}
