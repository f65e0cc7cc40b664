// conv_wgmma: the forward pass or the input gradient, as a product of pixels by output channels.
//
// Reads    maps: the source, the weights, and the destinations, one for each phase or else all alike
// Writes   the destinations, overwritten or added to
// Defines  BACKWARD, and one at most of these:
//          BIAS, in `extra`, with ACTIVATION. With POOL, `other` gets the 2x2 maxima.
//          SUMS, written to `extra` for each part. Forward they are batch norm's moments. Backward
//          they are the sums of the batch norm before: `other` is its z, and it has `statistics`
//          and ACTIVATION.
//          WARPGROUPS, each with BLOCKS blocks of 64 pixels by TILE_N output channels,
//          CHUNK of which make a swizzled tile
//          TURNS: 1 if two warpgroups take tiles in turn, each storing while the other multiplies
//          TILE_K source channels a step; STAGES steps in flight; STORES in flight for each warp
//          HALO: 1 if a step has all nine taps. RESIDENT: 0, or with a halo the number of steps in
//          a tile, when their weights stay in shared memory
//          LOADERS: 1 warp, of which one item loads; or 4, which can give their registers away
//          SCHEDULED: `schedule` holds a counter, a signal for each warp, and the entries of pieces.cl
// Launch   a multiple of `columns` groups, each of the warpgroups and the loaders. A group keeps
//          its output channels, and walks over pixels.
// Order    fixed: source channels, then taps
// Edges    with several groups of channels, `g` has the source channels of one, and no tile spans two
//
// A schedule can split a tile between two parts. The earlier part stores its share before anything
// else, and signals. The later part adds the rest after everything else, so it hardly ever waits.
// Groups draw their numbers as they start, so none waits for one that has not started.
// Forward, it reads the share from `other`, as moments are those of the total.

#define WARPS (4 * WARPGROUPS)
#define ROW_BYTES (2 * TILE_K)
#define CHUNKS (TILE_N / CHUNK)
#define STEP_TAPS (HALO ? 9 : 1)
#define BOX_BYTES ((HALO ? HALO_SIDE * HALO_SIDE : 64) * ROW_BYTES)
#define BLOCK_BYTES ROUND_UP(BOX_BYTES, 1024)
#define TAP_BYTES (TILE_N * ROW_BYTES)
#define WEIGHTS_BYTES (STEP_TAPS * TAP_BYTES)
#define STAGE_BYTES (TILE_BLOCKS * BLOCK_BYTES + (RESIDENT ? 0 : ROUND_UP(WEIGHTS_BYTES, 1024)))
#define RESIDENT_BYTES ROUND_UP(RESIDENT * WEIGHTS_BYTES, 1024)
#define TILE_WARPS (TURNS ? 4 : WARPS)
#define NORM_SUMS (BACKWARD && SUMS)
#define READS_SHARE (SCHEDULED && SUMS && !BACKWARD)

// A row of the weights holds channels, so it runs along k forward and along n backward.
INLINE void load_weights(uint to, Map weights, int tap, int k, int n, uint full) {
    if (!BACKWARD) box_load(to, weights, (int4)(k, n, tap, 0), full);
#pragma unroll
    for (int c = 0; BACKWARD && c < CHUNKS; c++)
        box_load(to + c * TAP_BYTES / CHUNKS, weights, (int4)(n + c * CHUNK, k, tap, 0), full);
}

INLINE ulong weights_operand(uint address) {
    return BACKWARD ? operand(address, 2 * CHUNK, 16 * CHUNK, TAP_BYTES / CHUNKS)
                    : operand(address, ROW_BYTES, 8 * ROW_BYTES, 0);
}
#define WEIGHTS_K16_BYTES (BACKWARD ? 16 * 2 * CHUNK : 32)

__kernel GROUP(32 * (WARPS + LOADERS), 1) void conv_wgmma(
    Maps maps,
#if BIAS || SUMS
    SLICE(float, extra),
#endif
#if SCHEDULED
    SLICE(uint, schedule),
#endif
#if NORM_SUMS || READS_SHARE || POOL
    TENSOR(other),
#endif
#if NORM_SUMS
    SLICE(const float, statistics),
#endif
    Geometry g, Blocks blocks, uint columns, uint parts, uint accumulate) {
    ONLY_ON_SM_90A;
    SHARED(stages, STAGES * STAGE_BYTES + RESIDENT_BYTES + WARPS * STORES * STORE_BYTES + RING_BYTES);
    const uint resident = stages + STAGES * STAGE_BYTES, outgoing = resident + RESIDENT_BYTES;
    FIRST_MAP(source, conv_wgmma);
    const Map weights = source + MAP_BYTES, results = weights + MAP_BYTES;
    const uint warp = warp_index(), lane = get_local_id(0) % 32;
    if (get_local_id(0) < MAP_COUNT) map_prefetch(source + get_local_id(0) * MAP_BYTES);
    const uint barriers = outgoing + WARPS * STORES * STORE_BYTES, drawn = barriers + RING_BYTES - 4;
#if SCHEDULED
    if (get_local_id(0) == 32) shared_store(drawn, draw_number(START(schedule), columns * parts - 1));
#endif
    Ring ring = ring_init(barriers, STAGES, TILE_WARPS);
    const uint group = SCHEDULED ? from_lane(shared_load(drawn), 0) : get_group_id(0), part = group / columns;
    const int n = (group - part * columns) * TILE_N, phases = phase_count(g);
#if SCHEDULED
    __global uint *signal = START(schedule) + (1 + group) * SIGNALS + warp % TILE_WARPS;
    __global const Entry *entries = (__global const Entry *)(START(schedule) + (1 + columns * parts) * SIGNALS);
#else
    __global uint *signal = 0;
    __global const Entry *entries = 0;
#endif
    const int width = BACKWARD ? g.padded_channels : g.padded_filters;

    if (warp >= WARPS) {
        if (LOADERS == 4) registers_release(40);
        if (warp > WARPS || !elected()) return;
        const int stride = BACKWARD ? 1 : g.stride;
        // The source channels and the output channels of earlier groups.
        int2 before = 0;
        if (g.groups > 1) before = n * g.groups / width * (int2)(source_channels(g), width / g.groups);
        for (uint index = 0, is_last = false; !is_last; index++) {
            const Piece piece = piece_at(g, blocks, entries, part, parts, index);
            is_last = piece.is_last;
            const Taps xs = piece.xs, ys = piece.ys;
            const bool has_weights = !RESIDENT || index == 0;
            int3 origins[TILE_BLOCKS];
            EACH(b, TILE_BLOCKS) origins[b] = block_origin(blocks, piece_block(piece, b)) * (int3)(stride, stride, 1);
            ROLLED for (int k = piece.first_channel; k < piece.end_channel; k += TILE_K)
            ROLLED for (int y = 0; y < ys.count; y++)
            ROLLED for (int x = 0; x < xs.count; x++) {
                uint to = stages + ring.stage * STAGE_BYTES, full = ring_full(ring);
                int3 shift = (int3)(xs.offset + x * xs.step, ys.offset + y * ys.step, 0);
                int tap = (ys.tap + y * phases) * g.size + xs.tap + x * phases;
                ring_acquire(ring, TILE_BLOCKS * BOX_BYTES + (has_weights ? WEIGHTS_BYTES : 0));
                EACH(b, TILE_BLOCKS) box_load(to + b * BLOCK_BYTES, source, (int4)(before.x + k, origins[b] + shift), full);
                to = RESIDENT ? resident + k / TILE_K * WEIGHTS_BYTES : to + TILE_BLOCKS * BLOCK_BYTES;
                EACH(i, STEP_TAPS)
                    if (has_weights) load_weights(to + i * TAP_BYTES, weights, !HALO ? tap : BACKWARD ? 8 - i : i,
                                                  BACKWARD ? before.x + k : k, BACKWARD ? n - before.y : n, full);
                ring_advance(&ring);
            }
        }
        return;
    }

    if (LOADERS == 4) registers_claim(232);
    float d[BLOCKS][TILE_N / 2];
    const int3 whole = (int3)(BACKWARD ? (int2)(g.in_width, g.in_height) : (int2)(g.out_width, g.out_height), g.batch);
    float4 sums[CHUNKS]; // two kinds, of two channels each
    EACH(c, CHUNKS) sums[c] = 0.0f;
    uint count = 0, stores = 0;
    const uint warpgroup = warp / 4, own_block = TURNS ? 0 : warpgroup * OWN_BLOCKS, own_row = warp % 4 * 16;
#define OWN_CHANNEL(c) min(n + (c) * CHUNK + (int)lane % ROW_WORDS * 2, width - 2)

    for (uint index = 0, is_last = false; !is_last; index++) {
        const Piece piece = piece_at(g, blocks, entries, part, parts, index);
        is_last = piece.is_last;
        const int steps = RESIDENT ? RESIDENT : piece_steps(piece);
        if (TURNS && index % 2 != warpgroup) {
            ring_skip(&ring, steps);
            continue;
        }
        const bool takes_share = SCHEDULED && piece.first_channel > 0;
        const bool gives_share = SCHEDULED && piece.end_channel < source_channels(g);
        int3 origins[BLOCKS];
        int pixels[BLOCKS];
        EACH(i, BLOCKS) {
            origins[i] = block_origin(blocks, SCHEDULED ? piece_block(piece, own_block + i) : piece.blocks.x + own_block + i % OWN_BLOCKS);
            int3 at = origins[i] + block_pixel(blocks, own_row + lane % 16);
            pixels[i] = pixel_index((int3)(PHASED ? at.xy * 2 + (int2)(i % 2, i / 2) : at.xy * phases + piece.phase, at.z), whole);
#if NORM_SUMS
#pragma unroll
            for (int c = 0; c < CHUNKS; c += 2)
                cache_line(AT(other, max(pixels[i], 0), min(n + (c + (int)lane / 16 % CHUNKS) * CHUNK, width - 2)));
#endif
#if BIAS
            start_from_bias(d[i], START(extra), n, width);
            accumulators_ready(d[i]);
#endif
        }
        // The words of z are loaded a chunk ahead.
        uint words[BLOCKS * CHUNKS][WORDS];
#define LOAD_WORDS(at) load_words(words[at], START(other) + OWN_CHANNEL((at) % CHUNKS), other_stride, pixels[(at) / CHUNKS])
#if NORM_SUMS
        LOAD_WORDS(0);
#endif
        if (TURNS && index > 0) turn_wait(warpgroup);
        uint previous = 0;
        ROLLED for (int step = 0; step < steps; step++) {
            uint stage = stages + ring.stage * STAGE_BYTES;
            ulong a = operand(stage + own_block * BLOCK_BYTES, ROW_BYTES, (HALO ? HALO_SIDE : 8) * ROW_BYTES, 0);
            ulong b = weights_operand(RESIDENT ? resident + step * WEIGHTS_BYTES : stage + TILE_BLOCKS * BLOCK_BYTES);
            barrier_wait(ring_full(ring), ring.parity);
            multiplies_begin();
            EACH(tap, STEP_TAPS) EACH(k, TILE_K / 16) EACH(i, OWN_BLOCKS) {
                // At stride 2 an even place has the middle tap, and an odd one has the outer two.
                const int x = tap % 3, y = tap / 3, phase = 2 * (y != 1) + (x != 1);
                const int shift = PHASED ? y / 2 * HALO_SIDE + x / 2 : y * HALO_SIDE + x;
                multiply(d[PHASED ? phase : i], a + (i * BLOCK_BYTES + shift * ROW_BYTES + 32 * k) / 16,
                         b + (tap * TAP_BYTES + k * WEIGHTS_K16_BYTES) / 16, BIAS | step | shift | k);
            }
            multiplies_commit();
            multiplies_wait(1);
            if (step > 0) ring_release(previous);
            previous = ring_empty(ring);
            ring_advance(&ring);
        }
        if (TURNS && !is_last) turn_give(1 - warpgroup);
        multiplies_wait(0);
        ring_release(previous);
        if (takes_share) {
            await_count(signal - columns * SIGNALS, 1);
            sync_warp();
            if (elected()) *(signal - columns * SIGNALS) = 0;
        }

        // Each warp sends its 16 pixels out through buffers of its own, a chunk at a time.
        EACH(i, BLOCKS) {
            accumulators_ready(d[i]);
            const uint inside = SUMS ? lanes_where(pixels[i] >= 0) : ~0u;
            if (!gives_share) count += popcount(inside) / 2;
            EACH(c, CHUNKS) {
                const uint buffer = outgoing + (warp * STORES + stores++ % STORES) * STORE_BYTES;
                const int chunk = i * CHUNKS + c;
#if NORM_SUMS
                __global const float2 *own = (__global const float2 *)(START(statistics) + OWN_CHANNEL(c));
                const float2 mean = own[0], gain = own[width / 2], bias = own[width];
#endif
                if (elected()) box_stores_wait(STORES - 1);
                sync_warp();
#pragma unroll
                for (int j = 0; j < CHUNK; j += 16) {
                    const float8 v = sixteen_columns(d[i], c * CHUNK + j);
                    put_columns(buffer, j, BIAS ? activated(v, n + c * CHUNK + j, g.filters) : v, inside);
                }
#if NORM_SUMS
                if (chunk + 1 < BLOCKS * CHUNKS) LOAD_WORDS(chunk + 1);
#elif READS_SHARE
                if (takes_share) LOAD_WORDS(chunk), sync_warp(), add_words(buffer, words[chunk], inside);
#endif
                fence_for_copies();
                sync_warp();
                const int4 at = (int4)(n + c * CHUNK, origins[i] + block_pixel(blocks, own_row));
                const Map result = results + (PHASED ? i : piece.phase.y * phases + piece.phase.x) * MAP_BYTES;
                if (elected())
                    ROLLED for (int copy = 0; copy < (BIAS ? MAP_COUNT - 2 : 1); copy++)
                        box_store(buffer, result + copy * MAP_BYTES, at, BACKWARD && accumulate || !READS_SHARE && takes_share);
#if POOL
                pool_chunk(buffer, blocks, at.yzw, whole, at.x, width, START(other), other_stride);
#endif
                // The backward sums are linear, so each share adds its own.
                if (!SUMS || READS_SHARE && gives_share) continue;
                EACH(word, WORDS) {
                    float2 v = unpack_bf16(shared_load(word_at(buffer, word))), factor = v;
#if NORM_SUMS
                    factor = unpack_bf16(words[chunk][word]) - mean;
                    const float2 normalised = fma(factor, gain, bias);
                    v *= SLOPE(normalised);
#endif
                    sums[c] += (float4)(v, v * factor);
                }
                compute_now(&sums[c]);
            }
        }
        if (gives_share && elected()) box_stores_finish(), add_to_count(signal, 1);
    }
    if (elected()) box_stores_wait(0);

#if SUMS
    // The stages are free now, and take each warp's count and each lane's sums.
    const uint shares = stages + 4 * WARPS;
    sync_some(32 * WARPS);
    if (lane == 0) shared_store(stages + 4 * warp, count);
    EACH(c, CHUNKS) {
        uint at = shares + 16 * (c * 32 * WARPS + get_local_id(0));
        shared_store(at, as_uint(sums[c].x)), shared_store(at + 4, as_uint(sums[c].y));
        shared_store(at + 8, as_uint(sums[c].z)), shared_store(at + 12, as_uint(sums[c].w));
    }
    sync_some(32 * WARPS);
    for (int column = get_local_id(0); column < TILE_N && n + column < width; column += 32 * WARPS) {
        float rows = 0.0f, sum = 0.0f, products = 0.0f;
        EACH(other, WARPS) rows += shared_load(stages + 4 * other);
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
