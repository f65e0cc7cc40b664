// The second stage of a gradient whose sum was split between work-groups.
//
// Reads    a task for each group; in its partials, [parts][vectors] of float4
// Writes   in its gradients, [vectors]: overwritten, or added to as the clock says
// Launch   `sharers` items per vector; a power of two that divides GROUP_SIZE
// Order    each sharer adds every `sharers`-th part, and the first adds the sharers in order

typedef struct __attribute__((aligned(32))) { uint from, to, vectors, parts, sharers, group; } Task;

__kernel GROUP(GROUP_SIZE, 1) void sum_parts(SLICE(const Task, tasks), SLICE(const float, partials),
                                             SLICE(float, gradients), Clock clock) {
    __local float4 shares[GROUP_SIZE];
    const Task task = START(tasks)[get_group_id(0)];
    uint item = get_local_id(0), vectors = task.vectors, sharers = task.sharers, width = GROUP_SIZE / sharers;
    uint sharer = item / width, vector = task.group * width + item % width;
    __global const float4 *from = (__global const float4 *)(START(partials) + task.from) + vector;
    float4 sum = 0.0f;
    if (vector < vectors) {
#pragma unroll 4
        for (uint part = sharer; part < task.parts; part += sharers) sum += from[part * vectors];
    }
#if !IS_CPU
    shares[item] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (sharer > 0 || vector >= vectors) return;
    for (uint other = 1; other < sharers; other++) sum += shares[item + other * width];
    __global float4 *to = (__global float4 *)(START(gradients) + task.to) + vector;
    *to = clock.accumulate ? *to + sum : sum;
}
