// Reductions of each row of an array, by one work-item or by a tree in local memory.
//
// Defines  ITEMS    the size of a work-group, a power of two
//          ARG_MAX  1 to find the first largest value and its index, 0 to sum
// Launch   [groups for a row, rows] work-groups
// Edges    any length. An empty row sums to 0, and its largest value is -infinity at index -1.
//          NaN is larger than any number.
// Order    fixed for one launch size

#if ARG_MAX
typedef struct { float value; uint index; } Partial;
#define NOTHING ((Partial){-INFINITY, UINT_MAX})
INLINE Partial lift(float value, uint index) { return (Partial){value, index}; }
INLINE Partial combine(Partial a, Partial b) {
    bool tie = a.value == b.value || (isnan(a.value) && isnan(b.value));
    return (tie ? a.index < b.index : isnan(a.value) || a.value > b.value) ? a : b;
}
#else
typedef float Partial;
#define NOTHING 0.0f
INLINE Partial lift(float value, uint index) { return value; }
INLINE Partial combine(Partial a, Partial b) { return a + b; }
#endif

#define ROW ((uint)get_group_id(1))
#define KERNEL __kernel GROUP(ITEMS, 1) void
// Every kernel's arguments. The `last` launch writes the results; the `first` reads plain values.
#define ARGUMENTS SLICE(float, from), SLICE(float, to), uint length, uint first, uint last, Clock clock

// Writes this group's result. Sums add to an earlier mini-batch's if the clock says so.
#define FINISH(result) finish((__global Partial *)START(to), result, !ARG_MAX && last && clock.accumulate)
INLINE void finish(__global Partial *to, Partial result, bool add) {
    to += ROW * get_num_groups(0) + get_group_id(0);
    *to = add ? combine(*to, result) : result;
}

INLINE Partial element(__global const float *from, uint length, bool first, uint at) {
    if (at >= length) return NOTHING;
    return first ? lift(from[ROW * length + at], at) : ((__global const Partial *)from)[ROW * length + at];
}

// What this item's strided share comes to. Eight loads are in flight at once.
INLINE Partial item_total(__global const float *from, uint length, bool first) {
    Partial total = NOTHING;
    for (uint at = get_group_id(0) * 8 * ITEMS + get_local_id(0); at < length; at += 8 * get_global_size(0)) {
        Partial round[8];
        EACH(u, 8) round[u] = element(from, length, first, at + u * ITEMS);
#pragma unroll
        for (uint u = 1; u < 8; u++) round[0] = combine(round[0], round[u]);
        total = combine(total, round[0]);
    }
    return total;
}

// What the whole group's values come to, for its first item.
INLINE Partial group_total(Partial mine, __local Partial *shares) {
    uint item = get_local_id(0);
    for (uint span = ITEMS / 2; span > 0; span /= 2) {
        if (item >= span && item < 2 * span) shares[item] = mine;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < span) mine = combine(mine, shares[item + span]);
    }
    return mine;
}

// reduce_serial: the definition. ITEMS is 1, and a row has one group.
KERNEL reduce_serial(ARGUMENTS) {
    Partial total = NOTHING;
    for (uint at = 0; at < length; at++) total = combine(total, element(START(from), length, first, at));
    FINISH(total);
}

// reduce_tree: items combine while they load, and a tree combines the items.
KERNEL reduce_tree(ARGUMENTS) {
    __local Partial shares[ITEMS];
    Partial total = group_total(item_total(START(from), length, first), shares);
    if (get_local_id(0) == 0) FINISH(total);
}

// reduce_multipass: the tree alone, on two values an item.
KERNEL reduce_multipass(ARGUMENTS) {
    __local Partial shares[ITEMS];
    uint at = get_group_id(0) * 2 * ITEMS + get_local_id(0);
    Partial low = element(START(from), length, first, at);
    Partial total = group_total(combine(low, element(START(from), length, first, at + ITEMS)), shares);
    if (get_local_id(0) == 0) FINISH(total);
}
