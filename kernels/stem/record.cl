// What the first layer's kernels share. A patch is the input of one output: [3][3][4] values.

#define PATCH 36
// The floats in which one part of the pixels leaves its sums for one filter, a patch first.
#define RECORD 40
