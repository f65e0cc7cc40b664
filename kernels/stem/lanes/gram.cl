// stem_gram: batch norm's sums from the Gram matrix; see project.cl.
//
// A job is the products of a few pixels of one row of the windows with all of another row. On a GPU
// an item has one job and a share of the cells. On a CPU it has them all.
//
// Reads    x, w
// Writes   the projections of project.cl
// Launch   see cells.cl; one slab
// Order    fixed

#define JOB_PIXELS (ITEMS > 1 && WINDOW == 4 ? 2 : WINDOW)
#define JOBS (ROW_PAIRS * WINDOW / JOB_PIXELS)
#define OWN_JOBS (ITEMS == 1 ? JOBS : 1)
#define JOB_SHARERS (ITEMS == 1 ? 1 : ITEMS / JOBS)
// A job's sums: one vector for each of its values, and last the other row alone.
#define JOB_SUMS (JOB_PIXELS * CHANNELS + 1)

// `totals` is [ROW_PAIRS][17][16], where the last line is the sum of the pair's second row.
INLINE float window_sum(__local const float *totals, int row, int value, int other_row, int other_value) {
    return other_row < 0 ? totals[(ROW_PAIR(row, row) * 17 + 16) * 16 + value]
                         : totals[(ROW_PAIR(row, other_row) * 17 + value) * 16 + other_value];
}

// Adds the values of a row of a window, without the padding, which a GPU then never computes.
INLINE void add_row(__local float *to, float16 sums) {
    const union {
        float16 all;
        float each[16];
    } row = {sums};
    EACH(pixel, WINDOW) EACH(c, CHANNELS) to[4 * pixel + c] += row.each[4 * pixel + c];
}

__kernel GROUP(ITEMS, 1) void stem_gram(CONST_TENSOR(x), SLICE(const float, w), Layer l, SLICE(float, projections)) {
    __local float4 tile[LINES * LINE + 1];
    __local float totals[ROW_PAIRS * 17 * 16], gram[PATCH + 1][PATCH];
    int item = get_local_id(0), sharer = item / JOBS;
    for (int i = item; i < ROW_PAIRS * 17 * 16; i += ITEMS) totals[i] = 0.0f;
    if (item == 0) tile[LINES * LINE] = 0.0f;
    float16 sums[OWN_JOBS][JOB_SUMS];
    for (int own = 0; own < OWN_JOBS; own++) EACH(i, JOB_SUMS) sums[own][i] = 0.0f;

    float4 centre = centre_of(l, AT(x, 0, 0));
    EACH_TASK(task, l) {
        int3 at = task_place(l, task), next = task_place(l, task + 1);
        sync_group();
        fetch_tile(l, AT(x, 0, 0), at, centre, tile);
        for (int own = 0; own < OWN_JOBS; own++) {
            int job = item % JOBS + own, pair = job % ROW_PAIRS;
            int row = pair == ROW_PAIRS - 1 ? WINDOW - 1 : pair / 3, other = pair == ROW_PAIRS - 1 ? row : row + pair % 3;
            // A CPU has few parts, so it sums each task apart to keep the chains short.
            float16 run[JOB_SUMS];
            EACH(i, JOB_SUMS) run[i] = ITEMS == 1 ? (float16)(0.0f) : sums[own][i];
            EACH_CELL(cell, l, at, sharer, JOB_SHARERS) {
                if (own == 0) prefetch_image(l, AT(x, 0, 0), next, cell);
                __local const float4 *left = tile + window_place(cell) + row * LINE + job / ROW_PAIRS * JOB_PIXELS;
                __local const float4 *right = tile + window_place(cell) + other * LINE;
                float16 values = IS_CPU ? vload16(0, (__local const float *)right) : (float16)(right[0], right[1], right[2], right[3]);
                EACH(i, JOB_SUMS - 1) run[i] += channel_of(left + i / CHANNELS, i % CHANNELS) * values;
                run[JOB_SUMS - 1] += values;
            }
            EACH(i, JOB_SUMS) sums[own][i] = ITEMS == 1 ? sums[own][i] + run[i] : run[i];
        }
    }

    ROLLED for (int turn = 0; turn < JOB_SHARERS; turn++) {
        for (int own = 0; own < OWN_JOBS && turn == sharer; own++) {
            int job = item % JOBS + own, first = job / ROW_PAIRS * JOB_PIXELS;
            __local float *block = totals + job % ROW_PAIRS * 17 * 16;
            EACH(i, JOB_SUMS - 1) add_row(block + (4 * (first + i / CHANNELS) + i % CHANNELS) * 16, sums[own][i]);
            if (first == 0) add_row(block + 16 * 16, sums[own][JOB_SUMS - 1]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    project(totals, gram, START(w), l.padded_filters, START(projections));
}

// stem_statistics: the statistics and rolling sums of formulas.cl, from the records of `stem_gram`.
// The mean in the statistics is that of the centred image, as the other kernels see it.
//
// Launch   see finish.cl
__kernel GROUP(FINISH_ITEMS, 1) void stem_statistics(CONST_TENSOR(x), SLICE(const float, w), Layer l,
                                                     SLICE(const float, projections), int parts, FORWARD_ARRAYS) {
    __local Sums sums;
    float4 centre = centre_of(l, AT(x, 0, 0));
    float mean = add_records(&sums, 2, START(w), START(projections), parts) / count;
    if (get_local_id(0) > 0) return;
    float variance = centred_with_z(&sums, 0, mean) / count, removed = 0.0f;
    EACH(tap, 9) removed += dot(vload4(tap, sums.weights), centre);
    FINISH_STATISTICS(mean + removed, variance < 0.0f ? 0.0f : variance, get_group_id(0), l.padded_filters, true);
    START(statistics)[get_group_id(0)] = mean;
}
