// bias_sums: the backward pass of a bias and its activation. walk.cl gives the launch and the order.
//
// Defines  ACTIVATION; LINEAR, 1 if that does nothing, so that δy is δz already
// Reads    dy; unless LINEAR, z: the activation's input, or any values with the same slopes
// Writes   sums[parts][padded] of δz; unless LINEAR, dz
KERNEL bias_sums(CONST_TENSOR(z), CONST_TENSOR(dy), TENSOR(dz), SLICE(float, sums), Walk w) {
    SCRATCH;
    EACH_SHARE(share, w) {
        Pair total = {(floats)0.0f, (floats)0.0f};
        for (uint n = 0; n < share.count; n += LOADS) {
            Round deltas = fetch(PASS(dy), share, n, LOADS), inputs = deltas;
            if (!LINEAR) inputs = fetch(PASS(z), share, n, LOADS);
            EACH_OF_ROUND(u, LOADS) {
                floats input = unpack(inputs.at[u]), delta = unpack(deltas.at[u]) * SLOPE(input);
                if (!LINEAR) STORE(AT(dz, nth(share, n + u), share.channel), delta);
                total.a += delta;
            }
        }
        total = group_total(total, w.rows, w, scratch);
        if (share.writes) deposit(START(sums) + PART * w.padded + share.channel, total.a, share.resumes);
    }
}
