// How the first layer's f32 kernels walk the image; cells.cl defines the terms.
//
// A group copies a task's pixels to local memory, where the border needs no tests. An item keeps
// some filters' weights in registers and takes one cell after another, so each value that it loads
// serves up to four outputs of each filter. On a CPU a group is one item, with a vector of filters.
//
// Defines  ITEMS     in a group
//          CHANNELS  of the image, without the padding
//          LANES     the filters of one item
//          SLAB      the filters of one group

#define LINE (2 * COLUMNS + SIDE)
#define LINES (2 * ROWS + SIDE)
#define FILTER_ITEMS (SLAB / LANES)

typedef union {
    lanes all;
    float each[LANES];
} Lanes;

INLINE float4 pixel_or_zero(Layer l, __global const float *x, int3 at, int line, int column) {
    uint row = 2 * at.y - 1 + line, left = 2 * at.x - 1 + column;
    return row < l.height && left < l.width ? ((__global const float4 *)x)[(at.z * l.height + row) * l.width + left] : (float4)(0.0f);
}

// A typical colour of the batch. Batch norm ignores a constant added to every patch, so training
// takes this one away, from the border's zeros too, and then its sums lose fewer digits.
INLINE float4 centre_of(Layer l, __global const float *x) {
    ulong pixels = l.batch * l.height * l.width;
    float4 sum = 0.0f;
    EACH(i, TRAINING ? 16 : 0) sum += ((__global const float4 *)x)[pixels * ((i + 1) * 0x9e3779b9u) >> 32];
    return sum / 16;
}

INLINE void sync_group(void) {
#if ITEMS > 1
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// Copies a task's pixels less `centre`, and waits for the group.
INLINE void fetch_tile(Layer l, __global const float *x, int3 at, float4 centre, __local float4 *tile) {
#if ITEMS == 1
    for (int line = 0; line < LINES; line++)
        for (int column = 0; column < LINE; column++) tile[line * LINE + column] = pixel_or_zero(l, x, at, line, column) - centre;
#else
    EACH(round, (LINES * LINE + ITEMS - 1) / ITEMS) {
        int i = round * ITEMS + get_local_id(0);
        if (i < LINES * LINE) tile[i] = pixel_or_zero(l, x, at, i / LINE, i % LINE) - centre;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// Heads a loop over the group's tasks. They are consecutive, so that neighbours share cached pixels.
#define EACH_TASK(task, l)                                                                      \
    for (int task = (ulong)task_count(l) * get_group_id(1) / get_num_groups(1),                 \
             end = (ulong)task_count(l) * (get_group_id(1) + 1) / get_num_groups(1); task < end; task++)

INLINE bool is_inside(Layer l, int3 at, uint cell) {
    return at.x + cell % COLUMNS < cells(l).x && at.y + cell / COLUMNS < cells(l).y;
}

// Heads a loop over this item's share of the cells that a task has inside the image.
#define EACH_CELL(cell, l, at, sharer, sharers)                                 \
    ROLLED for (uint cell = sharer; cell < COLUMNS * ROWS; cell += sharers) \
        if (is_inside(l, at, cell))

INLINE int window_place(uint cell) { return cell / COLUMNS * 2 * LINE + cell % COLUMNS * 2; }
INLINE int pixel_of(Layer l, int3 at, uint cell) {
    return cell_pixel(l, at) + (cell / COLUMNS * KEPT * cells(l).x + cell % COLUMNS) * KEPT;
}
// From there to a later output of the same cell.
INLINE int pixel_step(Layer l, int place) { return place / 2 * KEPT * cells(l).x + place % 2; }

// A CPU does not overlap one task's copy with another's arithmetic, unless told what comes `next`.
// These ask for a cell's share of the image, and of y or its δ.
INLINE void prefetch_image(Layer l, __global const float *x, int3 next, uint cell) {
    int row = 2 * (next.y + cell / COLUMNS) + 1 + cell % 2;
    if (ITEMS == 1) PREFETCH(x + 4 * ((next.z * l.height + row) * l.width + 2 * (next.x + cell % COLUMNS)));
}

INLINE void prefetch_output(Layer l, __global const float *y, uint stride, int3 next, uint cell) {
    EACH(place, ITEMS == 1 ? KEPT * KEPT : 0) PREFETCH(y + (pixel_of(l, next, cell) + pixel_step(l, place)) * stride);
}

// A GPU loads whole pixels, and a CPU broadcasts single values from memory.
INLINE float channel_of(__local const float4 *pixel, int channel) {
    if (IS_CPU) return ((__local const float *)pixel)[channel];
    float4 v = *pixel;
    return channel == 0 ? v.x : channel == 1 ? v.y : channel == 2 ? v.z : v.w;
}

// The value that a tap of one of a cell's outputs reads.
INLINE float tapped(__local const float4 *window, int place, int tap, int channel) {
    return channel_of(window + (place / 2 + tap / 3) * LINE + place % 2 + tap % 3, channel);
}

typedef struct {
    int first, room; // the item's first filter, and the padded filters from there on
    lanes weights[9][CHANNELS];
    lanes factor, term; // which turn z into the activation's input
} Filters;

// `shift` is the statistics with TRAINING, and else the biases.
INLINE void load_filters(Filters *f, Layer l, __global const float *w, __global const float *shift) {
    f->first = get_group_id(0) * SLAB + get_local_id(0) % FILTER_ITEMS * LANES;
    f->room = l.padded_filters - f->first;
    EACH(tap, 9) EACH(c, CHANNELS) {
        Lanes weight;
        for (int i = 0; i < LANES; i++) weight.each[i] = w[min(f->first + i, l.padded_filters - 1) * PATCH + 4 * tap + c];
        f->weights[tap][c] = weight.all;
    }
    shift += f->room > 0 ? f->first : 0;
#if TRAINING
    f->factor = load_within(shift + l.padded_filters, f->room);
    f->term = load_within(shift + 2 * l.padded_filters, f->room) - load_within(shift, f->room) * f->factor;
#else
    f->factor = 1.0f, f->term = load_within(shift, f->room);
#endif
}

// The activation's inputs for one cell.
INLINE void convolve(const Filters *f, __local const float4 *window, lanes inputs[SIDE * SIDE]) {
    // A lone output is summed by rows, so that a CPU has independent sums to overlap.
    const bool by_rows = IS_CPU && SIDE == 1;
    lanes z[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    EACH(tap, 9) EACH(c, CHANNELS) EACH(place, SIDE * SIDE)
        z[by_rows ? tap / 3 : place] += f->weights[tap][c] * tapped(window, place, tap, c);
    if (by_rows) z[0] += z[1] + z[2];
    EACH(place, SIDE * SIDE) inputs[place] = z[place] * f->factor + f->term;
}

// What a pool compares.
INLINE lanes pool_key(lanes input) { return MONOTONIC ? input : ACTIVATE(input); }
INLINE lanes larger(lanes a, lanes b) { return b > a ? b : a; }
