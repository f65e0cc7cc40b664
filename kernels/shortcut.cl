// y = x + from, over the first `channels`. A larger `from` is read at every `step`-th pixel, and a
// smaller one is added at every `gap`-th.
//
// Reads   x if `has_x`, else zeros. It may be y itself.
// Launch  a walk over y
__kernel void shortcut(CONST_TENSOR(x), uint has_x, CONST_TENSOR(from), TENSOR(y), int channels,
                       int step, Divisor gap, Extent source, Walk walk) {
    WALK(at, walk) {
        int row = quotient(at.row, gap), column = quotient(at.column, gap);
        bool meets = at.channel < channels && row * gap.value == at.row && column * gap.value == at.column &&
                     row * step < source.height && column * step < source.width;
        float8 own = 0.0f, other = 0.0f;
        if (has_x) own = load8(AT(x, at.pixel, at.channel));
        if (meets) other = load8(AT(from, pixel_at(source, at.image, row * step, column * step), at.channel));
        store8(AT(y, at.pixel, at.channel), select(own, own + other, at.channel + ZERO_TO_SEVEN < channels));
    }
}
