// What a warp does with a chunk of its results, 16 pixels by CHUNK channels, in a swizzled buffer.

#define STORE_BYTES (16 * 2 * CHUNK)

// Of a chunk's words, lane l takes l, l + 32 and so on: two channels, of some rows.
#define WORDS (STORE_BYTES / 128)
#define ROW_WORDS (CHUNK / 2)

INLINE uint word_at(uint buffer, int word) {
    return buffer + swizzled(128 * word + 4 * (get_local_id(0) % 32), 2 * CHUNK);
}

// The same words of a tensor. Lane l has the index of row l % 16 in `pixel`.
INLINE void load_words(uint *words, __global const stored *channels, uint stride, int pixel) {
    EACH(i, WORDS) {
        uint row = from_lane(max(pixel, 0), (32 * i + get_local_id(0) % 32) / ROW_WORDS);
        asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(words[i]) : "l"(channels + row * stride));
    }
}

// Adds such words to the rows whose bits are set in `inside`.
INLINE void add_words(uint buffer, const uint *words, uint inside) {
    EACH(i, WORDS) {
        uint word = inside >> (32 * i + get_local_id(0) % 32) / ROW_WORDS & 1 ? words[i] : 0;
        shared_store(word_at(buffer, i), sum_bf16(shared_load(word_at(buffer, i)), word));
    }
}

// Sets a block's accumulators to the biases of the filters from `first` on.
INLINE void start_from_bias(float *d, __global const float *biases, int first, int padded) {
    EACH(j, TILE_N / 8) {
        float2 bias = *(__global const float2 *)(biases + min(first + 8 * j + (int)get_local_id(0) % 4 * 2, padded - 2));
        d[4 * j] = d[4 * j + 2] = bias.x, d[4 * j + 1] = d[4 * j + 3] = bias.y;
    }
}

// An item's accumulators of the 16 columns from `first` on.
INLINE float8 sixteen_columns(const float *d, int first) {
    d += first / 2;
    return (float8)(d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]);
}

// Those of the filters from `first` on, activated. The padding past `filters` stays zero.
INLINE float8 activated(float8 v, int first, int filters) {
    const int4 own = first + (int)get_local_id(0) % 4 * 2 + (int4)(0, 1, 8, 9);
    v = ACTIVATE(v);
    return ACTIVATE(0.0f) == 0.0f ? v : (int8)(own.xyxy, own.zwzw) < filters ? v : 0.0f;
}

// Puts such accumulators into the chunk, as zeros in the rows whose bits are not set in `inside`.
INLINE void put_columns(uint buffer, int column, float8 v, uint inside) {
    const uint lane = get_local_id(0) % 32;
    const bool upper = !(~inside >> lane / 4 & 1), lower = !(~inside >> (lane / 4 + 8) & 1);
    const uint4 packed = (uint4)(upper ? pack_bf16(v.s0, v.s1) : 0, lower ? pack_bf16(v.s2, v.s3) : 0,
                                 upper ? pack_bf16(v.s4, v.s5) : 0, lower ? pack_bf16(v.s6, v.s7) : 0);
    store_matrices(buffer + swizzled(lane % 16 * 2 * CHUNK + 2 * column + lane / 16 * 16, 2 * CHUNK), packed);
}

// Writes the maxima of the chunk's four 2x2 windows. The chunk starts at the pixel `first` of a
// tensor of size `whole`, and at `channel`. Lane l takes 8 channels of window l / 8.
INLINE void pool_chunk(uint buffer, Blocks blocks, int3 first, int3 whole, int channel, int padded,
                       __global stored *to, uint stride) {
    const int doubled = get_local_id(0) % 32 / 8 * 2, own = get_local_id(0) % 8 * 8;
    const int corner = 2 * doubled - (doubled & ((1 << blocks.width_bits) - 1));
    const int3 halve = (int3)(1, 1, 0);
    const int pixel = pixel_index((first + block_pixel(blocks, corner)) >> halve, whole >> halve);
    if (pixel < 0 || own >= min(CHUNK, padded - channel)) return;
    uint4 most;
    EACH(i, 4) {
        int row = corner + i % 2 + (i / 2 << blocks.width_bits);
        uint4 v = shared_load4(buffer + swizzled(2 * (row * CHUNK + own), 2 * CHUNK));
        most = i == 0 ? v : (uint4)(larger_bf16(most.x, v.x), larger_bf16(most.y, v.y), larger_bf16(most.z, v.z), larger_bf16(most.w, v.w));
    }
    *(__global uint4 *)(to + pixel * stride + channel + own) = most;
}
