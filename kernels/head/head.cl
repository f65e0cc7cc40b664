// What the heads share. A loss kernel writes δ, and leaves each group's costs for a later sum.
// Each head defines HEAD, the last arguments of all its kernels; see src/ops/head/kinds.rs.
//
// Defines  GROUP_SIZE, a power of two, which is 1 on a CPU
// Order    a fixed tree within each group, no atomics: repeatable on one device

// Mirrors `Truth` in src/ops/tensor.rs.
typedef struct { float x, y, w, h; uint class; } Truth;

// The arguments that every loss kernel starts with. `costs` is a column per group of a table whose
// rows, `cost_stride` apart, are the total and the box, object and class costs. A head whose
// box cost is a mean also counts each group's `positives`.
#define LOSS_ARGUMENTS                                                                           \
    CONST_TENSOR(x), TENSOR(dx), SLICE(const Truth, truths), SLICE(const uint, counts), uint max_boxes, \
        SLICE(float, costs), uint cost_stride, float cost_weight, SLICE(float, positives), Clock clock

#define EACH_OF_GROUP(i, count) for (int i = get_local_id(0); i < (count); i += GROUP_SIZE)

#if GROUP_SIZE > 1
#define SYNC(fence) barrier(fence)
#else
#define SYNC(fence)
#endif

// Every item gets the sum, or the maximum, of the group's values.
INLINE float4 combine(float4 value, bool maximum, __local float4 *shared) {
#if GROUP_SIZE > 1
    int item = get_local_id(0);
    shared[item] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = GROUP_SIZE / 2; reach > 0; reach /= 2) {
        if (item < reach) {
            float4 other = shared[item + reach];
            shared[item] = value = maximum ? fmax(value, other) : value + other;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    value = shared[0];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return value;
}

INLINE void write_costs(__global float *column, uint stride, float3 cost) {
    column[0] = cost.x + cost.y + cost.z;
    column[stride] = cost.x;
    column[2 * stride] = cost.y;
    column[3 * stride] = cost.z;
}

INLINE float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }

// What inference leaves for the host: a record for each box with a score over the threshold.
//
// Writes  records[count][5 + classes]: the slot's number over all heads and images, the box, and a
//         score for each class. There is room for every slot.
// Order   records are claimed with an integer atomic; the host sorts them by number

// `first` is this head's first slot among an image's `slots`.
#define DECODE_ARGUMENTS \
    CONST_TENSOR(x), SLICE(float, records), SLICE(uint, count), uint first, uint slots, float threshold

// Starts a record, and gives the place of its scores.
INLINE __global float *claim(__global float *records, __global uint *count, uint number, float4 box, int classes) {
    __global float *record = records + atomic_inc(count) * (5 + classes);
    *(__global uint *)record = number;
    vstore4(box, 0, record + 1);
    return record + 5;
}
