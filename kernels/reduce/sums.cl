// The reductions that only sum. tree.cl gives the defines, arguments and edge cases.

// reduce_kahan: one item, which carries the rounding error of each addition into the next.
KERNEL reduce_kahan(ARGUMENTS) {
    float total = 0.0f, lost = 0.0f;
    for (uint at = 0; at < length; at++) {
        float next = START(from)[ROW * length + at] + lost, sum = total + next;
        lost = isfinite(sum) ? next - (sum - total) : 0.0f;
        total = sum;
    }
    FINISH(total);
}

// reduce_halving: adds the upper half of the `left` values of a row onto the lower half, in place.
// The middle one of an odd count is carried. No item reads what another writes.
//
// Launch   one item per value of the lower half
KERNEL reduce_halving(ARGUMENTS, uint left) {
    __global float *row = START(from) + ROW * length;
    uint at = get_global_id(0);
    if (at < left / 2) row[at] += row[at + (left + 1) / 2];
    if (last && at == 0) FINISH(length > 0 ? row[0] : 0.0f);
}

// reduce_vector: ITEMS is 1, and each group sums a contiguous block in wide vectors.
KERNEL reduce_vector(ARGUMENTS) {
    uint block = ((length + get_num_groups(0) - 1) / get_num_groups(0) + 63) / 64 * 64;
    uint at = min((uint)get_group_id(0) * block, length), end = min(at + block, length);
    __global const float *row = START(from) + ROW * length;
    float16 wide = 0.0f;
    for (; at + 64 <= end; at += 64)
        wide += (vload16(0, row + at) + vload16(1, row + at)) + (vload16(2, row + at) + vload16(3, row + at));
    float8 eight = wide.lo + wide.hi;
    for (; at + 8 <= end; at += 8) eight += vload8(0, row + at);
    float4 four = eight.lo + eight.hi;
    float tail = 0.0f;
    for (; at < end; at++) tail += row[at];
    FINISH((four.x + four.y) + (four.z + four.w) + tail);
}

// reduce_atomic: each group adds its sum to a 64-bit fixed-point number, so order does not matter.
//
// Keeps    state[rows][3]: the fraction word, the integer word and a tally, all zero between launches
// Launch   at most 255 groups for a row
// Edges    a sum of 2^31 or more in size, of a group or of the row, comes out as infinity
//
// The tally's bytes count the groups that are done, those at +infinity, those at -infinity (NaN is
// both) and the carries out of the integer word. Each atomic needs the result of the one before,
// so the group that completes the tally finds every addition made.
KERNEL reduce_atomic(ARGUMENTS, SLICE(uint, state)) {
    __local float shares[ITEMS];
    float sum = group_total(item_total(START(from), length, true), shares);
    if (get_local_id(0) > 0) return;
    volatile __global uint *words = START(state) + 3 * ROW;
    bool above = !(sum < 0x1p31f), below = !(sum > -0x1p31f), negative = sum < 0.0f;
    float size = above || below ? 0.0f : fabs(sum);
    uint fraction = (uint)rint((size - floor(size)) * 0x1p32f), integer = (uint)size;
    negative = negative && (fraction | integer) != 0;
    if (negative) integer = ~integer + (fraction == 0), fraction = -fraction;

    uint carry = atomic_add(words, fraction) + fraction < fraction;
    uint before = atomic_add(words + 1, integer + carry);
    carry = before + integer < before || before + integer + carry < carry;
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    uint mine = 1 + (above << 8) + (below << 16) + ((carry - negative) << 24);
    uint tally = atomic_add(words + 2, mine) + mine;
    if ((tally & 255) < get_num_groups(0)) return;

    mem_fence(CLK_GLOBAL_MEM_FENCE);
    fraction = atomic_xchg(words, 0), integer = atomic_xchg(words + 1, 0), atomic_xchg(words + 2, 0);
    int beyond = ((int)tally >> 24) - ((int)integer >> 31);
    negative = (int)integer < 0;
    if (negative) integer = ~integer + (fraction == 0), fraction = -fraction;
    size = (float)integer + (float)fraction * 0x1p-32f;
    sum = beyond != 0 ? (beyond > 0 ? INFINITY : -INFINITY) : negative ? -size : size;
    above = (tally >> 8 & 255) != 0, below = (tally >> 16 & 255) != 0;
    if (above || below) sum = above && below ? NAN : above ? INFINITY : -INFINITY;
    START(to)[ROW] = clock.accumulate ? START(to)[ROW] + sum : sum;
}
