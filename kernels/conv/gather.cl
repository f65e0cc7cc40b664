// A dense convolution as a matrix product, for any pass. Mirrors src/ops/conv/gather.rs.
//
// The left matrix has a row for each cell of a grid, and a column for each tap and padded channel
// of the tensor `from`. Each cell also stands for a pixel of the tensor `to`.
typedef struct {
    int batch, rows, columns;                           // the grid
    int from_height, from_width, from_row, from_column; // where the first tap of cell 0 reads
    int from_step, tap_step;                            // pixels between cells, and between taps
    int taps_down, taps_across;
    int from_channels, from_padded;
    int to_height, to_width, to_row, to_column, to_step;
    int to_channels, to_padded;
} Gather;

typedef struct {
    int image, row, column;
} Cell;

INLINE int cell_count(Gather g) { return g.batch * g.rows * g.columns; }

// The columns of the left matrix.
INLINE int gathered_count(Gather g) { return g.taps_down * g.taps_across * g.from_padded; }

INLINE Cell cell_at(Gather g, uint index) {
    uint line = index / (uint)g.columns;
    Cell cell = {line / (uint)g.rows, line % (uint)g.rows, index - line * g.columns};
    return cell;
}

// The cell whose index is the sum of two cells' indices.
INLINE Cell add_cells(Gather g, Cell a, Cell b) {
    Cell sum = {a.image + b.image, a.row + b.row, a.column + b.column};
    if (sum.column >= g.columns) sum.column -= g.columns, sum.row++;
    if (sum.row >= g.rows) sum.row -= g.rows, sum.image++;
    return sum;
}

// Where a cell's first tap reads, which may be in the padding.
INLINE int source_row(Gather g, Cell cell) { return g.from_row + cell.row * g.from_step; }
INLINE int source_column(Gather g, Cell cell) { return g.from_column + cell.column * g.from_step; }
INLINE int source_pixel(Gather g, Cell cell) {
    return (cell.image * g.from_height + source_row(g, cell)) * g.from_width +
           source_column(g, cell);
}

INLINE bool is_inside(Gather g, int row, int column) {
    return ((uint)row < (uint)g.from_height) & ((uint)column < (uint)g.from_width);
}

INLINE int target_pixel(Gather g, Cell cell) {
    int row = g.to_row + cell.row * g.to_step, column = g.to_column + cell.column * g.to_step;
    return (cell.image * g.to_height + row) * g.to_width + column;
}

// A column of the left matrix: how far from the first tap it reads, and which channel.
typedef struct {
    int down, across, channel;
} Tap;

INLINE Tap tap_at(Gather g, uint column) {
    uint tap = column / (uint)g.from_padded, down = tap / (uint)g.taps_across;
    Tap at = {down * g.tap_step, (tap - down * g.taps_across) * g.tap_step,
              column - tap * g.from_padded};
    return at;
}

// Values from a cell's first tap to `tap`, in a tensor whose pixels are `stride` apart.
INLINE int tap_offset(Gather g, Tap tap, int stride) {
    return (tap.down * g.from_width + tap.across) * stride + tap.channel;
}
