// Convolution for any GPU: a work-group multiplies tiles in local memory, and each item keeps a
// BLOCK_M x BLOCK_N block of the product in registers. Tiles are double-buffered: the next pair
// is on its way from global memory while this pair is multiplied, with one barrier a step.
//
// Defines  ITEMS_M, ITEMS_N  the items down and across a tile
//          BLOCK_M, BLOCK_N  multiples of 4
//          TILE_K            the depth of a step
//          SLICES            sets of items that share a step's depth, each with sums of its own
//          MATRIX            1 if cell i reads pixel i alone

#define TILE_M (ITEMS_M * BLOCK_M)
#define TILE_N (ITEMS_N * BLOCK_N)
#define ITEMS (ITEMS_M * ITEMS_N * SLICES)

// A stage holds left[TILE_K][TILE_M], then right[TILE_K][TILE_N]. These count float4s.
#define LEFT_ROW (TILE_M / 4)
#define RIGHT_ROW (TILE_N / 4)
#define RIGHT (TILE_K * LEFT_ROW)
#define STAGE (TILE_K * (LEFT_ROW + RIGHT_ROW))

typedef struct {
    int m, n, slice;
} Seat;

// Pairs of items read the same left values, and alternate items the same right values, which
// local memory serves as broadcasts. Up to 8 neighbours lie across, for whole cache lines.
INLINE Seat seat_of(uint item) {
    uint slice = SLICES == 1 ? 0 : item / (ITEMS_M * ITEMS_N);
    uint at = item - slice * ITEMS_M * ITEMS_N;
#if ITEMS_M % 2 || ITEMS_N % 2
    Seat seat = {at / ITEMS_N, at % ITEMS_N, slice};
#else
    const uint pairs = ITEMS_N % 8 == 0 ? 4 : ITEMS_N % 4 == 0 ? 2 : 1;
    uint quad = at / 4, line = quad / pairs;
    Seat seat = {line % (ITEMS_M / 2) * 2 + at / 2 % 2,
                 (line / (ITEMS_M / 2) * pairs + quad % pairs) * 2 + at % 2, slice};
#endif
    return seat;
}

// Where in the tile row `i` and vector `j` of an item's block lie. Blocks interleave by fours.
INLINE int block_row(Seat seat, int i) { return (i / 4 * ITEMS_M + seat.m) * 4 + i % 4; }
INLINE int block_column(Seat seat, int j) { return (j * ITEMS_N + seat.n) * 4; }

// Adds one stage's product. Vector `m` of left row `k` is stored at `m ^ (k / 4 * swizzle)`.
INLINE void multiply_stage(__local const float4 *stage, Seat seat, int swizzle,
                           float4 sums[BLOCK_M][BLOCK_N / 4]) {
    EACH(step, TILE_K / SLICES) {
        int k = step * SLICES + seat.slice;
        float4 left[BLOCK_M / 4], right[BLOCK_N / 4];
        EACH(i, BLOCK_M / 4) {
            int flip = k / 4 * swizzle;
            // The first form is the second with constant offsets, where that is possible.
            int m =
                ITEMS_M % 8 == 0 ? i * ITEMS_M + (seat.m ^ flip) : (i * ITEMS_M + seat.m) ^ flip;
            left[i] = stage[k * LEFT_ROW + m];
        }
        EACH(j, BLOCK_N / 4) right[j] = stage[RIGHT + k * RIGHT_ROW + j * ITEMS_N + seat.n];
        EACH(i, BLOCK_M / 4) {
            EACH(j, BLOCK_N / 4) sums[4 * i][j] += left[i].x * right[j];
            EACH(j, BLOCK_N / 4) sums[4 * i + 1][j] += left[i].y * right[j];
            EACH(j, BLOCK_N / 4) sums[4 * i + 2][j] += left[i].z * right[j];
            EACH(j, BLOCK_N / 4) sums[4 * i + 3][j] += left[i].w * right[j];
        }
    }
}

INLINE float4 load_if(bool wanted, __global const float *p) {
    float4 values = 0.0f;
    if (wanted) values = load4(p);
    return values;
}
