// An activation on its own.
//
// Defines  ACTIVATION
// Launch   a walk over z

__kernel void activation_forward(CONST_TENSOR(z), TENSOR(y), int channels, Walk walk) {
    WALK(at, walk) {
        float8 input = load8(AT(z, at.pixel, at.channel)), output = ACTIVATE(input);
        store8(AT(y, at.pixel, at.channel), select((float8)0.0f, output, at.channel + ZERO_TO_SEVEN < channels));
    }
}

// `z` is the input, or any values with the same slopes.
__kernel void activation_backward(CONST_TENSOR(z), CONST_TENSOR(dy), TENSOR(dz), Walk walk) {
    WALK(at, walk) {
        float8 input = load8(AT(z, at.pixel, at.channel));
        store8(AT(dz, at.pixel, at.channel), load8(AT(dy, at.pixel, at.channel)) * SLOPE(input));
    }
}
