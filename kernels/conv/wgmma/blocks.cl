// Cuts a batch of images into blocks of 64 pixels. Mirrors `Blocks` in src/ops/conv/wgmma/blocks.rs.
typedef struct {
    int width_bits, height_bits; // a block is 2^width_bits by 2^height_bits by some images
    int across, down, count;
} Blocks;

// With HALO a block is 8x8, and is loaded once with its border for all taps of a 3x3 window.
#define HALO_SIDE 10

// The column, row and image of a block's first pixel. Past the last block, they are outside.
INLINE int3 block_origin(Blocks b, uint block) {
    uint line = block / b.across, layer = line / b.down;
    return (int3)((block - line * b.across) << b.width_bits, (line - layer * b.down) << b.height_bits,
                  layer << (6 - b.width_bits - b.height_bits));
}

// The same for a pixel, relative to its block.
INLINE int3 block_pixel(Blocks b, int pixel) {
    return (int3)(pixel & ((1 << b.width_bits) - 1), pixel >> b.width_bits & ((1 << b.height_bits) - 1),
                  pixel >> (b.width_bits + b.height_bits));
}

// The index of a pixel in a tensor of this width, height and batch, or -1 outside it.
INLINE int pixel_index(int3 at, int3 whole) { return all(at < whole) ? (at.z * whole.y + at.y) * whole.x + at.x : -1; }
