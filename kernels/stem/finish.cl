// The first layer's last stages, which add up the parts' records for one filter each.
//
// Defines  FINISH_ITEMS, the size of a group
// Launch   a group for each padded filter
// Order    fixed

#define VECTORS (RECORD / 4)
#define SHARERS (FINISH_ITEMS < 8 * VECTORS ? 8 : FINISH_ITEMS / VECTORS)

typedef struct {
    float4 shares[3][SHARERS * VECTORS];
    float totals[3][RECORD], weights[PATCH];
} Sums;

// Starts the sum of one row of `records` as `totals[slot]`.
INLINE void add_parts(__local Sums *sums, int slot, __global const float *records, int row, int parts) {
    __global const float4 *from = (__global const float4 *)records + row * parts * VECTORS;
    for (int first = get_local_id(0); first < SHARERS * VECTORS; first += FINISH_ITEMS) {
        float4 sum = 0.0f;
#pragma unroll 8
        for (int i = first; i < parts * VECTORS; i += SHARERS * VECTORS) sum += from[i];
        sums->shares[slot][first] = sum;
    }
}

// Completes the first `slots` totals, of which 0 is Σ z p and 1 is Σ p, and gives Σ z.
INLINE float add_records(__local Sums *sums, int slots, __global const stored *w, __global const float *projections, int parts) {
    int item = get_local_id(0), filter = get_group_id(0);
    for (int k = item; k < PATCH; k += FINISH_ITEMS) sums->weights[k] = load1(w + filter * PATCH + k);
    add_parts(sums, 0, projections, filter, parts);
    add_parts(sums, 1, projections, get_num_groups(0), parts);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item; i < slots * RECORD; i += FINISH_ITEMS) {
        float sum = 0.0f;
        for (int sharer = 0; sharer < SHARERS; sharer++) sum += ((__local float *)sums->shares[i / RECORD])[sharer * RECORD + i % RECORD];
        sums->totals[i / RECORD][i % RECORD] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float sum_z = 0.0f;
    for (int k = 0; k < PATCH; k++) sum_z += sums->weights[k] * sums->totals[1][k];
    return sum_z;
}

// Σ (v - mean) p, from Σ v p in `slot`.
INLINE float centred(__local const Sums *sums, int slot, float mean, int k) {
    return fma(-mean, sums->totals[1][k], sums->totals[slot][k]);
}

// Σ (v - mean) z.
INLINE float centred_with_z(__local const Sums *sums, int slot, float mean) {
    float sum = 0.0f;
    for (int k = 0; k < PATCH; k++) sum += sums->weights[k] * centred(sums, slot, mean, k);
    return sum;
}

// stem_finish: the gradients of the weights, scales and biases.
//
// Batch norm makes δz = gain g + slope (z - mean) + offset (see formulas.cl), which is linear in g
// and z. So Σ δz p follows from Σ g p, Σ z p and Σ p, and Σ g z is w · Σ g p.
//
// Reads    w, statistics, the records of project.cl, and `partials` of Σ g p and then Σ g
// Writes   dw and the arrays of formulas.cl, overwritten or added to as the clock says
__kernel GROUP(FINISH_ITEMS, 1) void stem_finish(SLICE(const stored, w), SLICE(const float, projections), int gram_parts,
                                                 SLICE(const float, partials), int parts, SLICE(float, dw), BACKWARD_ARRAYS) {
    __local Sums sums;
    int item = get_local_id(0), filter = get_group_id(0), filters = get_num_groups(0);
    Statistics s = get_statistics(START(statistics) + filter, filters);
    add_parts(&sums, 2, START(partials), filter, parts);
    float mean_z = add_records(&sums, 3, START(w), START(projections), gram_parts) / count;
    float sum_g = sums.totals[2][PATCH], mean_g = sum_g / count;
    Pair with_g = {sum_g, centred_with_z(&sums, 2, mean_g)};
    float slope = FINISH_SUMS(with_g, s, filter, filters, item == 0).b;
    for (int k = item; k < PATCH; k += FINISH_ITEMS)
        deposit(START(dw) + filter * PATCH + k, s.gain * centred(&sums, 2, mean_g, k) + slope * centred(&sums, 0, mean_z, k), clock.accumulate);
}
