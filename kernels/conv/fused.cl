// Batch norm as a convolution applies it to what it loads; see batchnorm/formulas.cl.
//
// Defines  X_NORM        1 if x is the previous layer's z, and still wants its batch norm and
//          X_ACTIVATION  activation. Then dx is the δ of that activation's input.
//          ACTIVATION    what lies between this layer's batch norm and dy

#define X_ACTIVATE(x) PASTE(X_ACTIVATION, value)(x)
#define X_SLOPE(x) PASTE(X_ACTIVATION, slope)(x)

// normalised = gain z + shift, and δz = gain g + slope z + offset
typedef struct { lanes mean, gain, shift, slope, offset; } Folded;

INLINE Folded fold(__global const float *statistics, uint padded) {
    Folded f = {load_lanes(statistics), load_lanes(statistics + padded)};
    f.shift = load_lanes(statistics + 2 * padded) - f.mean * f.gain;
    return f;
}

INLINE Folded fold_backward(__global const float *statistics, __global const float *coefficients, uint padded) {
    Folded f = fold(statistics, padded);
    f.slope = load_lanes(coefficients + padded);
    f.offset = load_lanes(coefficients) - f.slope * f.mean;
    return f;
}

INLINE lanes input_value(lanes x, Folded f) {
    lanes normalised = f.gain * x + f.shift;
    return X_NORM ? X_ACTIVATE(normalised) : x;
}

INLINE lanes output_delta(lanes dy, lanes z, Folded f) {
    lanes normalised = f.gain * z + f.shift;
    return f.gain * (dy * SLOPE(normalised)) + (f.slope * z + f.offset);
}

// Takes the δ of an input value back through its activation, and adds it to the backward sums.
INLINE lanes input_delta(lanes delta, lanes x, Folded f, lanes sums[2]) {
    lanes normalised = f.gain * x + f.shift, g = delta * X_SLOPE(normalised);
    sums[0] += g, sums[1] += g * (x - f.mean);
    return g;
}
