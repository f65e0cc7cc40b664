// stem_forward: y = pool(activation(normalised convolution)), without storing anything between.
//
// Reads    x, w, and `shift`: with TRAINING the statistics of formulas.cl, else the biases
// Writes   y
// Launch   see cells.cl

__kernel GROUP(ITEMS, 1) void stem_forward(CONST_TENSOR(x), SLICE(const float, w), TENSOR(y), Layer l, SLICE(const float, shift)) {
    __local float4 tile[LINES * LINE];
    Filters f;
    load_filters(&f, l, START(w), START(shift));
    float4 centre = centre_of(l, AT(x, 0, 0));
    EACH_TASK(task, l) {
        int3 at = task_place(l, task), next = task_place(l, task + 1);
        sync_group();
        fetch_tile(l, AT(x, 0, 0), at, centre, tile);
        EACH_CELL(cell, l, at, get_local_id(0) / FILTER_ITEMS, ITEMS / FILTER_ITEMS) {
            prefetch_image(l, AT(x, 0, 0), next, cell);
            prefetch_output(l, AT(y, 0, f.first), y_stride, next, cell);
            lanes v[SIDE * SIDE];
            convolve(&f, tile + window_place(cell), v);
#if POOL
            v[0] = larger(larger(pool_key(v[0]), pool_key(v[1])), larger(pool_key(v[2]), pool_key(v[3])));
#endif
            EACH(place, KEPT * KEPT) {
                lanes out = keep_lanes(POOL && !MONOTONIC ? v[place] : ACTIVATE(v[place]), l.filters - f.first);
                if (f.room > 0) store_within(AT(y, pixel_of(l, at, cell) + pixel_step(l, place), f.first), out, f.room);
            }
        }
    }
}
