// Depthwise convolution. An item keeps to one vector of channels, whose weights and sums stay in
// registers, and walks tiles of ROWS x COLUMNS pixels. It goes down a tile's window once, loading
// AHEAD rows before it uses them, and every index within the tile is a constant.
//
// Defines  SIZE, STRIDE, DILATION, PADDING, ROWS, COLUMNS, AHEAD
//          LANES (even), GROUP_SIZE (1 on a CPU), and those of fused.cl
// Launch   a group per `band` vectors, and per part of `chunk` tiles. Items with the same vector
//          take turns over the part's tiles, so neighbours touch neighbouring memory.
// Edges    any size: coordinates are clamped, and what lies outside is masked to zero
// Order    each item adds its tiles in order, then the group adds its items in order

#define TAPS (SIZE * SIZE)
#define REACH ((SIZE - 1) * DILATION)
// With its exact count, a loop is unrolled however large its body is.
#define PRAGMA(words) _Pragma(#words)
#define EACH_STEP(i, count) PRAGMA(unroll (count)) for (int i = 0; i < (count); i++)
#define WITHIN(i, count) ((i) >= 0 && (i) < (count))

// A vector of `stored` values as it lies in memory.
#if !BF16
typedef lanes_in_memory bits;
INLINE lanes unpack(bits v) { return v; }
INLINE bits pack(lanes v) { return v; }
#elif LANES == 2
typedef uint bits;
INLINE lanes unpack(bits v) { return unpack_bf16(v); }
INLINE bits pack(lanes v) { return pack_bf16(v.x, v.y); }
#else
typedef uint2 bits;
INLINE lanes unpack(bits v) { return (float4)(unpack_bf16(v.x), unpack_bf16(v.y)); }
INLINE bits pack(lanes v) { return (uint2)(pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)); }
#endif

// Filled in by src/ops/conv/depthwise.rs. Windows lie in `from`, and tiles in `to`.
typedef struct {
    int from_height, from_width, to_height, to_width, channels, padded;
    uint down, across, count, chunk, band;
} Tiles;

// One item's share: its channel, and every `sharers`-th tile from `first` to `end`.
typedef struct { uint channel, sharers, first, end; } Share;

INLINE Share own_share(Tiles t) {
    uint sharers = GROUP_SIZE == 1 ? 1 : GROUP_SIZE / t.band, sharer = get_local_id(0) / t.band;
    uint channel = (get_group_id(0) * t.band + get_local_id(0) % t.band) * LANES;
    uint first = get_group_id(1) * t.chunk, end = min(first + t.chunk, t.count);
    bool is_idle = sharer >= sharers || channel >= t.padded;
    return (Share){is_idle ? 0 : channel, sharers, first + sharer, is_idle ? 0 : end};
}

typedef struct { int image, row, column; } Tile;

INLINE Tile tile_at(Tiles t, uint index) {
    uint line = index / t.across, image = line / t.down;
    return (Tile){image, (line - image * t.down) * ROWS, (index - line * t.across) * COLUMNS};
}

// A row or a column of a tensor: its share of a pixel's index, and all ones if it is inside.
typedef struct { uint pixels, mask; } Line;

INLINE Line column_at(int at, int width) {
    return (Line){min((uint)at, (uint)width - 1), (uint)at < (uint)width ? ~0u : 0u};
}

INLINE Line row_at(int image, int at, int height, int width) {
    Line line = column_at(at, height);
    return (Line){(image * height + line.pixels) * width, line.mask};
}

// The item's vector of a pixel. `ARRAY` gives the start of its channels in tensor x.
#define ARRAY(x) __global stored *x = (__global stored *)START(x) + share.channel
#define CELL(x, row, column) \
    (*(__global bits *)(x + (row).pixels * x##_stride + (column).pixels * x##_stride))

INLINE lanes masked(lanes v, Line row, Line column) {
    return PASTE(as_float, LANES)(PASTE(as_uint, LANES)(v) & (row.mask & column.mask));
}

// The sum of what the items with the calling item's vector left in `shared`.
INLINE lanes band_sum(__local const lanes *shared, Tiles t, Share share) {
    lanes sum = 0.0f;
    shared += get_local_id(0) % t.band;
#pragma unroll 4
    for (uint sharer = 0; sharer < share.sharers; sharer++) sum += shared[sharer * t.band];
    return sum;
}
