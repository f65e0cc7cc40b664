// Fills and inspects the arrays of a trial, so that one of any size costs the host almost nothing.

// Mirrors `Array` in src/verify/array.rs. The buffer holds `len` values, and all that are not in the
// padded rows and channels are guards.
typedef struct {
    uint len, offset, stride, rows, padded_rows, channels, padded, is_bf16, seed, bits;
    float centre, spread, guard, padding;
} Array;

#define WRONG_GUARD 0
#define WRONG_PADDING 1
#define NOT_FINITE 2

INLINE float noise(Array a, uint index) {
    uint x = index + a.seed * 0x9e3779b9u;
    SCRAMBLE(x), x >>= 32 - a.bits;
    float unit = (float)((int)(2 * x + 1) - (1 << a.bits)) * as_float((127 - a.bits) << 23);
    return fma(unit, a.spread, a.centre);
}

INLINE float value_at(__global const uint *buffer, Array a, uint at) {
    return as_float(a.is_bf16 ? (uint)((__global const ushort *)buffer)[at] << 16 : buffer[at]);
}

// What a place is for, named by the fault that it can have; and the index of a value.
INLINE uint2 role(Array a, uint at) {
    uint row = (at - a.offset) / a.stride, channel = (at - a.offset) % a.stride;
    if (at < a.offset || row >= a.padded_rows || channel >= a.padded) return (uint2)(WRONG_GUARD, 0);
    bool is_value = row < a.rows && channel < a.channels;
    return (uint2)(is_value ? NOT_FINITE : WRONG_PADDING, row * a.channels + channel);
}

// Launch  one item per place
__kernel void verify_fill(SLICE(uint, buffer), Array a) {
    uint at = get_global_id(0);
    if (at >= a.len) return;
    uint2 kind = role(a, at);
    float value = kind.x == WRONG_GUARD ? a.guard : kind.x == WRONG_PADDING ? a.padding : noise(a, kind.y);
    if (a.is_bf16) ((__global ushort *)START(buffer))[at] = pack_bf16(value, 0.0f);
    else START(buffer)[at] = as_uint(value);
}

// Writes  faults[3]: the first place with each kind of fault, where that is lower than before
// Launch  one item per place
__kernel void verify_scan(SLICE(const uint, buffer), Array a, uint finite, SLICE(uint, faults)) {
    uint at = get_global_id(0);
    if (at >= a.len) return;
    uint kind = role(a, at).x;
    float value = value_at(START(buffer), a, at);
    bool sound = kind == WRONG_GUARD     ? value == a.guard || (isnan(value) && isnan(a.guard))
                 : kind == WRONG_PADDING ? value == 0.0f
                                         : isfinite(value) || !finite;
    if (!sound) atomic_min(START(faults) + kind, at);
}

// Launch  one item per sample
__kernel void verify_gather(SLICE(const uint, buffer), Array a, SLICE(const uint2, samples),
                            uint count, SLICE(float, values)) {
    uint id = get_global_id(0);
    if (id >= count) return;
    uint2 sample = START(samples)[id];
    START(values)[id] = value_at(START(buffer), a, a.offset + sample.x * a.stride + sample.y);
}
