// Depthwise convolution. An item keeps to one vector of channels, whose weights or sums stay in
// registers, and walks tiles of ROWS x COLUMNS pixels. It loads a tile's window once, without a
// branch, and every index within the tile is a constant.
//
// Defines  SIZE, STRIDE, DILATION, PADDING, ACTIVATION, LANES (even), GROUP_SIZE (1 on a CPU)
//          PASS           FORWARD, INPUT_GRADIENT or WEIGHT_GRADIENT
//          ROWS, COLUMNS  multiples of STRIDE in the input gradient
// Launch   a group per `band` vectors, and per part of `chunk` tiles. Items with the same vector
//          take turns over the part's tiles, so neighbours touch neighbouring memory.
// Edges    any size: coordinates are clamped, and what lies outside is masked to zero
// Order    each item adds its tiles in order, then the group adds its items in order

#define FORWARD 0
#define INPUT_GRADIENT 1
#define WEIGHT_GRADIENT 2
#define TAPS (SIZE * SIZE)
#define REACH ((SIZE - 1) * DILATION)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Along one axis: where the window of the tile at `first` starts, and its length for `n` pixels.
// Tap `k` of the tile's pixel `at` reads place PLACE of the window, if it MEETS any.
#if PASS == INPUT_GRADIENT
#define BEFORE ((REACH > PADDING ? REACH - PADDING : 0) / STRIDE)
#define ORIGIN(first) ((first) / STRIDE - BEFORE)
#define WINDOW(n) (((n) - 1 + PADDING) / STRIDE + BEFORE + 1)
#define MEETS(at, k) (((at) + PADDING - (k) * DILATION) % STRIDE == 0)
#define PLACE(at, k) (((at) + PADDING - (k) * DILATION) / STRIDE + BEFORE)
#else
#define ORIGIN(first) ((first) * STRIDE - PADDING)
#define WINDOW(n) (((n) - 1) * STRIDE + REACH + 1)
#define MEETS(at, k) true
#define PLACE(at, k) ((at) * STRIDE + (k) * DILATION)
#endif

// A vector of `stored` values as it lies in memory.
#if !BF16
typedef PASTE(uint, LANES) __attribute__((aligned(LANES < 8 ? 4 * LANES : 32))) bits;
INLINE lanes unpack(bits v) { return PASTE(as_float, LANES)(v); }
INLINE bits pack(lanes v) { return PASTE(as_uint, LANES)(v); }
#elif LANES == 2
typedef uint bits;
INLINE lanes unpack(bits v) { return unpack_bf16(v); }
INLINE bits pack(lanes v) { return pack_bf16(v.x, v.y); }
#else
typedef uint2 bits;
INLINE lanes unpack(bits v) { return (float4)(unpack_bf16(v.x), unpack_bf16(v.y)); }
INLINE bits pack(lanes v) { return (uint2)(pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)); }
#endif

// Mirrors `Tiles` in src/ops/conv/depthwise.rs. Windows lie in `from`, and tiles in `to`.
typedef struct {
    int from_height, from_width, to_height, to_width, channels, padded;
    uint down, across, count, chunk, band;
} Tiles;

// One item's share: its channel, and every `sharers`-th tile from `first` to `end`.
typedef struct { uint channel, sharers, first, end; } Share;

INLINE Share own_share(Tiles t) {
    uint sharers = GROUP_SIZE == 1 ? 1 : GROUP_SIZE / t.band, sharer = get_local_id(0) / t.band;
    uint channel = (get_group_id(0) * t.band + get_local_id(0) % t.band) * LANES;
    uint first = get_group_id(1) * t.chunk;
    bool is_idle = sharer >= sharers || channel >= t.padded;
    return (Share){is_idle ? 0 : channel, sharers, first + sharer, is_idle ? 0 : min(first + t.chunk, t.count)};
}

typedef struct { int image, row, column; } Tile;

INLINE Tile tile_at(Tiles t, uint index) {
    uint line = index / t.across, image = line / t.down;
    return (Tile){image, (line - image * t.down) * ROWS, (index - line * t.across) * COLUMNS};
}

// A row or a column of a tensor: its share of an offset, and all ones if it is inside.
typedef struct { uint offset, mask; } Line;

INLINE Line line_at(int at, int length, uint before, uint stride) {
    return (Line){(before + min((uint)at, (uint)length - 1)) * stride, (uint)at < (uint)length ? ~0u : 0u};
}

INLINE lanes fetch(__global const stored *from, Line row, Line column) {
    return unpack(*(__global const bits *)(from + row.offset + column.offset) & (row.mask & column.mask));
}

// Runs `statement` for each tap of each pixel (r, c) of `tile`, with the `value` that it reads.
#define EACH_PRODUCT(source, stride, statement)                                                   \
    Line columns[WINDOW(COLUMNS)];                                                                \
    EACH(j, WINDOW(COLUMNS)) columns[j] = line_at(ORIGIN(tile.column) + j, t.from_width, 0, stride); \
    EACH(i, WINDOW(ROWS)) {                                                                       \
        Line row = line_at(ORIGIN(tile.row) + i, t.from_height, tile.image * t.from_height,       \
                           t.from_width * stride);                                                \
        lanes values[WINDOW(COLUMNS)];                                                            \
        EACH(j, WINDOW(COLUMNS)) values[j] = fetch(source, row, columns[j]);                      \
        EACH(r, ROWS) EACH(down, SIZE) if (MEETS(r, down) && PLACE(r, down) == i)                 \
            EACH(across, SIZE) EACH(c, COLUMNS) if (MEETS(c, across)) {                           \
                int tap = down * SIZE + across;                                                   \
                lanes value = values[PLACE(c, across)];                                           \
                statement;                                                                        \
            }                                                                                     \
    }

// The sum of what the items with the vector of item `first` left in `shared`.
INLINE lanes band_sum(__local const lanes *shared, uint first, uint band, uint sharers) {
    lanes sum = 0.0f;
#pragma unroll 4
    for (uint sharer = 0; sharer < sharers; sharer++) sum += shared[first + sharer * band];
    return sum;
}

#if PASS != WEIGHT_GRADIENT
// Writes  to, overwritten or added to; moments[parts][3][padded] if wanted
__kernel GROUP(GROUP_SIZE, 1) void conv_depthwise(CONST_TENSOR(from), SLICE(const stored, w), TENSOR(to), Tiles t,
                                                  SLICE(const float, bias), uint has_bias, uint accumulate,
                                                  SLICE(float, moments), uint has_moments) {
    Share share = own_share(t);
    __global const stored *source = START(from) + share.channel;
    lanes weights[TAPS], start = 0.0f;
    EACH(tap, TAPS) weights[tap] = unpack(*(__global const bits *)(START(w) + tap * t.padded + share.channel));
    if (PASS == FORWARD && has_bias) start = load_lanes(START(bias) + share.channel);
    // What an image filled with one pixel would give: near the mean, and the same for all items.
    Tally tally = {(lanes)(0.0f), (lanes)(0.0f), (lanes)(0.0f)};
    float count = 0.0f;
    if (PASS == FORWARD && has_moments) {
        uint centre = t.from_height / 2 * t.from_width + t.from_width / 2;
        lanes pixel = unpack(*(__global const bits *)(source + centre * from_stride));
        EACH(tap, TAPS) tally.shift += weights[tap] * pixel;
    }

    for (uint index = share.first; index < share.end; index += share.sharers) {
        Tile tile = tile_at(t, index);
        lanes sums[ROWS][COLUMNS];
        EACH(r, ROWS) EACH(c, COLUMNS) sums[r][c] = start;
        EACH_PRODUCT(source, from_stride, sums[r][c] += weights[tap] * value)

        __global stored *corner = AT(to, (tile.image * t.to_height + tile.row) * t.to_width + tile.column, share.channel);
#define EACH_INSIDE EACH(r, ROWS) EACH(c, COLUMNS) if (r < t.to_height - tile.row & c < t.to_width - tile.column)
#define OUTPUT (*(__global bits *)(corner + (r * t.to_width + c) * to_stride))
        if (PASS == INPUT_GRADIENT && accumulate) EACH_INSIDE sums[r][c] += unpack(OUTPUT);
        if (PASS == FORWARD && has_moments) {
            EACH_INSIDE tally = add_sample(tally, sums[r][c]);
            count += min(ROWS, t.to_height - tile.row) * min(COLUMNS, t.to_width - tile.column);
        }
        EACH_INSIDE {
            lanes value = ACTIVATE(sums[r][c]);
            OUTPUT = pack(ACTIVATE(0.0f) == 0.0f ? value : keep_lanes(value, t.channels - (int)share.channel));
        }
    }

#if PASS == FORWARD
#if GROUP_SIZE > 1
    __local lanes shared[3][GROUP_SIZE];
    uint item = get_local_id(0);
    shared[0][item] = tally.sum, shared[1][item] = tally.squares, shared[2][item] = count;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!has_moments || item >= t.band || share.end == 0) return;
    tally.sum = band_sum(shared[0], item, t.band, share.sharers);
    tally.squares = band_sum(shared[1], item, t.band, share.sharers);
    count = band_sum(shared[2], item, t.band, share.sharers).x;
#endif
    if (has_moments) store_moments(START(moments), get_group_id(1), t.padded, share.channel, tally, count);
#endif
}

#else
// Writes  partials[parts][TAPS][padded]
__kernel GROUP(GROUP_SIZE, 1) void conv_depthwise_weight_gradient(CONST_TENSOR(x), CONST_TENSOR(dy),
                                                                  SLICE(float, partials), Tiles t) {
    Share share = own_share(t);
    lanes sums[TAPS];
    EACH(tap, TAPS) sums[tap] = 0.0f;
    for (uint index = share.first; index < share.end; index += share.sharers) {
        Tile tile = tile_at(t, index);
        lanes deltas[ROWS][COLUMNS];
        EACH(r, ROWS) EACH(c, COLUMNS) {
            Line row = line_at(tile.row + r, t.to_height, tile.image * t.to_height, t.to_width * dy_stride);
            deltas[r][c] = fetch(START(dy) + share.channel, row, line_at(tile.column + c, t.to_width, 0, dy_stride));
        }
        EACH_PRODUCT(START(x) + share.channel, x_stride, sums[tap] += deltas[r][c] * value)
    }

    __global float *part = START(partials) + get_group_id(1) * TAPS * t.padded;
#if GROUP_SIZE > 1
    __local lanes shared[TAPS][GROUP_SIZE];
    EACH(tap, TAPS) shared[tap][get_local_id(0)] = sums[tap];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint tap = get_local_id(0) / t.band; share.end > 0 && tap < TAPS; tap += share.sharers)
        store_lanes(part + tap * t.padded + share.channel,
                    band_sum(shared[tap], get_local_id(0) % t.band, t.band, share.sharers));
#else
    EACH(tap, TAPS) store_lanes(part + tap * t.padded + share.channel, sums[tap]);
#endif
}
#endif
