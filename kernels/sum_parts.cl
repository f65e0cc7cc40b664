// The second stage of a gradient whose sum was split between work-groups.
//
// Reads    partials[parts][vectors], as float4
// Writes   gradient[vectors], overwritten or added to as the clock says
// Launch   `sharers` items per vector; a power of two that divides GROUP_SIZE
// Order    each sharer adds every `sharers`-th part, and the first adds the sharers in order
INLINE void add_parts(__global const float *partials, __global float *gradient, uint vectors,
                      uint parts, uint sharers, uint group, bool accumulate, __local float4 *shares) {
    uint item = get_local_id(0), width = GROUP_SIZE / sharers;
    uint sharer = item / width, vector = group * width + item % width;
    __global const float4 *from = (__global const float4 *)partials + vector;
    float4 sum = 0.0f;
    if (vector < vectors) {
#pragma unroll 4
        for (uint part = sharer; part < parts; part += sharers) sum += from[part * vectors];
    }
#if !IS_CPU
    shares[item] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (sharer > 0 || vector >= vectors) return;
    for (uint other = 1; other < sharers; other++) sum += shares[item + other * width];
    __global float4 *to = (__global float4 *)gradient + vector;
    *to = accumulate ? *to + sum : sum;
}

__kernel GROUP(GROUP_SIZE, 1) void sum_parts(SLICE(const float, partials), SLICE(float, gradient),
                                             uint vectors, uint parts, uint sharers, Clock clock) {
    __local float4 shares[GROUP_SIZE];
    add_parts(START(partials), START(gradient), vectors, parts, sharers, get_group_id(0),
              clock.accumulate, shares);
}

// Each group has a task: the offsets of its two arrays, and then the rest of `add_parts`' sizes.
__kernel GROUP(GROUP_SIZE, 1) void sum_many_parts(SLICE(const uint8, tasks), SLICE(const float, partials),
                                                  SLICE(float, gradients), Clock clock) {
    __local float4 shares[GROUP_SIZE];
    uint8 task = START(tasks)[get_group_id(0)];
    add_parts(START(partials) + task.s0, START(gradients) + task.s1, task.s2, task.s3, task.s4, task.s5,
              clock.accumulate, shares);
}
