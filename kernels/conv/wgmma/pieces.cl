// The work of one group of conv_wgmma, as a list of pieces.
//
// Defines  BACKWARD, HALO, PHASED, TILE_K, TURNS, WARPGROUPS, BLOCKS
//          SCHEDULED: 1 if the host lists the pieces; see src/ops/conv/wgmma/schedule.rs.
//          Otherwise a part takes every parts-th tile whole.
//
// With a stride, the input gradient has stride^2 phases. Each is a dense convolution with some of
// the taps, and writes every stride-th row and column. With PHASED, one piece has all four phases
// of a 3x3 window at stride 2, and a warpgroup's four BLOCKS are those of one block of the source.

#define OWN_BLOCKS (PHASED ? 1 : BLOCKS)
#define TILE_BLOCKS (TURNS ? BLOCKS : WARPGROUPS * OWN_BLOCKS)

// Some taps along one axis. Tap i is `tap + i * phases` of the window, and reads the source at
// `offset + i * step` from the pixel's own place.
typedef struct {
    int count, tap, offset, step;
} Taps;

// One tile and one phase, summed over some source channels.
typedef struct {
    uint4 blocks;
    int2 phase;
    Taps xs, ys;
    int first_channel, end_channel;
    bool is_last;
} Piece;

// Mirrors `Entry` in schedule.rs.
typedef struct {
    uint4 blocks;
    uint first_channel, end_channel, is_last;
    uchar4 taps; // the first and the count, across and then down
} Entry;

INLINE int phase_count(Geometry g) { return BACKWARD && !HALO && !SCHEDULED ? g.stride : 1; }
INLINE int source_channels(Geometry g) { return BACKWARD ? g.padded_filters : g.padded_channels; }

INLINE Taps taps_of(Geometry g, int phase) {
    if (HALO) return (Taps){1, 0, PHASED ? 0 : BACKWARD ? g.padding - 2 : -g.padding, 0};
    if (!BACKWARD) return (Taps){g.size, 0, -g.padding, g.dilation};
    if (phase_count(g) == 1) return (Taps){g.size, 0, g.padding, -g.dilation};
    uint offset = (uint)(phase + g.padding) / g.stride, tap = phase + g.padding - offset * g.stride;
    return (Taps){(g.size - tap + g.stride - 1) / (uint)g.stride, tap, offset, -1};
}

INLINE Taps some_taps(Taps all, uchar2 some) {
    return (Taps){some.y, some.x, all.offset + some.x * all.step, all.step};
}

// The schedule has an entry for each part, then a second for each, and so on.
INLINE Piece piece_at(Geometry g, Blocks blocks, __global const Entry *schedule, uint part, uint parts, uint index) {
    if (SCHEDULED) {
        const Entry e = schedule[index * parts + part];
        const Taps all = taps_of(g, 0);
        return (Piece){e.blocks, (int2)0, some_taps(all, e.taps.lo), some_taps(all, e.taps.hi), e.first_channel, e.end_channel, e.is_last};
    }
    int2 phase = 0;
    const uint phases = phase_count(g);
    if (phases > 1) phase = (int2)(index % phases, index / phases % phases), index /= phases * phases;
    const uint first = (index * parts + part) * TILE_BLOCKS;
    const bool is_last = first + parts * TILE_BLOCKS >= blocks.count && min(phase.x, phase.y) == phases - 1;
    return (Piece){first + (uint4)(0, 1, 2, 3), phase, taps_of(g, phase.x), taps_of(g, phase.y), 0, source_channels(g), is_last};
}

INLINE uint piece_block(Piece piece, uint at) {
    return at == 0 ? piece.blocks.x : at == 1 ? piece.blocks.y : at == 2 ? piece.blocks.z : piece.blocks.w;
}

INLINE int piece_steps(Piece piece) {
    return (piece.end_channel - piece.first_channel + TILE_K - 1) / TILE_K * piece.ys.count * piece.xs.count;
}
