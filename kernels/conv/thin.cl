// A 1x1 convolution with so few weights that they fit in local memory, which is bound by memory.
//
// Tiles of PIXELS pixels stream through local memory. Each item keeps to one chunk of 8 channels of
// a tensor: it copies that in, applies batch norm to it in place, and later takes its share of the
// result back out. In between, the warps multiply blocks of 16x16.
//
// Defines  CHANNELS, FILTERS (both padded), PIXELS (a multiple of 16), STAGES, LANES = 8,
//          BACKWARD, SPLITS (warps that share a block of the weight gradient), and those of fused.cl
// Launch   groups of ITEMS, at most one per tile; they take turns over the tiles
// Order    each item and warp adds its tiles in order, then a tree adds the items

#define ITEMS 256
#define WARPS (ITEMS / 32)
#define X_CHUNKS (CHANNELS / 8)
#define Z_CHUNKS (FILTERS / 8)
// An odd number of chunks from row to row puts eight rows in different banks.
#define PITCH(chunks) ((chunks) | 1)
#define X_TILE (PIXELS * PITCH(X_CHUNKS))
#define Z_TILE (PIXELS * PITCH(Z_CHUNKS))
#define WEIGHTS (FILTERS * PITCH(X_CHUNKS))
#define ITEM ((uint)get_local_id(0))

// The item's chunks among `count` rows of `chunks`: each one's row, and its place in the tile.
#define OWN_CHANNEL(chunks) (ITEM % (chunks) * 8)
#define EACH_OWN(count, chunks)                                                                \
    EACH(turn, CEIL(count, ITEMS / (chunks)))                                                  \
        for (uint row = ITEM / (chunks) + turn * (ITEMS / (chunks)), once = 1,                 \
                  place = row * PITCH(chunks) + ITEM % (chunks);                               \
             once && ITEM < ITEMS / (chunks) * (chunks) && row < (count); once = 0)

// Starts to copy tile `index` of a tensor. Rows past its end are zeros.
#define COPY_TILE(to, x, chunks, index)                                                        \
    if ((index) * PIXELS < pixels) EACH_OWN(PIXELS, chunks) {                                  \
        uint pixel = (index) * PIXELS + row;                                                   \
        copy_async16(to + place, AT(x, min(pixel, pixels - 1), OWN_CHANNEL(chunks)), pixel < pixels); \
    }

// The 16x16 block at (down, across) of a tile. What lies past the tile's edges repeats them.
INLINE uint4 load_block(Warp warp, __local const uint4 *tile, int rows, int chunks, int down, int across,
                        int2 at, bool transposed) {
    int row = rows % 16 ? min(16 * down + at.y, rows - 1) : 16 * down + at.y;
    int chunk = chunks % 2 ? min(2 * across + at.x, chunks - 1) : 2 * across + at.x;
    return load_matrices(warp, tile + row * PITCH(chunks) + chunk, transposed);
}

// out = in weightsᵀ in the forward pass, and in weights in the backward pass.
#define IN_CHUNKS (BACKWARD ? Z_CHUNKS : X_CHUNKS)
#define OUT_CHUNKS (BACKWARD ? X_CHUNKS : Z_CHUNKS)
#define OUT_ACROSS CEIL(OUT_CHUNKS, 2)
#define OUT_BLOCKS (PIXELS / 16 * OUT_ACROSS)
INLINE void multiply(Warp warp, __local const uint4 *in, __local const uint4 *weights, __local uint4 *out) {
    float4 sums[CEIL(OUT_BLOCKS, WARPS)][2];
    EACH(turn, CEIL(OUT_BLOCKS, WARPS)) sums[turn][0] = sums[turn][1] = 0.0f;
    UNROLL for (int k = 0; k < CEIL(IN_CHUNKS, 2); k++) {
        uint4 b; // a warp's blocks often lie in one column
        UNROLL for (int turn = 0; turn < CEIL(OUT_BLOCKS, WARPS); turn++) {
            uint block = min(turn * WARPS + (uint)warp.index, OUT_BLOCKS - 1u), n = block % OUT_ACROSS;
            uint4 a = load_block(warp, in, PIXELS, IN_CHUNKS, block / OUT_ACROSS, k, down_first(warp), false);
            if (2 * k + 1 == IN_CHUNKS) a.zw = 0;
            if (turn == 0 || WARPS % OUT_ACROSS)
                b = load_block(warp, weights, FILTERS, X_CHUNKS, BACKWARD ? k : n, BACKWARD ? n : k,
                               BACKWARD ? down_first(warp) : across_first(warp), BACKWARD);
            sums[turn][0] = mma(warp, a, b.xy, sums[turn][0]);
            if (OUT_CHUNKS > 1) sums[turn][1] = mma(warp, a, b.zw, sums[turn][1]);
        }
    }
    EACH(turn, CEIL(OUT_BLOCKS, WARPS)) EACH(side, 2) {
        uint block = turn * WARPS + warp.index, chunk = block % OUT_ACROSS * 2 + side;
        if (block >= OUT_BLOCKS || chunk >= OUT_CHUNKS) continue;
        uint row = block / OUT_ACROSS * 16 + warp.lane / 4;
        __local uint *to = (__local uint *)(out + row * PITCH(OUT_CHUNKS) + chunk) + warp.lane % 4;
        to[0] = pack_bf16(sums[turn][side].x, sums[turn][side].y);
        to[32 * PITCH(OUT_CHUNKS)] = pack_bf16(sums[turn][side].z, sums[turn][side].w);
    }
}

// Adds up two vectors over the items that have the same chunk of `out`, for the first of them.
#define TREE (4 * ITEMS)
INLINE void add_items(float8 sums[2], __local uint4 *memory) {
    __local float4 *own = (__local float4 *)memory + ITEM;
    UNROLL for (uint left = ITEMS / OUT_CHUNKS; left > 1; left = (left + 1) / 2) {
        uint apart = (left + 1) / 2 * OUT_CHUNKS;
        if (left == ITEMS / OUT_CHUNKS) barrier(CLK_LOCAL_MEM_FENCE);
        if (ITEM >= apart && ITEM < left * OUT_CHUNKS)
            EACH(i, 2) own[2 * i * ITEMS] = sums[i].lo, own[(2 * i + 1) * ITEMS] = sums[i].hi;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (ITEM + apart < left * OUT_CHUNKS)
            EACH(i, 2) sums[i] += (float8)(own[2 * i * ITEMS + apart], own[(2 * i + 1) * ITEMS + apart]);
    }
}

#define COPY_WEIGHTS() \
    EACH_OWN(FILTERS, X_CHUNKS) copy_async16(weights + place, START(w) + row * CHANNELS + OWN_CHANNEL(X_CHUNKS), true)

#if !BACKWARD
// Writes  z, moments[groups][3][FILTERS]
__kernel GROUP(ITEMS, 1) void conv_thin(CONST_TENSOR(x), SLICE(const float, x_statistics), SLICE(const stored, w),
                                        TENSOR(z), SLICE(float, moments), uint pixels) {
    WARP(warp, ITEMS);
    __local uint4 memory[LARGER(STAGES * X_TILE + Z_TILE + WEIGHTS, TREE)];
    __local uint4 *out = memory + STAGES * X_TILE, *weights = out + Z_TILE;
    uint first = get_group_id(0), groups = get_num_groups(0), count = 0;
    COPY_WEIGHTS();
    EACH(stage, STAGES - 1) {
        COPY_TILE(memory + stage * X_TILE, x, X_CHUNKS, first + stage * groups)
        COMMIT_COPIES();
    }
    float8 shift = 0.0f, sums[2] = {shift, shift};
    Folded norm = {shift};
    if (X_NORM) norm = fold(START(x_statistics) + OWN_CHANNEL(X_CHUNKS), CHANNELS);

    for (uint tile = first, stage = 0; tile * PIXELS < pixels; tile += groups, stage = (stage + 1) % STAGES) {
        __local uint4 *in = memory + stage * X_TILE;
        COPY_TILE(memory + (stage + STAGES - 1) % STAGES * X_TILE, x, X_CHUNKS, tile + (STAGES - 1) * groups)
        COMMIT_COPIES();
        AWAIT_COPIES(STAGES - 1);
        if (X_NORM) EACH_OWN(PIXELS, X_CHUNKS) in[place] = pack_chunk(input_value(unpack_chunk(in[place]), norm));
        barrier(CLK_LOCAL_MEM_FENCE);
        multiply(warp, in, weights, out);
        barrier(CLK_LOCAL_MEM_FENCE);
        // Deviations from one sample keep a small variance under a large mean.
        if (tile == first) shift = unpack_chunk(out[ITEM % Z_CHUNKS]);
        uint rows = min((uint)PIXELS, pixels - tile * PIXELS);
        EACH_OWN(PIXELS, Z_CHUNKS) if (row < rows) {
            uint4 chunk = out[place];
            float8 deviation = unpack_chunk(chunk) - shift;
            sums[0] += deviation, sums[1] += deviation * deviation;
            *(__global uint4 *)AT(z, tile * PIXELS + row, OWN_CHANNEL(Z_CHUNKS)) = chunk;
        }
        count += rows;
    }
    add_items(sums, memory);
    if (ITEM < Z_CHUNKS) store_moments(START(moments), first, FILTERS, 8 * ITEM, (Tally){shift, sums[0], sums[1]}, count);
}

#else
// The weight gradient's blocks. A warp has every WARPS-th, or else every SPLITS-th 16 pixels of one.
#define DW_ACROSS CEIL(X_CHUNKS, 2)
#define DW_BLOCKS (CEIL(Z_CHUNKS, 2) * DW_ACROSS)
#define DW_TURNS CEIL(DW_BLOCKS, WARPS)
#define DW_BLOCK(turn) ((turn) * WARPS + (uint)warp.index / SPLITS)

// A stage holds x, dy and z.
#define STAGE (X_TILE + 2 * Z_TILE)
#define COPY_STAGE(stage, index)                                                   \
    COPY_TILE(memory + (stage) * STAGE, x, X_CHUNKS, index)                        \
    COPY_TILE(memory + (stage) * STAGE + X_TILE, dy, Z_CHUNKS, index)              \
    COPY_TILE(memory + (stage) * STAGE + X_TILE + Z_TILE, z, Z_CHUNKS, index)      \
    COMMIT_COPIES()

// The constants wait in local memory, which leaves the registers to the sums. Padding spreads
// neighbouring chunks' over the banks.
typedef struct { float4 halves[11]; } Parked;

INLINE void park(__local Parked *to, Folded f) {
    float8 all[5] = {f.mean, f.gain, f.shift, f.slope, f.offset};
    EACH(i, 5) to->halves[2 * i] = all[i].lo, to->halves[2 * i + 1] = all[i].hi;
}

INLINE Folded unpark(__local const Parked *from) {
    float8 all[5];
    EACH(i, 5) all[i] = (float8)(from->halves[2 * i], from->halves[2 * i + 1]);
    return (Folded){all[0], all[1], all[2], all[3], all[4]};
}

// Writes  dx, overwritten or added to; partials[groups][SPLITS][FILTERS][CHANNELS];
//         x_sums[groups][2][CHANNELS] if X_NORM
__kernel GROUP(ITEMS, 1) void conv_thin_backward(
    CONST_TENSOR(x), SLICE(const float, x_statistics), SLICE(const stored, w), CONST_TENSOR(z), CONST_TENSOR(dy),
    SLICE(const float, statistics), SLICE(const float, coefficients), TENSOR(dx), uint accumulate,
    SLICE(float, partials), SLICE(float, x_sums), uint pixels) {
    WARP(warp, ITEMS);
    __local uint4 memory[LARGER(STAGES * STAGE + 2 * X_TILE + WEIGHTS, TREE)];
    __local Parked x_norms[X_CHUNKS], norms[Z_CHUNKS];
    // `spare` takes the activated x, or else what dx holds.
    __local uint4 *out = memory + STAGES * STAGE, *weights = out + X_TILE, *spare = weights + WEIGHTS;
    uint first = get_group_id(0), groups = get_num_groups(0);
    COPY_WEIGHTS();
    EACH(stage, STAGES - 1) {
        COPY_STAGE(stage, first + stage * groups);
    }
    if (ITEM < Z_CHUNKS)
        park(norms + ITEM, fold_backward(START(statistics) + 8 * ITEM, START(coefficients) + 8 * ITEM, FILTERS));
    uint last = ITEMS - 1 - ITEM;
    if (X_NORM && last < X_CHUNKS) park(x_norms + last, fold(START(x_statistics) + 8 * last, CHANNELS));
    barrier(CLK_LOCAL_MEM_FENCE);
    float8 sums[2] = {(float8)(0.0f), (float8)(0.0f)};
    float4 gradient[DW_TURNS][2];
    EACH(turn, DW_TURNS) gradient[turn][0] = gradient[turn][1] = 0.0f;

    for (uint tile = first, stage = 0; tile * PIXELS < pixels; tile += groups, stage = (stage + 1) % STAGES) {
        __local uint4 *in = memory + stage * STAGE, *deltas = in + X_TILE, *outputs = deltas + Z_TILE;
        if (!X_NORM && accumulate) COPY_TILE(spare, dx, X_CHUNKS, tile)
        COMMIT_COPIES();
        COPY_STAGE((stage + STAGES - 1) % STAGES, tile + (STAGES - 1) * groups);
        AWAIT_COPIES(STAGES);
        uint rows = min((uint)PIXELS, pixels - tile * PIXELS);
        Folded norm = unpark(norms + ITEM % Z_CHUNKS);
        EACH_OWN(PIXELS, Z_CHUNKS) if (row < rows)
            deltas[place] = pack_chunk(output_delta(unpack_chunk(deltas[place]), unpack_chunk(outputs[place]), norm));
        if (X_NORM) {
            norm = unpark(x_norms + ITEM % X_CHUNKS);
            EACH_OWN(PIXELS, X_CHUNKS) spare[place] = pack_chunk(input_value(unpack_chunk(in[place]), norm));
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        multiply(warp, deltas, weights, out);
        UNROLL for (int k = 0; k < PIXELS / 16; k += SPLITS) {
            uint4 b;
            UNROLL for (int turn = 0; turn < DW_TURNS; turn++) {
                uint block = min(DW_BLOCK(turn), DW_BLOCKS - 1u), down = k + warp.index % SPLITS;
                uint4 a = load_block(warp, deltas, PIXELS, Z_CHUNKS, down, block / DW_ACROSS, across_first(warp), true);
                if (turn == 0 || WARPS % DW_ACROSS)
                    b = load_block(warp, X_NORM ? spare : in, PIXELS, X_CHUNKS, down, block % DW_ACROSS, down_first(warp), true);
                gradient[turn][0] = mma(warp, a, b.xy, gradient[turn][0]);
                if (X_CHUNKS > 1) gradient[turn][1] = mma(warp, a, b.zw, gradient[turn][1]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (X_NORM) norm = unpark(x_norms + ITEM % X_CHUNKS);
        else if (accumulate) AWAIT_COPIES(1);
        EACH_OWN(PIXELS, X_CHUNKS) if (row < rows) {
            __global uint4 *to = (__global uint4 *)AT(dx, tile * PIXELS + row, OWN_CHANNEL(X_CHUNKS));
            uint4 chunk = out[place];
            if (X_NORM) chunk = pack_chunk(input_delta(unpack_chunk(chunk), unpack_chunk(in[place]), norm, sums));
            else if (accumulate) chunk = pack_chunk(unpack_chunk(chunk) + unpack_chunk(spare[place]));
            *to = chunk;
        }
    }

    __global float *part = START(partials) + (first * SPLITS + warp.index % SPLITS) * FILTERS * CHANNELS;
    EACH(turn, DW_TURNS) EACH(side, 2) {
        uint block = DW_BLOCK(turn), filter = block / DW_ACROSS * 16 + warp.lane / 4;
        uint channel = block % DW_ACROSS * 16 + side * 8 + warp.lane % 4 * 2;
        if (block >= DW_BLOCKS || channel >= CHANNELS) continue;
        __global float2 *to = (__global float2 *)(part + filter * CHANNELS + channel);
        to[0] = gradient[turn][side].xy;
        if (filter + 8 < FILTERS) to[4 * CHANNELS] = gradient[turn][side].zw;
    }
#if X_NORM
    add_items(sums, memory);
    if (ITEM < X_CHUNKS) EACH(i, 2) store_lanes(START(x_sums) + (2 * first + i) * CHANNELS + 8 * ITEM, sums[i]);
#endif
}
#endif
