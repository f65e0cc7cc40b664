// The sizes of a convolution. Mirrors `ConvShape` in src/ops/conv/shape.rs.
typedef struct {
    int batch, in_height, in_width, channels, padded_channels;
    int out_height, out_width, filters, padded_filters;
    int size, stride, padding, dilation, groups;
} Geometry;
