// sum_parts: the second stage of a weight gradient whose sum was split.
//
// Reads    partials[parts][vectors], as float4
// Writes   gradient[vectors], overwritten or added to as the clock says
// Launch   `sharers` items per vector; a power of two that divides GROUP_SIZE
// Order    each sharer adds every `sharers`-th part, and the first adds the sharers in order
__kernel GROUP(GROUP_SIZE, 1) void sum_parts(SLICE(const float, partials), SLICE(float, gradient),
                                             uint vectors, uint parts, uint sharers, Clock clock) {
    __local float4 shares[GROUP_SIZE];
    uint item = get_local_id(0), width = GROUP_SIZE / sharers;
    uint sharer = item / width, vector = get_group_id(0) * width + item % width;
    __global const float4 *from = (__global const float4 *)START(partials) + vector;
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
    __global float4 *to = (__global float4 *)START(gradient) + vector;
    *to = clock.accumulate ? *to + sum : sum;
}
