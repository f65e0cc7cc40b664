INLINE uint absorb(uint key, uint value) {
    key += 0x9e3779b9u * (value + 1);
    return SCRAMBLE(key);
}

// Zeroes each value of x whose 32-bit draw is under `threshold`, and multiplies the others by
// `scale`. A draw is a hash of the seed, step, layer, image and place, so no mask is stored.
//
// Writes  y, which may be x: the result, plus `term` if there is one
// Launch  a walk over y
__kernel void dropout(CONST_TENSOR(x), CONST_TENSOR(term), uint has_term, TENSOR(y), uint threshold,
                      float scale, uint layer, Clock clock, Walk walk) {
    uint key = absorb(absorb(absorb(0, clock.seed), clock.step), layer);
    WALK(at, walk) {
        float8 value = load8(AT(x, at.pixel, at.channel)), sum = 0.0f;
        if (has_term) sum = load8(AT(term, at.pixel, at.channel));
        uint place = (at.row * walk.width.value + at.column) * walk.vectors.value * 8 + at.channel;
        uint8 draw = absorb(key, clock.first_sample + at.image) ^ (place + as_uint8(ZERO_TO_SEVEN)) * 0x9e3779b9u;
        SCRAMBLE(draw);
        store8(AT(y, at.pixel, at.channel), select(sum + scale * value, sum, draw < threshold));
    }
}
