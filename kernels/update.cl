// The optimiser's step: `find_faults` looks at every gradient, and then `update` changes nothing if
// one of them, or the loss, is not finite.
//
// Defines  GROUP_SIZE, which is 1 on a CPU
//          GRADIENT_LIMIT, from which a gradient counts as infinite
//          OPTIMIZER, one of the names below
// Edges    jobs start and end at multiples of 64 values

#define SGD 0
#define ADAM 1
#define ADAMW 2

// These mirror src/ops/update.rs.
enum { WEIGHTS, VECTOR, ROLLING, FRESH_ROLLING };
typedef struct { uint offset, len, role, first_step; float rate; } Job;
typedef struct { float batch, momentum, decay, beta1, beta2, epsilon; } Recipe;
typedef struct { float loss[4]; uint step, fault; } Record;

#if IS_CPU
#define WIDTH 8
#else
#define WIDTH 4
#endif
typedef PASTE(float, WIDTH) floats;
#define VALUES(arena, index) (*(__global floats *)(START(arena) + (index)))
#define EACH_VECTOR(index, job) \
    for (uint index = job.offset + WIDTH * get_local_id(0); index < job.offset + job.len; index += WIDTH * GROUP_SIZE)

#define NO_FAULT UINT_MAX
#define IS_SOUND(gradient) (fabs(gradient) < GRADIENT_LIMIT)

// The least `value` of the group. Nearly always they are all NO_FAULT.
INLINE uint first_fault(uint value, __local uint *least) {
#if GROUP_SIZE > 1
    if (get_local_id(0) == 0) *least = NO_FAULT;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (value != NO_FAULT) atomic_min(least, value);
    barrier(CLK_LOCAL_MEM_FENCE);
    value = *least;
#endif
    return value;
}

// Reads   gradients[len], which start with the loss
// Writes  faults[groups]: the first index that is not finite in each group's shares
// Launch  groups take `share` values in turn, a multiple of 64
__kernel GROUP(GROUP_SIZE, 1) void find_faults(SLICE(const float, gradients), uint len, uint share,
                                               SLICE(uint, faults)) {
    __local uint least;
    uint fault = NO_FAULT;
    for (uint start = get_group_id(0) * share; start < len; start += get_num_groups(0) * share) {
        Job job = {start, min(share, len - start)};
        PASTE(int, WIDTH) sound = -1;
#pragma unroll 8
        EACH_VECTOR(index, job) sound &= IS_SOUND(VALUES(gradients, index));
        if (!all(sound))
            EACH_VECTOR(index, job)
                for (uint lane = index; lane < index + WIDTH; lane++)
                    if (!IS_SOUND(START(gradients)[lane])) fault = min(fault, lane);
    }
    fault = first_fault(fault, &least);
    if (get_local_id(0) == 0) START(faults)[get_group_id(0)] = fault;
}

// Writes  values, their bf16 shadow, the moments, the average, and one record of the ring
// Launch  one group per job
__kernel GROUP(GROUP_SIZE, 1) void update(
    SLICE(float, values), SLICE(const float, gradients), SLICE(float, first), SLICE(float, second),
    SLICE(stored, shadow), uint has_shadow, SLICE(float, average), uint has_average,
    SLICE(const Job, jobs), SLICE(const uint, faults), uint fault_count, SLICE(Record, ring),
    uint ring_len, Recipe recipe, Clock clock) {
    __local uint least;
    Job job = START(jobs)[get_group_id(0)];
    uint fault = NO_FAULT;
    for (uint i = get_local_id(0); i < fault_count; i += GROUP_SIZE) fault = min(fault, START(faults)[i]);
    fault = first_fault(fault, &least);
    if (get_global_id(0) == 0) {
        __global Record *record = START(ring) + clock.step % ring_len;
        for (int part = 0; part < 4; part++) record->loss[part] = START(gradients)[part] / recipe.batch;
        record->step = clock.step;
        record->fault = fault;
    }
    if (fault != NO_FAULT || clock.step < job.first_step) return;

    float rate = clock.rate * job.rate, decay = job.role == WEIGHTS || OPTIMIZER == ADAM ? recipe.decay : 0.0f;
    float keep = job.role == FRESH_ROLLING ? clock.rolling_keep[1] : clock.rolling_keep[0];
    EACH_VECTOR(index, job) {
        floats value = VALUES(values, index), gradient = VALUES(gradients, index), mean = 0.0f;
        if (has_average) mean = VALUES(average, index);
        if (job.role >= ROLLING) {
            value = keep * value + gradient;
        } else {
#if OPTIMIZER == SGD
            floats velocity = VALUES(first, index) + gradient - decay * recipe.batch * value;
            value += rate / recipe.batch * velocity;
            VALUES(first, index) = recipe.momentum * velocity;
#else
#if OPTIMIZER == ADAM
            gradient -= decay * recipe.batch * value;
#else
            gradient *= 1.0f / recipe.batch;
            value -= rate * decay * value;
#endif
            floats m = recipe.beta1 * VALUES(first, index) + (1.0f - recipe.beta1) * gradient;
            floats v = recipe.beta2 * VALUES(second, index) + (1.0f - recipe.beta2) * gradient * gradient;
            value += rate * clock.adam_correction[0] * m / (sqrt(v * clock.adam_correction[1]) + recipe.epsilon);
            VALUES(first, index) = m;
            VALUES(second, index) = v;
#endif
        }
        VALUES(values, index) = value;
        if (has_shadow) PASTE(store, WIDTH)(START(shadow) + index, value);
        if (has_average) VALUES(average, index) = clock.ema * mean + (1.0f - clock.ema) * value;
    }
}
