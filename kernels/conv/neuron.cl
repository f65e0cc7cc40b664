// A connected layer: x[batch][channels] times w[filters][channels], both padded to 8.
//
// Defines  GROUP_SIZE, a power of two; ACTIVATION

#define IMAGES 8

INLINE float total(float8 v) { return v.s0 + v.s1 + v.s2 + v.s3 + v.s4 + v.s5 + v.s6 + v.s7; }

// Launch  one group per padded neuron and IMAGES images, which share one reading of its weights
// Order   each item adds a strided share of the inputs, and a tree in local memory adds the items
__kernel GROUP(GROUP_SIZE, 1) void conv_neuron_forward(CONST_TENSOR(x), SLICE(const stored, w), SLICE(const float, bias),
                                                       uint has_bias, TENSOR(y), Geometry g) {
    __local float shares[IMAGES][GROUP_SIZE];
    int item = get_local_id(0), neuron = get_group_id(0), first = get_group_id(1) * IMAGES;
    int images = min(IMAGES, g.batch - first);
    float sums[IMAGES] = {0.0f};
    for (int channel = 8 * item; channel < g.padded_channels; channel += 8 * GROUP_SIZE) {
        float8 weights = load8(START(w) + neuron * g.padded_channels + channel);
        EACH(i, IMAGES) if (i < images) sums[i] += total(weights * load8(AT(x, first + i, channel)));
    }
    EACH(i, IMAGES) shares[i][item] = sums[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = GROUP_SIZE / 2; reach > 0; reach /= 2) {
        for (int i = 0; item < reach && i < images; i++) shares[i][item] += shares[i][item + reach];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int i = item; i < images; i += GROUP_SIZE) {
        float sum = shares[i][0] + (has_bias ? START(bias)[neuron] : 0.0f);
        store1(AT(y, first + i, neuron), neuron < g.filters ? ACTIVATE(sum) : 0.0f);
    }
}

// Launch  one item per image and 8 inputs
__kernel void conv_neuron_input_gradient(CONST_TENSOR(dy), SLICE(const stored, w), TENSOR(dx), uint accumulate,
                                         Geometry g) {
    int vectors = g.padded_channels / 8, image = get_global_id(0) / vectors, channel = get_global_id(0) % vectors * 8;
    if (image >= g.batch) return;
    float8 sum = accumulate ? load8(AT(dx, image, channel)) : (float8)(0.0f);
#pragma unroll 8
    for (int neuron = 0; neuron < g.padded_filters; neuron++)
        sum += load1(AT(dy, image, neuron)) * load8(START(w) + neuron * g.padded_channels + channel);
    store8(AT(dx, image, channel), sum);
}

// Launch  one item per padded neuron and 8 inputs
__kernel void conv_neuron_weight_gradient(CONST_TENSOR(x), CONST_TENSOR(dy), SLICE(float, dw), Geometry g, Clock clock) {
    int vectors = g.padded_channels / 8, neuron = get_global_id(0) / vectors, channel = get_global_id(0) % vectors * 8;
    if (neuron >= g.padded_filters) return;
    __global float *to = START(dw) + neuron * g.padded_channels + channel;
    float8 sum = 0.0f;
#pragma unroll 4
    for (int image = 0; image < g.batch; image++) sum += load1(AT(dy, image, neuron)) * load8(AT(x, image, channel));
    *(__global float8 *)to = clock.accumulate ? *(__global float8 *)to + sum : sum;
}
