// conv_wgmma_weight_gradient: a product of filters by (tap, channel), summed over pixels.
//
// Reads    maps: the input, and the output's δ
// Writes   sums[parts][padded filters][taps][padded channels], overwritten or added to as the clock says
// Defines  TILE_N columns, in chunks of CHUNK channels of one tap; STAGES blocks in flight
//          WARPGROUPS, which take 64 filters each or, with HALO, one row each of a 3x3 window
// Launch   [filter tiles, column tiles, parts] groups, each of the warpgroups and one loading warp.
//          Neighbours then load the same input, the larger operand, which is up to an eighth faster.
// Order    fixed: a part takes every parts-th block of pixels
// Edges    with several groups of channels, `g` has the input channels of one, and no tile spans two

#define WARPS (4 * WARPGROUPS)
#define CHUNKS (TILE_N / CHUNK)
#define ROW_BYTES (2 * CHUNK)
#define FILTER_BOXES (HALO ? 1 : WARPGROUPS)
#define FILTER_BYTES (64 * 128)
#define INPUT_BYTES ((HALO ? HALO_SIDE * HALO_SIDE : 64 * CHUNKS) * ROW_BYTES)
#define STAGE_BYTES (FILTER_BOXES * FILTER_BYTES + ROUND_UP(INPUT_BYTES, 1024))
#define GROUP_BYTES ((HALO ? HALO_SIDE : 8) * ROW_BYTES)

// The first channel and the tap of one of this group's chunks. Past the last, the tap is too large.
INLINE int2 chunk_place(Geometry g, uint warpgroup, uint chunk) {
    if (HALO) return (int2)(get_group_id(1) * CHUNK, 3 * warpgroup + chunk);
    uint index = get_group_id(1) * CHUNKS + chunk, per_tap = (g.padded_channels + CHUNK - 1) / CHUNK;
    return (int2)(index % per_tap * CHUNK, index / per_tap);
}

__kernel GROUP(32 * WARPS + 32, 1) void conv_wgmma_weight_gradient(
    Maps maps, SLICE(float, sums), Geometry g, Blocks blocks, Clock clock) {
    ONLY_ON_SM_90A;
    SHARED(stages, STAGES * STAGE_BYTES + RING_BYTES);
    FIRST_MAP(input, conv_wgmma_weight_gradient);
    const Map delta = input + MAP_BYTES;
    const uint warp = warp_index(), lane = get_local_id(0) % 32;
    if (get_local_id(0) < 2) map_prefetch(input + lane * MAP_BYTES);
    Ring ring = ring_init(stages + STAGES * STAGE_BYTES, STAGES, WARPS);
    const uint part = get_group_id(2), parts = get_num_groups(2);
    const int first_filter = get_group_id(0) * 64 * FILTER_BOXES, taps = g.size * g.size;

    if (warp == WARPS) {
        if (!elected()) return;
        const int before = g.groups > 1 ? first_filter * g.groups / g.padded_filters * g.padded_channels : 0;
        int4 shifts[CHUNKS];
        EACH(c, CHUNKS) {
            int2 place = chunk_place(g, 0, c), tap = (int2)(place.y % g.size, place.y / g.size);
            shifts[c] = (int4)(place.y < taps ? before + place.x : g.groups * g.padded_channels, tap * g.dilation - g.padding, 0);
        }
        ROLLED for (uint block = part; block < blocks.count; block += parts) {
            uint to = stages + ring.stage * STAGE_BYTES, full = ring_full(ring);
            int3 origin = block_origin(blocks, block);
            int4 corner = (int4)(0, origin.xy * g.stride, origin.z);
            ring_acquire(ring, FILTER_BOXES * FILTER_BYTES + INPUT_BYTES);
            EACH(f, FILTER_BOXES) box_load(to + f * FILTER_BYTES, delta, (int4)(first_filter + 64 * f, origin), full);
            EACH(c, HALO ? 1 : CHUNKS)
                box_load(to + FILTER_BOXES * FILTER_BYTES + c * 64 * ROW_BYTES, input, corner + shifts[c], full);
            ring_advance(&ring);
        }
        return;
    }

    float d[TILE_N / 2];
    const uint own_filters = HALO ? 0 : warp / 4, own_row = HALO ? warp / 4 : 0;
    uint previous = 0;
    ROLLED for (uint block = part; block < blocks.count; block += parts) {
        uint stage = stages + ring.stage * STAGE_BYTES;
        ulong a = operand(stage + own_filters * FILTER_BYTES, 128, 8 * 128, 0);
        // With a halo, the chunks are the same pixels, each one further to the right.
        ulong b = operand(stage + FILTER_BOXES * FILTER_BYTES + own_row * GROUP_BYTES, ROW_BYTES, GROUP_BYTES, (HALO ? 1 : 64) * ROW_BYTES);
        barrier_wait(ring_full(ring), ring.parity);
        multiplies_begin();
        EACH(k, 4) multiply(d, a + k * 128, b + k * 2 * GROUP_BYTES / 16, k || block != part);
        multiplies_commit();
        multiplies_wait(1);
        if (block != part) ring_release(previous);
        previous = ring_empty(ring);
        ring_advance(&ring);
    }
    multiplies_wait(0);
    accumulators_ready(d);

    const int filter = first_filter + 64 * own_filters + warp % 4 * 16 + lane / 4;
    EACH(c, CHUNKS) {
        int2 place = chunk_place(g, own_row, c);
        EACH(row, 2) {
            if (place.y >= taps || filter + 8 * row >= g.padded_filters) continue;
            uint line = (part * g.padded_filters + filter + 8 * row) * taps + place.y;
            __global float2 *to = (__global float2 *)(START(sums) + (line * g.padded_channels + place.x)) + lane % 4;
#pragma unroll
            for (int j = 0; j < CHUNK; j += 8) {
                int i = (c * CHUNK + j) / 2 + 2 * row;
                float2 v = (float2)(d[i], d[i + 1]);
                if (place.x + j < g.padded_channels) to[j / 2] = clock.accumulate ? to[j / 2] + v : v;
            }
        }
    }
}
