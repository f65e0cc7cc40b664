// The fastest that a device moves memory and multiplies: the yardsticks of `bench --variants`.
//
// Defines  VECTOR  the type that an item copies and multiplies

// Launch  one item per vector
__kernel void peak_copy(SLICE(const VECTOR, from), SLICE(VECTOR, to)) {
    START(to)[get_global_id(0)] = START(from)[get_global_id(0)];
}

// Twelve independent chains of multiply-adds, each `rounds` long.
__kernel void peak_multiply(SLICE(VECTOR, to), float factor, uint rounds) {
    VECTOR sums[12], total = 0.0f;
    EACH(chain, 12) sums[chain] = START(to)[chain];
    for (uint round = 0; round < rounds; round++) {
        EACH(chain, 12) sums[chain] = sums[chain] * factor + factor;
    }
    EACH(chain, 12) total += sums[chain];
    START(to)[12 + get_global_id(0)] = total;
}
