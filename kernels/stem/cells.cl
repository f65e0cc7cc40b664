// What the first layer's kernels share: a 3x3 convolution of an image of 4 padded channels.
//
// A patch is the input of one output: [3][3][4] values. A cell is 2x2 input pixels. Its window is
// the pixels around it that hold the patches of all its outputs: four with stride 1, which are one
// pool's contestants, or one with stride 2. A task is a block of COLUMNS by ROWS cells.
//
// Defines  STRIDE, POOL, COLUMNS, ROWS, ACTIVATION
//          MONOTONIC  1 if the activation never falls
// Launch   groups: slabs of filters, then parts, which share the tasks

#define SIDE (3 - STRIDE)      // outputs along a cell's side, before the pool
#define KEPT (POOL ? 1 : SIDE) // and after it
#define WINDOW (SIDE + 2)
#define PATCH 36
// The floats in which one part leaves its sums for one filter, a patch first.
#define RECORD 40

// The pairs of a window's rows that share a patch, numbered; `other` is not above `row`.
#define ROW_PAIRS (3 * WINDOW - 3)
#define ROW_PAIR(row, other) ((row) == WINDOW - 1 ? ROW_PAIRS - 1 : 2 * (row) + (other))

// `strips` and `bands` count the tasks across and down an image.
typedef struct {
    int batch, height, width, filters, padded_filters;
    Divisor strips, bands;
} Layer;

INLINE int task_count(Layer l) { return l.batch * l.bands.value * l.strips.value; }

// A task's first cell, as (column, row, image). Past the last task, the image is past the last.
INLINE int3 task_place(Layer l, int task) {
    return split_index(task, l.strips, l.bands) * (int3)(COLUMNS, ROWS, 1);
}

INLINE int2 cells(Layer l) { return ((int2)(l.width, l.height) + 1) >> 1; }

// The first pixel of y that a cell gives.
INLINE int cell_pixel(Layer l, int3 at) { return ((at.z * cells(l).y + at.y) * KEPT * cells(l).x + at.x) * KEPT; }
