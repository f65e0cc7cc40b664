// tensor_map: writes the copy engine's description of a bf16 tensor. Runs once, in one item.
//
// `sizes` and `box` go from the innermost dimension out. `strides` are those of the outer three, in
// values. The box takes every `step`-th value of the middle two. Its rows set the swizzle.
#define SET(field, value) \
    asm volatile(SM_90A "tensormap.replace.tile." field ".global.b1024.b32 [%0], " value ";" ::"l"(to) : "memory")
#define SET_AXIS(field, bits, constraint, axis, value)                                            \
    asm volatile(SM_90A "tensormap.replace.tile." field ".global.b1024." bits " [%0], " #axis ", %1;" \
                 ::"l"(to), constraint(value) : "memory")
#define SET_SIZES(axis, step)                                        \
    SET_AXIS("global_dim", "b32", "r", axis, sizes.s##axis);         \
    SET_AXIS("box_dim", "b32", "r", axis, box.s##axis * step);       \
    SET_AXIS("element_stride", "b32", "r", axis, step)

__kernel void tensor_map(SLICE(uchar, map), SLICE(const stored, tensor), uint4 sizes, uint4 strides,
                         uint4 box, uint step) {
    __global uchar *to = START(map);
    for (int i = 0; i < MAP_BYTES; i++) to[i] = 0;
    asm volatile(SM_90A "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(to),
                 "l"(START(tensor)) : "memory");
    SET("rank", "3");      // one less than the dimensions
    SET("elemtype", "10"); // bf16
    SET_SIZES(0, 1u);
    SET_SIZES(1, step);
    SET_SIZES(2, step);
    SET_SIZES(3, 1u);
    SET_AXIS("global_stride", "b64", "l", 0, 2ul * strides.x);
    SET_AXIS("global_stride", "b64", "l", 1, 2ul * strides.y);
    SET_AXIS("global_stride", "b64", "l", 2, 2ul * strides.z);
    if (box.x == 16) SET("swizzle_mode", "1");
    else if (box.x == 32) SET("swizzle_mode", "2");
    else SET("swizzle_mode", "3");
    asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}
