// conv_wgmma: the forward pass or the input gradient, as a product of pixels by output channels.
//
// Reads    maps: the source, the weights, and the destination of each phase
// Writes   the destination, overwritten or added to
// Defines  BACKWARD, and one at most of these:
//          BIAS, in `extra`, with ACTIVATION
//          SUMS, written to `extra` for each part. Forward they are batch norm's moments. Backward
//          they are the sums of the batch norm before, which has `z`, `statistics` and ACTIVATION.
//          WARPGROUPS, each with BLOCKS blocks of 64 pixels by TILE_N output channels,
//          CHUNK of which make a swizzled tile
//          TURNS: 1 if two warpgroups take tiles in turn, each storing while the other multiplies
//          TILE_K source channels a step; STAGES steps in flight; STORES in flight for each warp
//          HALO: 0, or the number of steps in a tile, when all weights stay in shared memory
//          LOADERS: 1 warp, of which one item loads; or 4, which can give their registers away
// Launch   a multiple of `columns` groups, each of the warpgroups and the loaders. A group keeps
//          its output channels, and walks over pixels.
// Order    fixed: source channels, then taps
//
// With a stride, the input gradient has stride^2 phases. Each is a dense convolution with some of
// the taps, and writes every stride-th row and column.

#define WARPS (4 * WARPGROUPS)
#define TILE_BLOCKS (TURNS ? BLOCKS : WARPGROUPS * BLOCKS)
#define ROW_BYTES (2 * TILE_K)
#define CHUNKS (TILE_N / CHUNK)
#define BOX_BYTES ((HALO ? HALO_SIDE * HALO_SIDE : 64) * ROW_BYTES)
#define BLOCK_BYTES ROUND_UP(BOX_BYTES, 1024)
#define TAP_BYTES (TILE_N * ROW_BYTES)
#define STAGE_BYTES (TILE_BLOCKS * BLOCK_BYTES + (HALO ? 0 : ROUND_UP(TAP_BYTES, 1024)))
#define RESIDENT_BYTES ROUND_UP(HALO * 9 * TAP_BYTES, 1024)
#define STORE_BYTES (16 * 2 * CHUNK)

// The taps of one phase along one axis. Tap i is `tap + i * phases` of the window, and reads the
// source at `offset + i * step` from the pixel's own place.
typedef struct {
    int count, tap, offset, step;
} Taps;

INLINE Taps taps_of(Geometry g, int phase) {
    if (!BACKWARD) return (Taps){g.size, 0, -g.padding, g.dilation};
    if (g.stride == 1) return (Taps){g.size, 0, g.padding, -g.dilation};
    uint offset = (uint)(phase + g.padding) / g.stride, tap = phase + g.padding - offset * g.stride;
    return (Taps){(g.size - tap + g.stride - 1) / (uint)g.stride, tap, offset, -1};
}

// Weights lie as [filter][tap][channel], so their rows run along k forward and along n backward.
INLINE void load_weights(uint to, Map weights, int tap, int k, int n, uint full) {
    if (!BACKWARD) box_load(to, weights, (int4)(k, tap, n, 0), full);
#pragma unroll
    for (int c = 0; BACKWARD && c < CHUNKS; c++)
        box_load(to + c * TAP_BYTES / CHUNKS, weights, (int4)(n + c * CHUNK, tap, k, 0), full);
}

INLINE ulong weights_operand(uint address) {
    return BACKWARD ? operand(address, 2 * CHUNK, 16 * CHUNK, TAP_BYTES / CHUNKS)
                    : operand(address, ROW_BYTES, 8 * ROW_BYTES, 0);
}
#define WEIGHTS_K16_BYTES (BACKWARD ? 16 * 2 * CHUNK : 32)

// The index of a block's pixel in the destination, or -1 outside it.
INLINE int pixel_index(Geometry g, Blocks blocks, int3 origin, int pixel, int2 phase, int phases) {
    int3 at = origin + block_pixel(blocks, pixel);
    int3 whole = (int3)(BACKWARD ? (int2)(g.in_width, g.in_height) : (int2)(g.out_width, g.out_height), g.batch);
    at.xy = at.xy * phases + phase;
    return all(at < whole) ? (at.z * whole.y + at.y) * whole.x + at.x : -1;
}

// Of the words that a warp stores at once, lane l sums l, l + 32 and so on: two channels, of some rows.
#define WORDS (STORE_BYTES / 128)
#define ROW_WORDS (CHUNK / 2)

// The same words of z. Lane l has the index of row l % 16 in `pixel`.
INLINE void load_words(uint *words, __global const stored *channels, uint stride, int pixel) {
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        uint row = from_lane(max(pixel, 0), (32 * i + get_local_id(0) % 32) / ROW_WORDS);
        asm volatile("ld.global.b32 %0, [%1];" : "=r"(words[i]) : "l"(channels + row * stride));
    }
}

__kernel GROUP(32 * (WARPS + LOADERS), 1) void conv_wgmma(
    SLICE(const uchar, maps), SLICE(float, extra), Geometry g, Blocks blocks, uint2 options,
#if BACKWARD && SUMS
    CONST_TENSOR(z), SLICE(const float, statistics),
#endif
    INDIRECT(source), INDIRECT(weights), INDIRECT(destination)) {
    const uint columns = options.x, accumulate = options.y;
    ONLY_ON_SM_90A;
    SHARED(stages, STAGES * STAGE_BYTES + RESIDENT_BYTES + WARPS * STORES * STORE_BYTES + RING_BYTES);
    const uint resident = stages + STAGES * STAGE_BYTES, outgoing = resident + RESIDENT_BYTES;
    const Map source = START(maps), weights = source + MAP_BYTES, results = weights + MAP_BYTES;
    const uint warp = warp_index(), lane = get_local_id(0) % 32;
    if (get_local_id(0) < 3) map_prefetch(source + lane * MAP_BYTES);
    Ring ring = ring_init(outgoing + WARPS * STORES * STORE_BYTES, STAGES, TURNS ? 4 : WARPS);

    const uint part = get_group_id(0) / columns, parts = get_num_groups(0) / columns;
    const int n = (get_group_id(0) - part * columns) * TILE_N;
    const int depth = BACKWARD ? g.padded_filters : g.padded_channels;
    const int phases = BACKWARD && !HALO ? g.stride : 1, stride = BACKWARD ? 1 : g.stride;

    if (warp >= WARPS) {
        if (LOADERS == 4) registers_release(40);
        if (warp > WARPS || !elected()) return;
        if (HALO) barrier_expect(ring_spare(ring), HALO * 9 * TAP_BYTES);
        for (int i = 0; i < HALO * 9; i++)
            load_weights(resident + i * TAP_BYTES, weights, BACKWARD ? 8 - i % 9 : i % 9, i / 9 * TILE_K, n, ring_spare(ring));
        for (uint first = part * TILE_BLOCKS; first < blocks.count; first += parts * TILE_BLOCKS) {
            int3 origins[TILE_BLOCKS];
#pragma unroll
            for (int b = 0; b < TILE_BLOCKS; b++) origins[b] = block_origin(blocks, first + b) * (int3)(stride, stride, 1);
            for (int phase_y = 0; phase_y < phases; phase_y++)
            for (int phase_x = 0; phase_x < phases; phase_x++) {
                Taps ys = taps_of(g, phase_y), xs = taps_of(g, phase_x);
                if (HALO) xs = ys = (Taps){1, 0, BACKWARD ? g.padding - 2 : -g.padding, 0};
#pragma unroll 1
                for (int k = 0; k < depth; k += TILE_K)
#pragma unroll 1
                for (int y = 0; y < ys.count; y++)
#pragma unroll 1
                for (int x = 0; x < xs.count; x++) {
                    uint to = stages + ring.stage * STAGE_BYTES, full = ring_full(ring);
                    int3 shift = (int3)(xs.offset + x * xs.step, ys.offset + y * ys.step, 0);
                    int tap = (ys.tap + y * phases) * g.size + xs.tap + x * phases;
                    ring_acquire(ring, TILE_BLOCKS * BOX_BYTES + (HALO ? 0 : TAP_BYTES));
#pragma unroll
                    for (int b = 0; b < TILE_BLOCKS; b++) box_load(to + b * BLOCK_BYTES, source, (int4)(k, origins[b] + shift), full);
                    if (!HALO) load_weights(to + TILE_BLOCKS * BLOCK_BYTES, weights, tap, k, n, full);
                    ring_advance(&ring);
                }
            }
        }
        return;
    }

    if (LOADERS == 4) registers_claim(232);
    float d[BLOCKS][TILE_N / 2];
    const int width = BACKWARD ? g.padded_channels : g.padded_filters;
    float4 sums[CHUNKS]; // two kinds, of two channels each
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) sums[c] = 0.0f;
    uint count = 0, stores = 0, turn = 0;
    const uint warpgroup = warp / 4, own_block = TURNS ? 0 : warpgroup * BLOCKS, own_row = warp % 4 * 16;
    if (HALO) barrier_wait(ring_spare(ring), 0);

    for (uint first = part * TILE_BLOCKS; first < blocks.count; first += parts * TILE_BLOCKS)
    for (int phase_y = 0; phase_y < phases; phase_y++)
    for (int phase_x = 0; phase_x < phases; phase_x++) {
        const int taps = taps_of(g, phase_y).count * taps_of(g, phase_x).count;
        const int steps = HALO ? HALO : (depth + TILE_K - 1) / TILE_K * taps;
        if (TURNS && turn++ % 2 != warpgroup) {
            ring_skip(&ring, steps);
            continue;
        }
        int3 origins[BLOCKS];
        int pixels[BLOCKS];
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            origins[i] = block_origin(blocks, first + own_block + i);
            pixels[i] = pixel_index(g, blocks, origins[i], own_row + lane % 16, (int2)(phase_x, phase_y), phases);
#if BACKWARD && SUMS
#pragma unroll
            for (int c = 0; c < CHUNKS; c += 2)
                cache_line(AT(z, max(pixels[i], 0), min(n + (c + (int)lane / 16 % CHUNKS) * CHUNK, width - 2)));
#endif
        }
        if (TURNS && turn > 1) turn_wait(warpgroup);
        uint previous = 0;
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            uint stage = stages + ring.stage * STAGE_BYTES;
            ulong a = operand(stage + own_block * BLOCK_BYTES, ROW_BYTES, (HALO ? HALO_SIDE : 8) * ROW_BYTES, 0);
            ulong b = weights_operand(HALO ? resident + step * 9 * TAP_BYTES : stage + TILE_BLOCKS * BLOCK_BYTES);
            barrier_wait(ring_full(ring), ring.parity);
            multiplies_begin();
#pragma unroll
            for (int tap = 0; tap < (HALO ? 9 : 1); tap++)
#pragma unroll
            for (int k = 0; k < TILE_K / 16; k++)
#pragma unroll
            for (int i = 0; i < BLOCKS; i++) {
                uint rows = i * BLOCK_BYTES + (tap / 3 * HALO_SIDE + tap % 3) * ROW_BYTES + 32 * k;
                multiply(d[i], a + rows / 16, b + (tap * TAP_BYTES + k * WEIGHTS_K16_BYTES) / 16, step | tap | k);
            }
            multiplies_commit();
            multiplies_wait(1);
            if (step > 0) ring_release(previous);
            previous = ring_empty(ring);
            ring_advance(&ring);
        }
        const bool last = first + parts * TILE_BLOCKS >= blocks.count && min(phase_y, phase_x) == phases - 1;
        if (TURNS && !last) turn_give(1 - warpgroup);
        multiplies_wait(0);
        ring_release(previous);

        // Each warp sends its 16 pixels out through buffers of its own, a chunk at a time.
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            accumulators_ready(d[i]);
            const uint inside = SUMS ? lanes_where(pixels[i] >= 0) : ~0u;
            const bool upper = !SUMS || inside >> lane / 4 & 1, lower = !SUMS || inside >> (lane / 4 + 8) & 1;
            count += popcount(inside) / 2;
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) {
                const uint buffer = outgoing + (warp * STORES + stores++ % STORES) * STORE_BYTES;
#if BACKWARD && SUMS
                const int channel = min(n + c * CHUNK + (int)lane % ROW_WORDS * 2, width - 2);
                uint z[WORDS];
                load_words(z, START(z) + channel, z_stride, pixels[i]);
                __global const float2 *own = (__global const float2 *)(START(statistics) + channel);
                const float2 mean = own[0], gain = own[width / 2], bias = own[width];
#endif
                if (elected()) box_stores_wait(STORES - 1);
                sync_warp();
#pragma unroll
                for (int j = 0; j < CHUNK; j += 16) {
                    const float *from = d[i] + (c * CHUNK + j) / 2;
                    float8 v = (float8)(from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]);
#if BIAS
                    int4 filters = n + c * CHUNK + j + (int)lane % 4 * 2 + (int4)(0, 1, 8, 9);
                    __global const float2 *bias = (__global const float2 *)START(extra);
                    float4 add = (float4)(bias[min(filters.x, g.padded_filters - 2) / 2], bias[min(filters.z, g.padded_filters - 2) / 2]);
                    v += (float8)(add.xyxy, add.zwzw);
                    v = ACTIVATE(v);
                    if (ACTIVATE(0.0f) != 0.0f) v = (int8)(filters.xyxy, filters.zwzw) < g.filters ? v : 0.0f;
#endif
                    uint4 packed = (uint4)(upper ? pack_bf16(v.s0, v.s1) : 0, lower ? pack_bf16(v.s2, v.s3) : 0,
                                           upper ? pack_bf16(v.s4, v.s5) : 0, lower ? pack_bf16(v.s6, v.s7) : 0);
                    store_matrices(buffer + swizzled(lane % 16 * 2 * CHUNK + 2 * j + lane / 16 * 16, 2 * CHUNK), packed);
                }
                fence_for_copies();
                sync_warp();
                Map result = results + (phase_y * phases + phase_x) * MAP_BYTES;
                int4 at = (int4)(n + c * CHUNK, origins[i] + block_pixel(blocks, own_row));
                if (elected()) box_store(buffer, result, at, BACKWARD && accumulate);
#pragma unroll
                for (int word = 0; SUMS && word < WORDS; word++) {
                    float2 v = unpack_bf16(shared_load(buffer + swizzled(128 * word + 4 * lane, 2 * CHUNK))), factor = v;
#if BACKWARD && SUMS
                    factor = unpack_bf16(z[word]) - mean;
                    const float2 normalised = fma(factor, gain, bias);
                    v *= SLOPE(normalised);
#endif
                    sums[c] += (float4)(v, v * factor);
                }
                if (SUMS) compute_now(&sums[c]);
            }
        }
    }
    if (elected()) box_stores_wait(0);

#if SUMS
    // The stages are free now, and take each warp's count and each lane's sums.
    const uint shares = stages + 4 * WARPS;
    sync_some(32 * WARPS);
    if (lane == 0) shared_store(stages + 4 * warp, count);
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint at = shares + 16 * (c * 32 * WARPS + get_local_id(0));
        shared_store(at, as_uint(sums[c].x)), shared_store(at + 4, as_uint(sums[c].y));
        shared_store(at + 8, as_uint(sums[c].z)), shared_store(at + 12, as_uint(sums[c].w));
    }
    sync_some(32 * WARPS);
    for (int column = get_local_id(0); column < TILE_N && n + column < width; column += 32 * WARPS) {
        float rows = 0.0f, sum = 0.0f, products = 0.0f;
#pragma unroll
        for (int other = 0; other < WARPS; other++) rows += shared_load(stages + 4 * other);
#pragma unroll
        for (int item = 0; item < 32 * WARPS; item += CHUNK / 2) {
            uint at = shares + 16 * (column / CHUNK * 32 * WARPS + item + column % CHUNK / 2) + column % 2 * 4;
            sum += as_float(shared_load(at)), products += as_float(shared_load(at + 8));
        }
        __global float *to = START(extra) + part * (BACKWARD ? 2 : 3) * width + n + column;
        if (BACKWARD) to[0] = sum, to[width] = products;
        else to[0] = rows, to[width] = sum / rows, to[2 * width] = fmax(products - sum * sum / rows, 0.0f);
    }
#endif
}
