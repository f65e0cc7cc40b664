// Hopper's copy engine, barriers and warpgroup multiply, one function per PTX instruction.
// Shared memory is addressed by `uint`. A warpgroup is four consecutive warps.

// An instruction that only the sm_90a target has; `retarget` in src/opencl/program.rs enables it.
#define SM_90A "//sm_90a "

// Ends a kernel that has not been retargeted, which spares the driver compiling its body twice.
#define ONLY_ON_SM_90A asm volatile("exit; //until sm_90a")

#define ROUND_UP(value, step) (CEIL(value, step) * (step))

// Declares `name` as the address of `bytes` of shared memory, aligned as swizzled tiles must be.
#define SHARED(name, bytes)                    \
    __local uint4 name##_memory[(bytes) / 16 + 64]; \
    const uint name = ROUND_UP((uint)(size_t)name##_memory, 1024)

INLINE uint shared_load(uint address) {
    uint value;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

INLINE uint4 shared_load4(uint address) {
    uint x, y, z, w;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
    return (uint4)(x, y, z, w);
}

// Of each half.
INLINE uint larger_bf16(uint a, uint b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE uint sum_bf16(uint a, uint b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE void shared_store(uint address, uint value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Stores four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8, and holds, in
// `v`, columns 2 (l % 4) and the next of row l / 4 of each.
INLINE void store_matrices(uint address, uint4 v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Where a byte of a tile with rows of 32, 64 or 128 bytes lies under the swizzle of that width.
INLINE uint swizzled(uint offset, uint row_bytes) { return offset ^ (offset >> 3 & (row_bytes - 16)); }

INLINE uint from_lane(uint value, uint lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
    return value;
}

// This warp's index, as a value that the compiler knows all its lanes to share.
INLINE uint warp_index() { return from_lane(get_local_id(0) / 32, 0); }

// True in one lane of the warp, the same one each time.
INLINE bool elected() {
    uint chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

INLINE void sync_warp() { asm volatile("bar.warp.sync -1;" ::: "memory"); }

// A barrier for `count` of the group's items.
INLINE void sync_some(uint count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }

// Two warpgroups take turns: each waits under its own index until the other gives it the turn.
INLINE void turn_wait(uint warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(2 + warpgroup) : "memory"); }
INLINE void turn_give(uint warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 + warpgroup) : "memory"); }

// A bit for each lane of the warp.
INLINE uint lanes_where(bool holds) {
    uint mask;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }" : "=r"(mask) : "r"((uint)holds));
    return mask;
}

// A whole warpgroup lowers or raises its registers per item.
#define registers_release(count) asm volatile(SM_90A "setmaxnreg.dec.sync.aligned.u32 " #count ";")
#define registers_claim(count) asm volatile(SM_90A "setmaxnreg.inc.sync.aligned.u32 " #count ";")

// Makes this item's earlier writes to shared memory visible to the copy engine.
INLINE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A ring of `stages` buffers between one loading item and `readers` warps. Each stage has two
// barriers: `full` flips when its bytes have arrived, and `empty` when every warp has released it.
typedef struct {
    uint barriers, stages, stage, parity;
} Ring;
#define RING_BYTES 256 // The last word is spare.

INLINE void barrier_init(uint at, uint count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(count) : "memory");
}

INLINE void barrier_expect(uint at, uint bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
}

INLINE void barrier_wait(uint at, uint parity) {
    uint done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(at), "r"(parity) : "memory");
    } while (!done);
}

INLINE uint ring_full(Ring ring) { return ring.barriers + 16 * ring.stage; }
INLINE uint ring_empty(Ring ring) { return ring_full(ring) + 8; }

// Every item of the group calls this.
INLINE Ring ring_init(uint barriers, uint stages, uint readers) {
    if (get_local_id(0) < 2 * stages) {
        barrier_init(barriers + 8 * get_local_id(0), get_local_id(0) % 2 ? readers : 1);
        fence_for_copies();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return (Ring){barriers, stages, 0, 0};
}

INLINE void ring_advance(Ring *ring) {
    if (++ring->stage == ring->stages) ring->stage = 0, ring->parity ^= 1;
}

INLINE void ring_skip(Ring *ring, uint count) {
    ring->parity ^= (ring->stage + count) / ring->stages & 1;
    ring->stage = (ring->stage + count) % ring->stages;
}

// The loader waits for the current stage to be free, and announces what it will load there.
INLINE void ring_acquire(Ring ring, uint bytes) {
    barrier_wait(ring_empty(ring), ring.parity ^ 1);
    barrier_expect(ring_full(ring), bytes);
}

// A warp releases a stage, given by its `empty` barrier.
INLINE void ring_release(uint empty) {
    if (get_local_id(0) % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty) : "memory");
}

// A tensor map describes a tensor of four dimensions, and the box that one copy moves.
// Loads give zeros outside the tensor, and stores skip what falls outside.
#define MAP_BYTES 128
typedef ulong Map;

// A kernel's first argument, of MAP_COUNT maps, and the first of them.
#ifdef MAP_COUNT
typedef struct { uint4 words[MAP_COUNT * MAP_BYTES / 16]; } Maps;
#endif
#define FIRST_MAP(name, kernel) \
    Map name;                   \
    asm("cvta.param.u64 %0, " #kernel "_param_0;" : "=l"(name))

// A group needs this before it uses a map that lies in global memory.
INLINE void map_acquire(Map map) { asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory"); }

// Starts to fetch the 128 bytes at an address into the L2 cache.
INLINE void cache_line(__global const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

INLINE void map_prefetch(Map map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

INLINE void box_load(uint to, Map map, int4 at, uint full) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to), "l"(map), "r"(at.x), "r"(at.y),
                 "r"(at.z), "r"(at.w), "r"(full) : "memory");
}

INLINE void box_store(uint from, Map map, int4 at, bool add) {
#define BOX_OPERANDS "[%0, {%1, %2, %3, %4}], [%5];" ::"l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from) : "memory"
    if (add) asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile.bulk_group " BOX_OPERANDS);
    else asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group " BOX_OPERANDS);
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most `pending` of this item's stores still read shared memory.
#define box_stores_wait(pending) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory")

// Counts from 0 to `last` over all callers, and then starts again.
INLINE uint draw_number(__global uint *counter, uint last) {
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(last) : "l"(counter) : "memory");
    return last;
}

// Whoever sees the sum also sees what was written before it was added to.
INLINE void add_to_count(__global uint *counter, uint amount) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

// Waits for a count of at least `least`, and gives it. The copy engine then sees those writes too.
INLINE uint await_count(__global uint *counter, uint least) {
    uint count;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    while (count < least);
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return count;
}

// Waits until this item's stores are in memory, where other items can see them.
INLINE void box_stores_finish() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory"); }

// Loads what another group may have written in this launch.
INLINE uint4 load_fresh4(__global const void *at) {
    uint x, y, z, w;
    asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(at) : "memory");
    return (uint4)(x, y, z, w);
}

// Describes a swizzled operand with rows of `row_bytes`. Groups of eight rows are `group_bytes`
// apart. If rows run along m or n rather than k, the next such tile along it is `tile_bytes` away.
// The swizzle is a function of the address, so an operand may start at any row of a loaded box.
// Adding n / 16 to the result moves it by n bytes.
INLINE ulong operand(uint address, uint row_bytes, uint group_bytes, uint tile_bytes) {
    uint swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
    return upsample(group_bytes >> 4 | swizzle << 30, (address & 0x3ffff) >> 4 | tile_bytes >> 4 << 16);
}

// `d = a * b + (add ? d : 0)` for 64 rows, the host's choice of columns, and 16 values of k.
// Lane l of warp w has rows 16 w + l / 4 and that plus 8. Of column block j, d[4 j] and d[4 j + 1]
// are columns 8 j + 2 (l % 4) and the next in the first row; d[4 j + 2] and d[4 j + 3] in the second.
#define multiply(d, a, b, add) \
    asm volatile(SM_90A MULTIPLY_TEXT : ACCUMULATORS(d) : "l"(a), "l"(b), "r"((uint)(add)))

INLINE void multiplies_begin() { asm volatile(SM_90A "wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void multiplies_commit() { asm volatile(SM_90A "wgmma.commit_group.sync.aligned;" ::: "memory"); }
#define multiplies_wait(pending) asm volatile(SM_90A "wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

// Keeps the compiler from putting off the work behind a value, and holding its inputs meanwhile.
INLINE void compute_now(float4 *value) {
    float x = (*value).x, y = (*value).y, z = (*value).z, w = (*value).w;
    asm volatile("" : "+f"(x), "+f"(y), "+f"(z), "+f"(w));
    *value = (float4)(x, y, z, w);
}

// Keeps the compiler from reading accumulators before the wait that precedes this.
#define accumulators_ready(d) asm volatile("" : ACCUMULATORS(d)::"memory")
