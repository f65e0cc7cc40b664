// conv_pack: lays out weights as the right matrix of a gathered product.
//
// Reads    w[filters][taps][channels]; tap (i, j) of the gather is tap
//          first_tap + i * tap_down + j * tap_across there
// Writes   packed[panels][depth][width]: a row for each column of the left matrix, and a column for
//          each channel of `to`, cut into panels; zeros beyond either
// Launch   one item per 4x4 block
__kernel void conv_pack(SLICE(const float, w), SLICE(float, packed), Gather g, uint forward,
                        uint taps, uint first_tap, uint tap_down, uint tap_across, uint panels,
                        uint depth, uint width) {
    uint id = get_global_id(0), across = id % (width / 4) * 4, line = id / (width / 4) * 4;
    uint panel = line / depth, row = line - panel * depth, column = panel * width + across;
    if (panel >= panels) return;
    float4 a = 0.0f, b = 0.0f, c = 0.0f, d = 0.0f;
    if (row < gathered_count(g) && column < g.to_padded) {
        uint index = row / g.from_padded, channel = row - index * g.from_padded;
        uint tap =
            first_tap + index / g.taps_across * tap_down + index % g.taps_across * tap_across;
        uint channels = forward ? g.from_padded : g.to_padded, step = taps * channels;
        __global const float *from = START(w) + tap * channels +
                                     (forward ? column * step + channel : channel * step + column);
        a = load4(from), b = load4(from + step);
        c = load4(from + 2 * step), d = load4(from + 3 * step);
    }
    __global float *to = START(packed) + (line * width + across);
    store4(to, forward ? (float4)(a.x, b.x, c.x, d.x) : a);
    store4(to + width, forward ? (float4)(a.y, b.y, c.y, d.y) : b);
    store4(to + 2 * width, forward ? (float4)(a.z, b.z, c.z, d.z) : c);
    store4(to + 3 * width, forward ? (float4)(a.w, b.w, c.w, d.w) : d);
}
