// Upsampling and average pooling, each of which has the other's form as its gradient, and reorg.

// Fills each block of `rows` by `columns` pixels with one pixel of `from`, times `scale`.
//
// Launch  a walk over `to`
__kernel void spread_blocks(CONST_TENSOR(from), TENSOR(to), Divisor rows, Divisor columns,
                            float scale, uint accumulate, Extent source, Walk walk) {
    WALK(at, walk) {
        int pixel = pixel_at(source, at.image, quotient(at.row, rows), quotient(at.column, columns));
        put8(AT(to, at.pixel, at.channel), scale * load8(AT(from, pixel, at.channel)), accumulate);
    }
}

// Sums each block of `rows` by `columns` pixels of `from`, times `scale`.
//
// Launch  a walk over `to`
// Order   row order
__kernel void sum_blocks(CONST_TENSOR(from), TENSOR(to), int rows, int columns, float scale,
                         uint accumulate, Extent source, Walk walk) {
    WALK(at, walk) {
        int corner = pixel_at(source, at.image, at.row * rows, at.column * columns);
        float8 sum = 0.0f;
        if (rows == 2 && columns == 2) {
            EACH(i, 4) sum += load8(AT(from, corner + i / 2 * source.width + i % 2, at.channel));
        } else {
            for (int row = 0; row < rows; row++)
#pragma unroll 8
                for (int column = 0; column < columns; column++)
                    sum += load8(AT(from, corner + row * source.width + column, at.channel));
        }
        put8(AT(to, at.pixel, at.channel), scale * sum, accumulate);
    }
}

// Rearranges the values of each image.
//
// Reads   places[pixels of one image][padded channels] of `to`: how far into an image of `from`
//         each value lies, or -1 for a zero
// Launch  a walk over `to`
__kernel void permute(CONST_TENSOR(from), TENSOR(to), SLICE(const int, places), uint accumulate,
                      Extent source, Walk walk) {
    WALK(at, walk) {
        __global const stored *image = AT(from, pixel_at(source, at.image, 0, 0), 0);
        __global const int *place =
            START(places) + (at.row * walk.width.value + at.column) * walk.vectors.value * 8 + at.channel;
        float values[8];
        EACH(lane, 8) values[lane] = place[lane] < 0 ? 0.0f : load1(image + place[lane]);
        put8(AT(to, at.pixel, at.channel), vload8(0, values), accumulate);
    }
}
