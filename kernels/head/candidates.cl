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
