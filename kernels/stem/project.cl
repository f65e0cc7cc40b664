// The sums over z = w p that batch norm needs, from the image's patches p alone.
//
// With the Gram matrix P = Σ p pᵀ, Σ z p is P w and Σ z² is wᵀ P w. P is the sum, over a cell's
// outputs, of parts of the windows' Gram matrix, which costs about as much as z for 16 filters.
// The variance is then a difference of sums, but the zeros around an image keep it from being
// tiny beside the squared mean.

// The sum of the products of two values of the windows, or with `other_row` = -1 of the first alone.
// Each kernel that calls `project` defines this for its own layout of `totals`.
INLINE float window_sum(__local const float *totals, int row, int value, int other_row, int other_value);

// Writes this part of projections[filters + 1][parts][RECORD]: Σ z p for each filter, and last Σ p.
// `gram` is scratch memory.
INLINE void project(__local const float *totals, __local float gram[PATCH + 1][PATCH], __global const stored *w,
                    int filters, __global float *projections) {
    int item = get_local_id(0), items = get_local_size(0);
    for (int i = item; i < (PATCH + 1) * PATCH; i += items) {
        int low = min(i / PATCH, i % PATCH), high = max(i / PATCH, i % PATCH);
        float sum = 0.0f;
        EACH(place, SIDE * SIDE) {
            int below = place / 2, shift = place % 2 * 4;
            sum += window_sum(totals, low / 12 + below, low % 12 + shift, high == PATCH ? -1 : high / 12 + below, high % 12 + shift);
        }
        gram[i / PATCH][i % PATCH] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item; i < (filters + 1) * (RECORD / 4); i += items) {
        int filter = i / (RECORD / 4), k = i % (RECORD / 4);
        float4 sum = k < PATCH / 4 && filter == filters ? vload4(k, gram[PATCH]) : (float4)(0.0f);
        if (k < PATCH / 4 && filter < filters) {
#pragma unroll
            for (int j = 0; j < PATCH; j += 4) {
                float4 by = load4(w + filter * PATCH + j);
                sum += by.x * vload4(k, gram[j]) + by.y * vload4(k, gram[j + 1]) + by.z * vload4(k, gram[j + 2]) + by.w * vload4(k, gram[j + 3]);
            }
        }
        ((__global float4 *)projections)[(filter * get_num_groups(1) + get_group_id(1)) * (RECORD / 4) + k] = sum;
    }
}
