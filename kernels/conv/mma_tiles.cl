// The matrix product at the heart of the `tensor/mma` kernels.
//
// Defines  TILE_M, TILE_N, TILE_K      a group's share of the product, and of the sum in one step
//          WARPS_M, WARPS_N            how warps divide that share, each taking multiples of 16
//          STAGES                      steps whose operands are in local memory or on their way
//          A_TRANSPOSED, B_TRANSPOSED  1 if that operand's rows are k, else its columns are
//          PIECE                       values in one copy of the input: 8, or 4 for an image

#define ITEMS (32 * WARPS_M * WARPS_N)
#define WARP_M (TILE_M / WARPS_M)
#define WARP_N (TILE_N / WARPS_N)
#define A_CHUNKS (TILE_M * TILE_K / 8)
#define STAGE_CHUNKS ((TILE_M + TILE_N) * TILE_K / 8)
#define EACH_FRAGMENT(m, n) \
    UNROLL for (int m = 0; m < WARP_M / 16; m++) UNROLL for (int n = 0; n < WARP_N / 8; n++)

typedef float4 Sums[WARP_M / 16][WARP_N / 8];

// Starts to copy `count` values, 4 or 8, into a tile whose rows have `width` values. The copy is
// cached, because the next taps read the same pixels and neighbouring groups the same weights.
INLINE void copy_to_tile(__local uint4 *tile, int width, int row, int column, int count,
                         __global const stored *from, bool valid) {
    __local uint4 *chunk = tile + swizzled(row, column / 8, width / 8);
    if (count == 8) copy_async16_cached(chunk, from, valid);
    else copy_async8((__local uint2 *)chunk + column / 4 % 2, from, valid);
}

// The (column, row) in the group's tile of this lane's first value of `sums[m][n]`.
INLINE int2 fragment_place(Warp warp, int m, int n) {
    return (int2)(warp.index % WARPS_N * WARP_N + 8 * n + warp.lane % 4 * 2,
                  warp.index / WARPS_N * WARP_M + 16 * m + warp.lane / 4);
}

INLINE void multiply_stage(Warp warp, __local const uint4 *stage, Sums sums) {
    int first_m = warp.index / WARPS_N * WARP_M, first_n = warp.index % WARPS_N * WARP_N;
    int2 down = down_first(warp), across = across_first(warp);
    UNROLL for (int k = 0; k < TILE_K; k += 16) {
        uint4 a[WARP_M / 16], b[WARP_N / 16];
        UNROLL for (int m = 0; m < WARP_M; m += 16) {
            int at = A_TRANSPOSED ? swizzled(k + across.y, (first_m + m) / 8 + across.x, TILE_M / 8)
                                  : swizzled(first_m + m + down.y, k / 8 + down.x, TILE_K / 8);
            a[m / 16] = load_matrices(warp, stage + at, A_TRANSPOSED);
        }
        UNROLL for (int n = 0; n < WARP_N; n += 16) {
            int at = B_TRANSPOSED ? swizzled(k + down.y, (first_n + n) / 8 + down.x, TILE_N / 8)
                                  : swizzled(first_n + n + across.y, k / 8 + across.x, TILE_K / 8);
            b[n / 16] = load_matrices(warp, stage + A_CHUNKS + at, B_TRANSPOSED);
        }
        EACH_FRAGMENT(m, n) sums[m][n] = mma(warp, a[m], n % 2 ? b[n / 2].hi : b[n / 2].lo, sums[m][n]);
    }
}

// Sets `sums` to the product over `steps` steps. `LOAD(step, stage)` starts a step's copies.
#define MULTIPLY(warp, stages, sums, steps, LOAD)                                        \
    EACH_FRAGMENT(m, n) sums[m][n] = 0.0f;                                               \
    ROLLED for (int step = 0; step < STAGES - 1; step++) {                               \
        if (step < (steps)) LOAD(step, stages + step * STAGE_CHUNKS);                    \
        COMMIT_COPIES();                                                                 \
    }                                                                                    \
    ROLLED for (int step = 0, now = 0, idle = STAGES - 1; step < (steps); step++) {      \
        AWAIT_COPIES(STAGES - 2);                                                        \
        barrier(CLK_LOCAL_MEM_FENCE);                                                    \
        if (step + STAGES - 1 < (steps)) LOAD(step + STAGES - 1, stages + idle * STAGE_CHUNKS); \
        COMMIT_COPIES();                                                                 \
        multiply_stage(warp, stages + now * STAGE_CHUNKS, sums);                         \
        idle = now, now = now == STAGES - 1 ? 0 : now + 1;                               \
    }
