// stem_backward: Σ g p and Σ g for each filter, where p is a patch and g the δ of the activation's
// input, which it recomputes.
//
// Reads    x, w, dy, statistics
// Writes   partials[filters][parts][RECORD] of Σ g p and then Σ g
// Launch   see cells.cl
// Order    fixed

// Gives `g[0]`, the δ of the pooled value, to the first largest of the four outputs.
INLINE void through_pool(const lanes v[4], lanes g[4]) {
    lanes key[4], zero = 0.0f;
    EACH(i, 4) key[i] = pool_key(v[i]);
    lanes top = key[1] > key[0] ? v[1] : v[0], bottom = key[3] > key[2] ? v[3] : v[2];
    lanes top_key = larger(key[0], key[1]), bottom_key = larger(key[2], key[3]);
    lanes won = bottom_key > top_key ? bottom : top, all = g[0] * SLOPE(won);
    lanes upper = bottom_key > top_key ? zero : all, lower = bottom_key > top_key ? all : zero;
    g[0] = key[1] > key[0] ? zero : upper, g[1] = key[1] > key[0] ? upper : zero;
    g[2] = key[3] > key[2] ? zero : lower, g[3] = key[3] > key[2] ? lower : zero;
}

// Moves an item's sums into the group's totals.
INLINE void hand_over(lanes sums[9][CHANNELS], lanes *sum, __local lanes totals[RECORD][FILTER_ITEMS]) {
    int own = get_local_id(0) % FILTER_ITEMS;
    EACH(tap, 9) EACH(c, CHANNELS) totals[4 * tap + c][own] += sums[tap][c], sums[tap][c] = 0.0f;
    totals[PATCH][own] += *sum, *sum = 0.0f;
}

// A GPU has too few groups at a time to hide a load in the loop over cells, so it copies a task's
// δ to local memory first, as [cells][outputs of a cell][SLAB].
#define DELTA_VECTORS (ITEMS == 1 ? 0 : COLUMNS * ROWS * KEPT * KEPT * SLAB / 4)

INLINE void fetch_deltas(Layer l, __global const float *dy, uint stride, int3 at, __local float4 *deltas) {
    EACH(round, (DELTA_VECTORS + ITEMS - 1) / ITEMS) {
        uint i = round * ITEMS + get_local_id(0), output = i / (SLAB / 4), cell = output / (KEPT * KEPT);
        int filter = get_group_id(0) * SLAB + i % (SLAB / 4) * 4;
        if (i < DELTA_VECTORS)
            deltas[i] = is_inside(l, at, cell) && filter < l.padded_filters
                            ? load4(dy + (pixel_of(l, at, cell) + pixel_step(l, output % (KEPT * KEPT))) * stride + filter)
                            : (float4)(0.0f);
    }
}

__kernel GROUP(ITEMS, 1) void stem_backward(CONST_TENSOR(x), SLICE(const float, w), CONST_TENSOR(dy), Layer l,
                                            SLICE(const float, statistics), SLICE(float, partials)) {
    __local float4 tile[LINES * LINE], deltas[DELTA_VECTORS + 1];
    __local lanes totals[RECORD][FILTER_ITEMS];
    int item = get_local_id(0), sharer = item / FILTER_ITEMS;
    for (int i = item; i < RECORD * FILTER_ITEMS; i += ITEMS) totals[i / FILTER_ITEMS][i % FILTER_ITEMS] = 0.0f;
    Filters f;
    load_filters(&f, l, START(w), START(statistics));
    lanes sums[9][CHANNELS], sum = 0.0f;
    EACH(tap, 9) EACH(c, CHANNELS) sums[tap][c] = 0.0f;

    float4 centre = centre_of(l, AT(x, 0, 0));
    EACH_TASK(task, l) {
        int3 at = task_place(l, task), next = task_place(l, task + 1);
        sync_group();
        fetch_deltas(l, AT(dy, 0, 0), dy_stride, at, deltas);
        fetch_tile(l, AT(x, 0, 0), at, centre, tile);
        EACH_CELL(cell, l, at, sharer, ITEMS / FILTER_ITEMS) {
            prefetch_image(l, AT(x, 0, 0), next, cell);
            prefetch_output(l, AT(dy, 0, f.first), dy_stride, next, cell);
            __local const float4 *window = tile + window_place(cell);
            lanes v[SIDE * SIDE], g[SIDE * SIDE];
            EACH(place, KEPT * KEPT)
                g[place] = ITEMS == 1 ? load_within(AT(dy, pixel_of(l, at, cell) + pixel_step(l, place), f.first), f.room)
                                      : ((__local lanes *)deltas)[(cell * KEPT * KEPT + place) * FILTER_ITEMS + item % FILTER_ITEMS];
            convolve(&f, window, v);
#if POOL
            through_pool(v, g);
#else
            EACH(place, SIDE * SIDE) g[place] *= SLOPE(v[place]);
#endif
            EACH(place, SIDE * SIDE) sum += g[place];
            EACH(tap, 9) EACH(c, CHANNELS) EACH(place, SIDE * SIDE) sums[tap][c] += g[place] * tapped(window, place, tap, c);
        }
        // A CPU has few parts, so it sums each task apart to keep the chains short.
        if (ITEMS == 1) hand_over(sums, &sum, totals);
    }

    ROLLED for (int turn = 0; turn < ITEMS / FILTER_ITEMS; turn++) {
        if (turn == sharer) hand_over(sums, &sum, totals);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    int first = get_group_id(0) * SLAB;
    for (int i = item; i < min(SLAB, l.padded_filters - first) * RECORD; i += ITEMS)
        START(partials)[((first + i / RECORD) * get_num_groups(1) + get_group_id(1)) * RECORD + i % RECORD] =
            ((__local float *)totals[i % RECORD])[i / RECORD];
}
