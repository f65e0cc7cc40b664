// The warp-wide instructions of NVIDIA sm_80 and later, each with a slow portable twin.
//
// The twins pass values between lanes through local memory, so that indexing can be tested on any
// device. They use barriers, so every warp of a group must make the same calls.
//
// Lane layouts are given in terms of quad = lane / 4 and pair = 2 * (lane % 4). A register holds
// two bf16 values, the first in its low half. A chunk is 8 values: one `uint4`.

#define HAS_PTX (NVIDIA_SM >= 80)

typedef struct {
    int index, lane;
#if !HAS_PTX
    __local uint8 *exchange;
#endif
} Warp;

// WARP(name, items) declares the calling warp, at the top of a kernel with groups of `items`.
// UNROLL keeps arrays in registers, and spares other compilers from copies of the twins' barriers.
#if HAS_PTX
#define WARP(name, items) const Warp name = {get_local_id(0) / 32, get_local_id(0) % 32}
#define UNROLL _Pragma("unroll")
#else
#define WARP(name, items)                  \
    __local uint8 name##_exchange[items]; \
    const Warp name = {get_local_id(0) / 32, get_local_id(0) % 32, name##_exchange + get_local_id(0) / 32 * 32}
#define UNROLL _Pragma("nounroll")
#endif

// Orders the local-memory accesses of one warp's lanes.
INLINE void sync_warp(void) {
#if HAS_PTX
    asm volatile("bar.warp.sync 0xffffffff;" ::: "memory");
#else
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// Starts a copy of 8 or 16 aligned bytes. Unless `valid`, it writes zeros and reads nothing.
#if HAS_PTX
#define COPY_ASYNC(cache, bytes, to, from, valid)                                              \
    asm volatile("cp.async." #cache ".shared.global [%0], [%1], " #bytes ", %2;" ::"r"(        \
                     (uint)(size_t)(to)), "l"(from), "r"((valid) ? bytes : 0) : "memory")
#endif

INLINE void copy_async8(__local void *to, __global const void *from, bool valid) {
#if HAS_PTX
    COPY_ASYNC(ca, 8, to, from, valid);
#else
    *(__local uint2 *)to = valid ? *(__global const uint2 *)from : (uint2)(0);
#endif
}

INLINE void copy_async16(__local void *to, __global const void *from, bool valid) {
#if HAS_PTX
    COPY_ASYNC(cg, 16, to, from, valid);
#else
    *(__local uint4 *)to = valid ? *(__global const uint4 *)from : (uint4)(0);
#endif
}

// The same, through the first-level cache, for bytes that the group will soon copy again.
INLINE void copy_async16_cached(__local void *to, __global const void *from, bool valid) {
#if HAS_PTX
    COPY_ASYNC(ca, 16, to, from, valid);
#else
    copy_async16(to, from, valid);
#endif
}

// COMMIT_COPIES() closes a batch of this item's copies. AWAIT_COPIES(n) waits for all its batches
// but the last n. Other items see the data after a barrier.
#if HAS_PTX
#define COMMIT_COPIES() asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(n) asm volatile("cp.async.wait_group %0;" ::"n"(n) : "memory")
#else
#define COMMIT_COPIES()
#define AWAIT_COPIES(n)
#endif

// Where a chunk lies in a tile whose rows have `width` chunks, a power of two. The same chunk of
// eight consecutive rows then covers all the banks.
INLINE int swizzled(int row, int chunk, int width) {
    return row * width + (chunk ^ (width >= 8 ? row & 7 : (row * width >> 3) & (width - 1)));
}

// Loads four 8x8 matrices, one for each register. Lane 8 i + r points at row r of matrix i.
// A lane gets [quad][pair, pair + 1] of each, or if `transposed` [pair, pair + 1][quad].
INLINE uint4 load_matrices(Warp warp, __local const uint4 *row, bool transposed) {
#if HAS_PTX
    uint a, b, c, d, address = (uint)(size_t)row;
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory");
    return (uint4)(a, b, c, d);
#else
    warp.exchange[warp.lane] = (uint8)(*row, (uint4)(0));
    sync_warp();
    uint words[4];
    int quad = warp.lane / 4, pair = warp.lane % 4 * 2;
    for (int i = 0; i < 4; i++) {
        __local const uint *rows = (__local const uint *)(warp.exchange + 8 * i);
        uint low = rows[8 * pair + quad / 2] >> quad % 2 * 16, high = rows[8 * pair + 8 + quad / 2] >> quad % 2 * 16;
        words[i] = transposed ? (low & 0xffffu) | high << 16 : rows[8 * quad + pair / 2];
    }
    sync_warp();
    return (uint4)(words[0], words[1], words[2], words[3]);
#endif
}

// The (chunk, row) that a lane gives `load_matrices` for a 16x16 block, to get its quarters in
// the order down and then across, or across and then down.
INLINE int2 down_first(Warp warp) { return (int2)(warp.lane / 16, warp.lane % 16); }
INLINE int2 across_first(Warp warp) { return (int2)(warp.lane / 8 % 2, warp.lane % 8 + warp.lane / 16 * 8); }

// c + a b, for a[16][16] and b[16][8] in bf16. A lane holds
//   a  [quad][pair..], [quad + 8][pair..], [quad][pair + 8..], [quad + 8][pair + 8..]
//   b  [pair..][quad], [pair + 8..][quad]
//   c  [quad][pair], [quad][pair + 1], [quad + 8][pair], [quad + 8][pair + 1]
INLINE float4 mma(Warp warp, uint4 a, uint2 b, float4 c) {
#if HAS_PTX
    float x = c.x, y = c.y, z = c.z, w = c.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
#else
    warp.exchange[warp.lane] = (uint8)(a, b, b);
    sync_warp();
    float4 sum = 0.0f;
    for (int k = 0; k < 4; k++) {
        uint4 rows = warp.exchange[warp.lane / 4 * 4 + k].lo;
        uint2 left = warp.exchange[warp.lane % 4 * 8 + k].s45, right = warp.exchange[warp.lane % 4 * 8 + 4 + k].s45;
        uint8 from_a = rows.xxyyzzww, from_b = (uint8)(left.x, right.x, left.x, right.x, left.y, right.y, left.y, right.y);
        float8 products = as_float8(from_a << 16) * as_float8(from_b << 16) +
                          as_float8(from_a & 0xffff0000u) * as_float8(from_b & 0xffff0000u);
        sum += products.lo + products.hi;
    }
    sync_warp();
    return c + sum;
#endif
}

// Each half is all ones if that float's sign bit is set, else zeros.
INLINE uint sign_masks(float2 values) {
#if HAS_PTX
    uint masks;
    asm("prmt.b32 %0, %1, %2, 0xffbb;" : "=r"(masks) : "r"(as_uint(values.x)), "r"(as_uint(values.y)));
    return masks;
#else
    return (as_int(values.x) >> 31 & 0xffffu) | (as_int(values.y) >> 31 & 0xffff0000u);
#endif
}
