// Max pooling over a window of any height and width. The first maximum in row order wins, and
// cells outside the input never do.
//
// Defines  WINNER, an unsigned type that can number the window's cells

// Window `o` covers `size` cells from `o * stride - offset`.
typedef struct { Divisor stride; int size, offset; } Axis;
typedef struct { Axis rows, columns; } Window;

#define WINNER8 PASTE(WINNER, 8)
#define WINNERS_AT(pixel, channel, walk) \
    ((__global WINNER8 *)START(winners) + ((pixel) * walk.vectors.value + (channel) / 8))

INLINE int window_start(Axis axis, int output) { return output * (int)axis.stride.value - axis.offset; }

// The first and last of `outputs` windows that cover an input position.
INLINE int2 covering(Axis axis, int position, int outputs) {
    int first = quotient(max(position + axis.offset - axis.size + (int)axis.stride.value, 0), axis.stride);
    return (int2)(first, min((int)quotient(position + axis.offset, axis.stride), outputs - 1));
}

INLINE void contest(float8 value, int cell, float8 *best, int8 *winner) {
    int8 wins = value > *best;
    *best = select(*best, value, wins);
    *winner = select(*winner, (int8)cell, wins);
}

// Writes  y, and in training winners[pixels][padded channels], each a cell's number in its window
// Launch  a walk over y
__kernel void maxpool_forward(CONST_TENSOR(x), TENSOR(y), SLICE(WINNER, winners), uint training,
                              Window window, Extent input, Walk walk) {
    WALK(at, walk) {
        int top = window_start(window.rows, at.row), left = window_start(window.columns, at.column);
        int first_row = max(-top, 0), rows = min(window.rows.size, input.height - top);
        int first_column = max(-left, 0), columns = min(window.columns.size, input.width - left);
        int corner = pixel_at(input, at.image, top, left);
        float8 best = -INFINITY;
        int8 winner = 0;
        if (first_row == 0 && first_column == 0 && rows == 2 && columns == 2) {
            float8 cells[4];
            EACH(i, 4) cells[i] = load8(AT(x, corner + i / 2 * input.width + i % 2, at.channel));
            EACH(i, 4) contest(cells[i], i / 2 * window.columns.size + i % 2, &best, &winner);
        } else {
            for (int row = first_row; row < rows; row++)
                for (int column = first_column; column < columns; column++)
                    contest(load8(AT(x, corner + row * input.width + column, at.channel)),
                            row * window.columns.size + column, &best, &winner);
        }
        store8(AT(y, at.pixel, at.channel), best);
        if (training) *WINNERS_AT(at.pixel, at.channel, walk) = PASTE(convert_, WINNER8)(winner);
    }
}

INLINE float8 share(float8 delta, int8 winner, int cell) { return select((float8)0.0f, delta, winner == cell); }

// Each input gathers the δ of the windows that it won.
//
// Launch  a walk over dx
// Order   windows in row order
__kernel void maxpool_backward(CONST_TENSOR(dy), TENSOR(dx), SLICE(const WINNER, winners),
                               uint accumulate, Window window, Extent output, Walk walk) {
    WALK(at, walk) {
        int2 rows = covering(window.rows, at.row, output.height);
        int2 columns = covering(window.columns, at.column, output.width);
        float8 sum = 0.0f;
        for (int row = rows.x; row <= rows.y; row++)
            for (int column = columns.x; column <= columns.y; column++) {
                int pixel = pixel_at(output, at.image, row, column);
                int cell = (at.row - window_start(window.rows, row)) * window.columns.size +
                           at.column - window_start(window.columns, column);
                int8 winner = convert_int8(*WINNERS_AT(pixel, at.channel, walk));
                sum += share(load8(AT(dy, pixel, at.channel)), winner, cell);
            }
        put8(AT(dx, at.pixel, at.channel), sum, accumulate);
    }
}

// The same for 2x2 windows that tile the input exactly, reading each δ once.
//
// Launch  a walk over dy
__kernel void maxpool_backward_2x2(CONST_TENSOR(dy), TENSOR(dx), SLICE(const WINNER, winners),
                                   uint accumulate, Extent input, Walk walk) {
    WALK(at, walk) {
        int corner = pixel_at(input, at.image, 2 * at.row, 2 * at.column);
        float8 delta = load8(AT(dy, at.pixel, at.channel)), cells[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        int8 winner = convert_int8(*WINNERS_AT(at.pixel, at.channel, walk));
        if (accumulate) EACH(i, 4) cells[i] = load8(AT(dx, corner + i / 2 * input.width + i % 2, at.channel));
        EACH(i, 4) store8(AT(dx, corner + i / 2 * input.width + i % 2, at.channel), cells[i] + share(delta, winner, i));
    }
}
