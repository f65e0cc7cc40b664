// conv_chain: consecutive small convolutions of an inference in one launch.
//
// Reads    table: two counters, a Link for each layer, and then two maps for each: source, weights
// Writes   what the links point to
// Defines  ACTIVATION, for the links that have one; MOST_LINKS; TILE_N = CHUNK = 32
// Launch   any number of groups, each of one warpgroup and a loading warp
// Order    fixed: source channels, then taps
//
// A tile is 8x8 pixels by 32 filters, and tiles are numbered through all layers. A group draws a
// number, fetches the tile's weights, and waits until the layers before are done. Those tiles were
// drawn earlier, by groups that are running, so no group waits for one that has not started.

// Written by `link` in src/ops/conv/wgmma/chain.rs, which has its size too. `chain_link` fills in the addresses.
typedef struct {
    ulong bias, y, other;
    Geometry g;
    Blocks blocks;
    uint first_tile, end_tile, row_bytes, halo, activates;
    uint y_stride, y_spread; // each pixel goes to a square of this side, which may be 0
    uint other_stride, pools, adds;
    uint unused;
} Link;

#define LINKS_AT 256
#define MAPS_AT (LINKS_AT + MOST_LINKS * sizeof(Link))

__kernel void chain_link(SLICE(uchar, table), uint index, Link link, SLICE(const float, bias), SLICE(stored, y),
                         SLICE(stored, other)) {
    link.bias = (ulong)START(bias), link.y = (ulong)START(y), link.other = (ulong)START(other);
    ((__global Link *)(START(table) + LINKS_AT))[index] = link;
}

// A stage holds a block with its halo and nine taps' weights, or else up to four units: a block,
// and one tap's weights.
#define STAGES 4
#define UNITS 4
#define STAGE_BYTES (49 << 10)
#define WEIGHTS_AT(halo) ((halo) ? 13 << 10 : UNITS * 64 * 128)

INLINE uint unit_taps(const Link *link) { return link->halo ? 1 : link->g.size * link->g.size; }

INLINE uint unit_count(const Link *link) {
    return (2 * link->g.padded_channels + link->row_bytes - 1) / link->row_bytes * unit_taps(link);
}

// A tile's first pixel, and in `w` its first filter.
INLINE int4 tile_origin(const Link *link, uint tile) {
    uint column = (tile - link->first_tile) / link->blocks.count;
    return (int4)(block_origin(link->blocks, tile - link->first_tile - column * link->blocks.count), column * TILE_N);
}

// Walks over a tile's units, and loads their weights or their pixels.
typedef struct {
    Ring ring;
    uint left;
    int channel, tap, x, y;
} Cursor;

INLINE void load_stage(Cursor *at, const Link *link, Map maps, int4 origin, uint stages, bool weights) {
    const uint count = link->halo ? 1 : min(at->left, (uint)UNITS), full = ring_full(at->ring);
    uint to = stages + at->ring.stage * STAGE_BYTES + (weights ? WEIGHTS_AT(link->halo) : 0);
    if (weights) ring_acquire(at->ring, count * link->row_bytes * (link->halo ? HALO_SIDE * HALO_SIDE + 9 * TILE_N : 64 + TILE_N));
    ROLLED for (uint unit = 0; unit < count; unit++, to += (weights ? TILE_N : 64) * link->row_bytes) {
        const int2 corner = origin.xy * link->g.stride + (int2)(at->x, at->y) * link->g.dilation - link->g.padding;
        if (weights) box_load(to, maps + MAP_BYTES, (int4)(at->channel, origin.w, at->tap, 0), full);
        else box_load(to, maps, (int4)(at->channel, corner, origin.z), full);
        if (++at->x == link->g.size) at->x = 0, at->y++;
        if (++at->tap == unit_taps(link)) at->tap = at->x = at->y = 0, at->channel += link->row_bytes / 2;
    }
    at->left -= count;
    ring_advance(&at->ring);
}

// `row_bytes` and `halo` are constants: a branch among the multiplies would make each wait for the last.
INLINE void multiply_tile(float *d, Ring *ring, uint stages, uint units, uint row_bytes, bool halo) {
    uint previous = 0;
    accumulators_ready(d);
    ROLLED for (uint unit = 0; unit < units; unit++) {
        const uint stage = stages + ring->stage * STAGE_BYTES, place = halo ? 0 : unit % UNITS;
        const ulong a = operand(stage + place * 64 * row_bytes, row_bytes, (halo ? HALO_SIDE : 8) * row_bytes, 0);
        const ulong b = operand(stage + WEIGHTS_AT(halo) + place * TILE_N * row_bytes, row_bytes, 8 * row_bytes, 0);
        barrier_wait(ring_full(*ring), ring->parity);
        multiplies_begin();
        EACH(tap, halo ? 9 : 1) EACH(k, row_bytes / 32)
            multiply(d, a + (tap / 3 * HALO_SIDE + tap % 3) * row_bytes / 16 + 2 * k, b + tap * TILE_N * row_bytes / 16 + 2 * k, 1);
        multiplies_commit();
        multiplies_wait(1);
        if (place == 0 && unit > 0) ring_release(previous);
        previous = ring_empty(*ring);
        if (halo || place == UNITS - 1 || unit == units - 1) ring_advance(ring);
    }
    multiplies_wait(0);
    ring_release(previous);
    accumulators_ready(d);
}

__kernel GROUP(160, 1) void conv_chain(SLICE(uchar, table), uint link_count, uint tiles) {
    ONLY_ON_SM_90A;
    SHARED(stages, STAGES * STAGE_BYTES + 4 * STORE_BYTES + 3 * RING_BYTES);
    __local Link links[MOST_LINKS];
    const uint outgoing = stages + STAGES * STAGE_BYTES, drawn = outgoing + 4 * STORE_BYTES;
    const uint warp = warp_index(), lane = get_local_id(0) % 32, last_draw = tiles + get_num_groups(0) - 1;
    __global uint *draws = (__global uint *)START(table), *done = draws + 32;
    uint tile = get_local_id(0) == 128 ? draw_number(draws, last_draw) : 0, index = 0;
    for (uint i = get_local_id(0); i < link_count * sizeof(Link) / 16; i += 160)
        ((__local uint4 *)links)[i] = ((__global const uint4 *)(START(table) + LINKS_AT))[i];
    const Map first_map = (Map)(START(table) + MAPS_AT);
    for (uint i = get_local_id(0); i < 2 * link_count && warp < 4; i += 128) map_acquire(first_map + i * MAP_BYTES);
    // The second ring passes each tile's number and link from the loader to the warpgroup.
    Ring ring = ring_init(drawn + RING_BYTES, STAGES, 4), numbers = ring_init(drawn + 2 * RING_BYTES, STAGES, 4);

    if (warp == 4) {
        tile = from_lane(tile, 0);
        if (!elected()) return;
        for (uint seen_done = 0;; tile = draw_number(draws, last_draw)) {
            while (index < link_count && tile >= links[index].end_tile) index++;
            barrier_wait(ring_empty(numbers), numbers.parity ^ 1);
            shared_store(drawn + 8 * numbers.stage, tile), shared_store(drawn + 8 * numbers.stage + 4, index);
            barrier_expect(ring_full(numbers), 0);
            ring_advance(&numbers);
            if (index == link_count) break;

            const Link link = links[index];
            const Map maps = first_map + 2 * index * MAP_BYTES;
            const int4 origin = tile_origin(&link, tile);
            Cursor weights = {ring, unit_count(&link)}, pixels = weights;
            map_prefetch(maps);
            if (seen_done < link.first_tile) {
                ROLLED for (int i = 0; i < STAGES && weights.left; i++) load_stage(&weights, &link, maps, origin, stages, true);
                seen_done = await_count(done, link.first_tile);
            }
            while (pixels.left) {
                if (weights.left == pixels.left) load_stage(&weights, &link, maps, origin, stages, true);
                load_stage(&pixels, &link, maps, origin, stages, false);
            }
            ring = pixels.ring;
        }
        // Every loader has stopped waiting, and the last layer's tiles are not counted.
        if (tile == last_draw) *done = 0;
        return;
    }

    const uint buffer = outgoing + warp * STORE_BYTES;
    for (uint finished = 0;;) {
        barrier_wait(ring_full(numbers), numbers.parity);
        const uint before = index;
        tile = shared_load(drawn + 8 * numbers.stage), index = from_lane(shared_load(drawn + 8 * numbers.stage + 4), 0);
        ring_release(ring_empty(numbers));
        ring_advance(&numbers);
        if (index != before && finished && before + 1 < link_count) {
            sync_some(128);
            if (get_local_id(0) == 0) add_to_count(done, finished);
        }
        if (index == link_count) return;
        finished = index == before ? finished + 1 : 1;

        const Link link = links[index];
        const int4 origin = tile_origin(&link, tile);
        const int3 whole = (int3)(link.g.out_width, link.g.out_height, link.g.batch);
        const uint units = from_lane(unit_count(&link), 0), form = from_lane(link.row_bytes + link.halo, 0);
        float d[TILE_N / 2];
        start_from_bias(d, (__global const float *)link.bias, origin.w, link.g.padded_filters);
        if (form == 129) multiply_tile(d, &ring, stages, units, 128, true);
        else if (form == 128) multiply_tile(d, &ring, stages, units, 128, false);
        else if (form == 65) multiply_tile(d, &ring, stages, units, 64, true);
        else multiply_tile(d, &ring, stages, units, 64, false);

        sync_warp();
#pragma unroll
        for (int j = 0; j < CHUNK; j += 16) {
            const float8 v = sixteen_columns(d, j);
            put_columns(buffer, j, link.activates ? activated(v, origin.w + j, link.g.filters) : v, ~0u);
        }
        sync_warp();
        __global stored *y = (__global stored *)link.y, *other = (__global stored *)link.other;
        const int3 first = origin.xyz + (int3)(0, 2 * warp, 0);
        if (link.pools) pool_chunk(buffer, link.blocks, first, whole, origin.w, link.g.padded_filters, other, link.other_stride);
        const int channel = origin.w + lane % 4 * 8, spread = link.y_spread;
        EACH(row, 2) {
            const int3 at = first + (int3)(lane / 4, row, 0);
            const int pixel = pixel_index(at, whole);
            if (pixel < 0 || channel >= link.g.padded_filters) continue;
            uint4 v = shared_load4(buffer + swizzled(512 * row + 16 * lane, 2 * CHUNK));
            if (link.adds) {
                const uint4 w = load_fresh4(other + pixel * link.other_stride + channel);
                v = (uint4)(sum_bf16(v.x, w.x), sum_bf16(v.y, w.y), sum_bf16(v.z, w.z), sum_bf16(v.w, w.w));
            }
            const int corner = ((at.z * whole.y + at.y) * spread * whole.x + at.x) * spread;
            ROLLED for (int down = 0; down < spread; down++)
            ROLLED for (int across = 0; across < spread; across++)
                *(__global uint4 *)(y + (corner + down * spread * whole.x + across) * link.y_stride + channel) = v;
        }
    }
}
