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

// Overwrites z with its δ.
__kernel void activation_backward(TENSOR(z), CONST_TENSOR(dy), Walk walk) {
    WALK(at, walk) {
        float8 input = load8(AT(z, at.pixel, at.channel));
        store8(AT(z, at.pixel, at.channel), load8(AT(dy, at.pixel, at.channel)) * SLOPE(input));
    }
}
