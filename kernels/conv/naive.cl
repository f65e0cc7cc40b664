// The definition of convolution: one value per work-item, for any geometry.

// Where a weight lies; `channel` counts within the filter's group.
INLINE int weight_place(Geometry g, int filter, int tap, int channel) {
    return g.groups == 1 ? (filter * g.size * g.size + tap) * g.padded_channels + channel
                         : (tap * (g.channels / g.groups) + channel) * g.padded_filters + filter;
}

// The input pixel that a tap of an output pixel reads, or -1 in the padding.
INLINE int tapped_pixel(Geometry g, int pixel, int tap) {
    int image = pixel / g.out_width / g.out_height;
    int row = pixel / g.out_width % g.out_height * g.stride - g.padding + tap / g.size * g.dilation;
    int column = pixel % g.out_width * g.stride - g.padding + tap % g.size * g.dilation;
    bool inside = row >= 0 && row < g.in_height && column >= 0 && column < g.in_width;
    return inside ? (image * g.in_height + row) * g.in_width + column : -1;
}

// Launch  one item per output pixel and padded filter
__kernel void conv_naive_forward(CONST_TENSOR(x), SLICE(const stored, w), SLICE(const float, bias),
                                 uint has_bias, TENSOR(y), Geometry g) {
    int filter = get_global_id(0) % g.padded_filters, pixel = get_global_id(0) / g.padded_filters;
    if (pixel >= g.batch * g.out_height * g.out_width) return;
    float sum = 0.0f;
    if (filter < g.filters) {
        int channels = g.channels / g.groups, first = filter / (g.filters / g.groups) * channels;
        for (int tap = 0; tap < g.size * g.size; tap++) {
            int source = tapped_pixel(g, pixel, tap);
            for (int c = 0; source >= 0 && c < channels; c++)
                sum += load1(AT(x, source, first + c)) * load1(START(w) + weight_place(g, filter, tap, c));
        }
        if (has_bias) sum += START(bias)[filter];
        sum = ACTIVATE(sum);
    }
    store1(AT(y, pixel, filter), sum);
}

// Launch  one item per input pixel and padded channel
__kernel void conv_naive_input_gradient(CONST_TENSOR(dy), SLICE(const stored, w), TENSOR(dx),
                                        uint accumulate, Geometry g) {
    int channel = get_global_id(0) % g.padded_channels, pixel = get_global_id(0) / g.padded_channels;
    if (pixel >= g.batch * g.in_height * g.in_width) return;
    int image = pixel / g.in_width / g.in_height;
    int channels = g.channels / g.groups, filters = g.filters / g.groups;
    float sum = accumulate ? load1(AT(dx, pixel, channel)) : 0.0f;
    for (int tap = 0; channel < g.channels && tap < g.size * g.size; tap++) {
        int row = pixel / g.in_width % g.in_height + g.padding - tap / g.size * g.dilation;
        int column = pixel % g.in_width + g.padding - tap % g.size * g.dilation;
        if (row < 0 || column < 0 || row % g.stride || column % g.stride) continue;
        row /= g.stride, column /= g.stride;
        if (row >= g.out_height || column >= g.out_width) continue;
        int source = (image * g.out_height + row) * g.out_width + column;
        for (int first = channel / channels * filters, f = first; f < first + filters; f++)
            sum += load1(AT(dy, source, f)) * load1(START(w) + weight_place(g, f, tap, channel % channels));
    }
    store1(AT(dx, pixel, channel), sum);
}

// Launch  one item per weight, padding included
// Order   rows are summed one at a time, which keeps a long sum accurate
__kernel void conv_naive_weight_gradient(CONST_TENSOR(x), CONST_TENSOR(dy), SLICE(float, dw),
                                         Geometry g, Clock clock) {
    int taps = g.size * g.size, channels = g.groups == 1 ? g.padded_channels : g.channels / g.groups;
    int id = get_global_id(0), c = id % channels, tap = id / channels % taps, filter = id / channels / taps;
    if (filter >= g.padded_filters) return;
    int channel = filter / (g.filters / g.groups) * channels + c;
    float sum = 0.0f;
    for (int row = 0; filter < g.filters && row < g.batch * g.out_height; row++) {
        float part = 0.0f;
        for (int pixel = row * g.out_width; pixel < (row + 1) * g.out_width; pixel++) {
            int source = tapped_pixel(g, pixel, tap);
            if (source >= 0) part += load1(AT(x, source, channel)) * load1(AT(dy, pixel, filter));
        }
        sum += part;
    }
    __global float *to = START(dw) + weight_place(g, filter, tap, c);
    *to = clock.accumulate ? *to + sum : sum;
}
