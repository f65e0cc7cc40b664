// Visits every vector of 8 channels in a tensor, for the layers that are bound by memory.
//
// Launch  on a GPU one item per vector, so that neighbours touch neighbouring memory; on a CPU one
//         item per row, which needs no division
// Edges   any shape

typedef struct { Divisor vectors, width, height; uint batch; } Walk;
typedef struct { int image, row, column, pixel, channel; } Place;

INLINE Place first_place(Walk walk) {
    uint id = get_global_id(0);
#if IS_CPU
    uint line = id, pixel = line * walk.width.value, vector = 0;
#else
    uint pixel = quotient(id, walk.vectors), line = quotient(pixel, walk.width);
    uint vector = id - pixel * walk.vectors.value;
#endif
    uint image = quotient(line, walk.height);
    return (Place){image, line - image * walk.height.value, pixel - line * walk.width.value, pixel,
                   8 * vector};
}

#if IS_CPU
#define WALK(at, walk)                                                                       \
    for (Place at = first_place(walk); at.column < walk.width.value; at.column++, at.pixel++) \
        for (at.channel = 0; at.channel < 8 * walk.vectors.value; at.channel += 8)
#else
#define WALK(at, walk) \
    Place at = first_place(walk); \
    if (at.image < walk.batch)
#endif

// The height and width of the tensor that a kernel does not walk.
typedef struct { int height, width; } Extent;

INLINE int pixel_at(Extent extent, int image, int row, int column) {
    return (image * extent.height + row) * extent.width + column;
}

INLINE void put8(__global stored *to, float8 value, uint accumulate) {
    if (accumulate) value += load8(to);
    store8(to, value);
}

// Splits an index into (column, row, image), given the columns of a row and the rows of an image.
INLINE int3 split_index(uint index, Divisor columns, Divisor rows) {
    uint line = quotient(index, columns), image = quotient(line, rows);
    return (int3)(index - line * columns.value, line - image * rows.value, image);
}
