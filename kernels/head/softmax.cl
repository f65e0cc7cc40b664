// A classifier's head. Each run of `span` classes has a softmax of its own.
//
// Launch  one group per image

typedef struct { int classes, padded, span; float sharpness, label_smoothing; } Softmax;
#define HEAD Softmax head

// A run's largest score, and the logarithm of the sum of exponentials relative to it.
INLINE float2 softmax_terms(Softmax head, __global const stored *scores, __local float4 *shared) {
    float largest = -INFINITY, sum = 0.0f;
    EACH_OF_GROUP(c, head.span) largest = fmax(largest, load1(scores + c));
    largest = combine(largest, true, shared).x;
    EACH_OF_GROUP(c, head.span) sum += exp((load1(scores + c) - largest) * head.sharpness);
    return (float2)(largest, log(combine(sum, false, shared).x));
}

INLINE float log_probability(Softmax head, float score, float2 terms) {
    return (score - terms.x) * head.sharpness - terms.y;
}

INLINE void clear_padding(Softmax head, __global stored *values) {
    EACH_OF_GROUP(c, head.padded - head.classes) store1(values + head.classes + c, 0.0f);
}

// Writes  dx, costs. An image without a truth has neither.
__kernel GROUP(GROUP_SIZE, 1) void softmax_loss(LOSS_ARGUMENTS, HEAD) {
    __local float4 shared[GROUP_SIZE];
    int image = get_group_id(0);
    bool labelled = START(counts)[image] > 0;
    uint class = labelled ? START(truths)[image * max_boxes].class : 0;
    float floor = head.label_smoothing / max(head.classes - 1, 1), cost = 0.0f;
    for (int first = 0; first < head.classes; first += head.span) {
        float2 terms = softmax_terms(head, AT(x, image, first), shared);
        EACH_OF_GROUP(c, head.span) {
            float target = first + c == class ? 1.0f - head.label_smoothing : floor;
            float logarithm = log_probability(head, load1(AT(x, image, first + c)), terms);
            store1(AT(dx, image, first + c), labelled ? target - exp(logarithm) : 0.0f);
            if (labelled && target != 0.0f) cost -= logarithm;
        }
    }
    clear_padding(head, AT(dx, image, 0));
    cost = cost_weight * combine(cost, false, shared).x;
    if (get_local_id(0) == 0) write_costs(START(costs) + image, cost_stride, (float3)(0.0f, 0.0f, cost));
}

__kernel GROUP(GROUP_SIZE, 1) void softmax_activate(CONST_TENSOR(x), TENSOR(y), HEAD) {
    __local float4 shared[GROUP_SIZE];
    int image = get_group_id(0);
    for (int first = 0; first < head.classes; first += head.span) {
        float2 terms = softmax_terms(head, AT(x, image, first), shared);
        EACH_OF_GROUP(c, head.span)
            store1(AT(y, image, first + c), exp(log_probability(head, load1(AT(x, image, first + c)), terms)));
    }
    clear_padding(head, AT(y, image, 0));
}

// Writes  a record for each image, whose box is the whole of it; see head.cl
__kernel GROUP(GROUP_SIZE, 1) void softmax_decode(DECODE_ARGUMENTS, HEAD) {
    __local float4 shared[GROUP_SIZE];
    int image = get_group_id(0);
    __global float *record = START(records) + image * (5 + head.classes);
    for (int start = 0; start < head.classes; start += head.span) {
        float2 terms = softmax_terms(head, AT(x, image, start), shared);
        EACH_OF_GROUP(c, head.span)
            record[5 + start + c] = exp(log_probability(head, load1(AT(x, image, start + c)), terms));
    }
    if (get_local_id(0) == 0) {
        *(__global uint *)record = image;
        vstore4((float4)(0.5f, 0.5f, 1.0f, 1.0f), 0, record + 1);
        atomic_inc(START(count));
    }
}
