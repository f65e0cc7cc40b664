// stem_finish: the gradients of the first layer's weights, scales and biases, from sums over patches.
//
// Batch norm makes δz = gain g + slope (z - mean) + offset (see formulas.cl), which is linear in g
// and z. So Σ δz p follows from Σ g p, Σ z p and Σ p, and Σ g z is w · Σ g p.
//
// Reads    w, statistics, the `projections` of stem_gram and the `partials` of stem_backward
// Writes   dw and the arrays of formulas.cl, overwritten or added to as the clock says
// Launch   a group of 256 for each padded filter
// Order    fixed

#define SHARERS (256 / (RECORD / 4))

// This item's share of the sum of `parts` records. Items take the records' vectors in turn.
INLINE float4 share_of(__global const float *records, int parts) {
    float4 sum = 0.0f;
#pragma unroll 8
    for (int i = get_local_id(0); i < parts * (RECORD / 4); i += SHARERS * (RECORD / 4)) sum += ((__global const float4 *)records)[i];
    return sum;
}

__kernel GROUP(256, 1) void stem_finish(SLICE(const stored, w), SLICE(const float, projections), int gram_parts,
                                        SLICE(const float, partials), int parts, SLICE(float, dw), BACKWARD_ARRAYS) {
    __local float4 shares[3][256];
    __local float totals[3][RECORD], weights[PATCH];
    int item = get_local_id(0), filter = get_group_id(0), filters = get_num_groups(0);
    shares[0][item] = share_of(START(partials) + filter * parts * RECORD, parts);
    shares[1][item] = share_of(START(projections) + filter * gram_parts * RECORD, gram_parts);
    shares[2][item] = share_of(START(projections) + filters * gram_parts * RECORD, gram_parts);
    if (item < PATCH) weights[item] = load1(START(w) + filter * PATCH + item);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < 3 * RECORD) {
        float sum = 0.0f;
        for (int sharer = 0; sharer < SHARERS; sharer++) sum += ((__local float *)shares[item / RECORD])[sharer * RECORD + item % RECORD];
        totals[item / RECORD][item % RECORD] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= PATCH) return;

    __local const float *with_g = totals[0], *with_z = totals[1], *alone = totals[2];
    float mean_g = with_g[PATCH] / count, sum_z = 0.0f;
    Pair sums = {with_g[PATCH], 0.0f};
    for (int k = 0; k < PATCH; k++) {
        sum_z += weights[k] * alone[k];
        sums.b += weights[k] * fma(-mean_g, alone[k], with_g[k]);
    }
    Statistics s = get_statistics(START(statistics) + filter, filters);
    float slope = FINISH_SUMS(sums, s, filter, filters, item == 0).b;
    float delta = s.gain * fma(-mean_g, alone[item], with_g[item]) + slope * fma(-sum_z / count, alone[item], with_z[item]);
    deposit(START(dw) + filter * PATCH + item, delta, clock.accumulate);
}
