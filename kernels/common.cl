// What every program starts with: storage types, argument macros and activations.
//
// Defines  BF16       1 when tensors are stored as bf16, else 0
//          NVIDIA_SM  compute capability times ten where inline PTX is allowed, else 0
//          IS_CPU     1 on a CPU

#define INLINE static inline __attribute__((always_inline))
#define GROUP(x, y) __attribute__((reqd_work_group_size(x, y, 1)))

// Loops that are unrolled, which keeps their arrays in registers, and loops that must not be.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define ROLLED _Pragma("unroll 1")

// These work on constants and on vectors alike.
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define ZERO_TO_SEVEN ((int8)(0, 1, 2, 3, 4, 5, 6, 7))
// Every bit of a uint reaches every bit of the result. Mirrored in src/verify/array.rs.
#define SCRAMBLE(x) ((x) ^= (x) >> 16, (x) *= 0x85ebca6bu, (x) ^= (x) >> 13, (x) *= 0xc2b2ae35u, (x) ^= (x) >> 16)

#if BF16
typedef ushort stored;
#else
typedef float stored;
#endif

// A `Slice` argument: a buffer and an offset in bytes. `START(a)` is its first element.
#define SLICE(type, a) __global type *a##_base, ulong a##_offset
#define START(a) ((__typeof__(a##_base))((__global const char *)a##_base + a##_offset))

// A `Tensor` argument: pixels in batch, row, column order, `x_stride` values apart. Channels are
// padded with zeros to a multiple of 8, and whoever writes a tensor writes those zeros. Each pixel
// is aligned to 8 values. The network's input alone may be padded and aligned to 4.
#define TENSOR(x) SLICE(stored, x), uint x##_stride
#define CONST_TENSOR(x) SLICE(const stored, x), uint x##_stride
#define PASS(x) x##_base, x##_offset, x##_stride
#define AT(x, pixel, channel) (START(x) + ((uint)(pixel) * x##_stride + (channel)))

// What changes from launch to launch of one kernel. Mirrors `Clock` in src/ops/clock.rs.
typedef struct {
    uint step, seen, seed, first_sample, accumulate;
    float rate, ema, adam_correction[2], rolling_weight[2], rolling_keep[2];
} Clock;

// Division by multiplication. See `divisor` in src/ops/walk.rs.
typedef struct { uint value, multiplier, shift; } Divisor;

// `n` is under 2^31.
INLINE uint quotient(uint n, Divisor d) { return mul_hi(2 * n, d.multiplier) >> d.shift; }

// Two floats as bf16, rounded to nearest even, `low` in the low half.
INLINE uint pack_bf16(float low, float high) {
#if NVIDIA_SM >= 80
    uint packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
#else
    float2 value = (float2)(low, high);
    uint2 bits = as_uint2(value);
    bits = select((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, (uint2)(0x7fffu), isnan(value));
    return bits.x | bits.y << 16;
#endif
}

INLINE float2 unpack_bf16(uint packed) {
    return (float2)(as_float(packed << 16), as_float(packed & 0xffff0000u));
}

// The same for 8 values.
INLINE uint4 pack_chunk(float8 v) {
    return (uint4)(pack_bf16(v.s0, v.s1), pack_bf16(v.s2, v.s3), pack_bf16(v.s4, v.s5), pack_bf16(v.s6, v.s7));
}

INLINE float8 unpack_chunk(uint4 v) {
    return (float8)(unpack_bf16(v.x), unpack_bf16(v.y), unpack_bf16(v.z), unpack_bf16(v.w));
}

// Loads and stores of 1, 4 or 8 values, at an address aligned to that many.
#if BF16
INLINE float load1(__global const stored *p) { return as_float((uint)*p << 16); }
INLINE float4 load4(__global const stored *p) {
    uint2 v = *(__global const uint2 *)p;
    return (float4)(unpack_bf16(v.x), unpack_bf16(v.y));
}
INLINE float8 load8(__global const stored *p) { return unpack_chunk(*(__global const uint4 *)p); }
INLINE void store1(__global stored *p, float v) { *p = (ushort)pack_bf16(v, 0.0f); }
INLINE void store4(__global stored *p, float4 v) {
    *(__global uint2 *)p = (uint2)(pack_bf16(v.x, v.y), pack_bf16(v.z, v.w));
}
INLINE void store8(__global stored *p, float8 v) { *(__global uint4 *)p = pack_chunk(v); }
#else
INLINE float load1(__global const stored *p) { return *p; }
INLINE float4 load4(__global const stored *p) { return *(__global const float4 *)p; }
INLINE float8 load8(__global const stored *p) { return *(__global const float8 *)p; }
INLINE void store1(__global stored *p, float v) { *p = v; }
INLINE void store4(__global stored *p, float4 v) { *(__global float4 *)p = v; }
INLINE void store8(__global stored *p, float8 v) { *(__global float8 *)p = v; }
#endif

// Activations, on a float or any float vector. `x` is evaluated more than once. A program defines
// ACTIVATION as a prefix, such as `relu_`, and uses ACTIVATE(x) and SLOPE(x), the derivative at x.
// In bf16, the hardware's approximations are far finer than the storage.
#if BF16 && NVIDIA_SM // its `native_` functions take several more instructions, for denormals
#define OVERLOAD INLINE __attribute__((overloadable))
#define APPROXIMATE(f) \
    OVERLOAD float f(float x) { asm(#f ".approx.ftz.f32 %0, %0;" : "+f"(x)); return x; } \
    OVERLOAD float2 f(float2 x) { return (float2)(f(x.lo), f(x.hi)); } \
    OVERLOAD float4 f(float4 x) { return (float4)(f(x.lo), f(x.hi)); } \
    OVERLOAD float8 f(float8 x) { return (float8)(f(x.lo), f(x.hi)); } \
    OVERLOAD float16 f(float16 x) { return (float16)(f(x.lo), f(x.hi)); }
APPROXIMATE(ex2)
APPROXIMATE(rcp)
#define EXP(x) ex2((x) * M_LOG2E_F)
#define DIVIDE(a, b) ((a) * rcp(b))
#elif BF16
#define EXP(x) native_exp(x)
#define DIVIDE(a, b) ((a) * native_recip(b))
#else
#define EXP(x) exp(x)
#define DIVIDE(a, b) ((a) / (b))
#endif
#define LIKE(x, constant) ((__typeof__((x) + 0.0f))(constant))

#define linear_value(x) (x)
#define linear_slope(x) LIKE(x, 1.0f)
#define leaky_value(x) ((x) > 0.0f ? (x) : 0.1f * (x))
#define leaky_slope(x) ((x) > 0.0f ? LIKE(x, 1.0f) : LIKE(x, 0.1f))
#define relu_value(x) ((x) < 0.0f ? LIKE(x, 0.0f) : (x))
#define relu_slope(x) ((x) > 0.0f ? LIKE(x, 1.0f) : LIKE(x, 0.0f))
#define logistic_value(x) DIVIDE(1.0f, 1.0f + EXP(-(x)))
#define logistic_slope(x) (logistic_value(x) * (1.0f - logistic_value(x)))
#define swish_value(x) ((x) * logistic_value(x))
#define swish_slope(x) (logistic_value(x) * (1.0f + (x) - swish_value(x)))
// With e = exp(x) and r = 1 / ((e + 1)^2 + 1), tanh(ln(1 + e)) is 1 - 2 r, which is 1 from x = 20 on.
#define mish_r(e) DIVIDE(1.0f, ((e) + 1.0f) * ((e) + 1.0f) + 1.0f)
#define mish_value(x) ((x) * (1.0f - 2.0f * mish_r(EXP(x))))
#define mish_slope_with(x, e) (1.0f + mish_r(e) * (4.0f * ((x) * (e) * ((e) + 1.0f) * mish_r(e)) - 2.0f))
#define mish_slope(x) mish_slope_with(x, EXP(fmin((x), 20.0f)))

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define ACTIVATE(x) PASTE(ACTIVATION, value)(x)
#define SLOPE(x) PASTE(ACTIVATION, slope)(x)
