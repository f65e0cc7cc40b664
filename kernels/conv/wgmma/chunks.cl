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
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        uint row = from_lane(max(pixel, 0), (32 * i + get_local_id(0) % 32) / ROW_WORDS);
        asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(words[i]) : "l"(channels + row * stride));
    }
}

// Adds such words to the rows whose bits are set in `inside`.
INLINE void add_words(uint buffer, const uint *words, uint inside) {
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        uint word = inside >> (32 * i + get_local_id(0) % 32) / ROW_WORDS & 1 ? words[i] : 0;
        shared_store(word_at(buffer, i), sum_bf16(shared_load(word_at(buffer, i)), word));
    }
}

// For a 2x2 pool, a chunk has four windows. Lane l takes 8 channels of window l / 8, if it has them.
// This is the row of that window's first pixel.
INLINE int window_row(Blocks blocks) {
    int doubled = get_local_id(0) % 32 / 8 * 2, column = doubled & ((1 << blocks.width_bits) - 1);
    return 2 * doubled - column;
}

INLINE uint4 window_maximum(uint buffer, Blocks blocks) {
    uint4 most;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = window_row(blocks) + i % 2 + (i / 2 << blocks.width_bits);
        uint4 v = shared_load4(buffer + swizzled(row * 2 * CHUNK + get_local_id(0) % 8 * 16, 2 * CHUNK));
        most = i == 0 ? v : (uint4)(larger_bf16(most.x, v.x), larger_bf16(most.y, v.y), larger_bf16(most.z, v.z), larger_bf16(most.w, v.w));
    }
    return most;
}
