// Moves weights between a grouped convolution and the dense ones that do its work. Each of those
// takes a bundle of groups, and has zeros where a filter and a channel are in different groups.
//
// Defines  VALUE, an integer type of the weights' size

// Filled in by src/ops/conv/grouped.rs. `channels` and `filters` are those of one group.
// The last bundle may be smaller than the others, which have `groups` groups.
typedef struct {
    uint taps, channels, filters, groups, all_filters, padded_filters, width, last, last_width;
} Bundles;

// Where a weight lies in dense[bundles][filters][taps][width], which the bundles fill without gaps.
INLINE uint dense_place(Bundles b, uint filter, uint tap, uint channel) {
    uint filters = b.groups * b.filters, bundle = min(filter / filters, b.last);
    uint width = bundle == b.last ? b.last_width : b.width;
    return bundle * filters * b.taps * b.width + ((filter - bundle * filters) * b.taps + tap) * width + channel;
}

// The first of a filter's channels within its bundle.
INLINE uint first_channel(Bundles b, uint filter) { return filter / b.filters % b.groups * b.channels; }

// Launch  one item per padded filter, tap and channel of the widest bundle
__kernel void conv_grouped_spread(SLICE(const VALUE, grouped), SLICE(VALUE, dense), Bundles b) {
    uint id = get_global_id(0), channel = id % b.width, tap = id / b.width % b.taps, filter = id / b.width / b.taps;
    if (filter >= b.padded_filters || (filter >= b.last * b.groups * b.filters && channel >= b.last_width)) return;
    uint own = channel - first_channel(b, filter);
    bool is_weight = filter < b.all_filters && own < b.channels;
    START(dense)[dense_place(b, filter, tap, channel)] =
        is_weight ? START(grouped)[(tap * b.channels + own) * b.padded_filters + filter] : 0;
}

// Writes  the gradient grouped[taps][channels][padded_filters], overwritten or added to as the clock says
// Launch  one item per value of that
__kernel void conv_grouped_collect(SLICE(const float, dense), SLICE(float, grouped), Bundles b, Clock clock) {
    uint id = get_global_id(0), filter = id % b.padded_filters, row = id / b.padded_filters;
    if (row >= b.taps * b.channels) return;
    uint place = dense_place(b, filter, row / b.channels, first_channel(b, filter) + row % b.channels);
    float sum = filter < b.all_filters ? START(dense)[place] : 0.0f;
    START(grouped)[id] = clock.accumulate ? START(grouped)[id] + sum : sum;
}
