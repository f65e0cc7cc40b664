// Copies or adds the channels `from[first + shift, end + shift)` to `to[first, end)`, and gives zero
// to the channels from `end` to `zeros_end`. Other channels keep their values. `aligned` says that
// whole vectors of `from` line up with those of `to`.
//
// Launch  a walk over the vectors of `to` that change, which start at its channel 0
__kernel void copy_channels(CONST_TENSOR(from), TENSOR(to), int first, int end, int zeros_end,
                            int shift, uint aligned, uint accumulate, Walk walk) {
    WALK(at, walk) {
        __global stored *target = AT(to, at.pixel, at.channel);
        if (aligned && at.channel + 8 <= end) {
            put8(target, load8(AT(from, at.pixel, at.channel + shift)), accumulate);
        } else {
            int8 channel = at.channel + ZERO_TO_SEVEN, changes = channel >= first & channel < zeros_end;
            float values[8];
            EACH(lane, 8) {
                int c = at.channel + lane;
                values[lane] = c >= first && c < end ? load1(AT(from, at.pixel, c + shift)) : 0.0f;
            }
            float8 value = vload8(0, values);
            if (accumulate || !all(changes)) {
                float8 old = load8(target);
                value = select(old, accumulate ? old + value : value, changes);
            }
            store8(target, value);
        }
    }
}

// Launch  a walk over x
__kernel void zero_channels(TENSOR(x), Walk walk) {
    WALK(at, walk) store8(AT(x, at.pixel, at.channel), 0.0f);
}
