// What the region and yolo heads share. A slot is one anchor of one cell: tx, ty, tw, th, the
// objectness and then the classes. A box is a float4 of centre and size, in fractions of the input.
//
// Launch  one group per run of `Cells.run` pixels; its items take turns over their slots
// Edges   any number of truths, anchors and classes
// Order   each slot walks its image's truths in order, as if they were applied one after another

typedef struct { int pixels, height, width, padded, anchors, classes, run; } Cells;

typedef struct { int pixel, image, anchor, channel; int2 cell; } Slot;

INLINE int run_pixels(Cells cells) { return min(cells.run, cells.pixels - (int)get_group_id(0) * cells.run); }

INLINE Slot slot_of_run(Cells cells, uint index) {
    uint pixel = get_group_id(0) * cells.run + index / cells.anchors, anchor = index % cells.anchors;
    uint line = pixel / cells.width;
    return (Slot){pixel, line / cells.height, anchor, anchor * (5 + cells.classes),
                  (int2)(pixel % cells.width, line % cells.height)};
}

// Nearly all of δ is zero, so a group first clears its pixels in whole vectors.
INLINE void clear_run(TENSOR(dx), Cells cells) {
    uint vectors = cells.padded / 8;
    EACH_OF_GROUP(i, run_pixels(cells) * vectors)
        store8(AT(dx, get_group_id(0) * cells.run + i / vectors, i % vectors * 8), 0.0f);
    SYNC(CLK_GLOBAL_MEM_FENCE);
}

INLINE float4 load_box(__global const stored *p) { return (float4)(load1(p), load1(p + 1), load1(p + 2), load1(p + 3)); }

INLINE void store_slot(__global stored *p, float4 box, float object) {
    store1(p, box.x), store1(p + 1, box.y), store1(p + 2, box.z), store1(p + 3, box.w), store1(p + 4, object);
}

INLINE float4 box_of(Truth truth) { return (float4)(truth.x, truth.y, truth.w, truth.h); }

INLINE bool is_usable(Truth truth, Cells cells) { return truth.w > 0.0f && truth.h > 0.0f && truth.class < cells.classes; }

INLINE bool lies_in(Truth truth, Slot slot, Cells cells) {
    return clamp((int)(truth.x * cells.width), 0, cells.width - 1) == slot.cell.x &&
           clamp((int)(truth.y * cells.height), 0, cells.height - 1) == slot.cell.y;
}

INLINE float2 low_edges(float4 box) { return box.xy - 0.5f * box.zw; }
INLINE float2 high_edges(float4 box) { return box.xy + 0.5f * box.zw; }

// The sides of the intersection, negative where the boxes lie apart.
INLINE float2 overlap(float4 a, float4 b) {
    return min(high_edges(a), high_edges(b)) - max(low_edges(a), low_edges(b));
}

INLINE float iou(float4 a, float4 b) {
    float2 sides = max(overlap(a, b), (float2)0.0f);
    float both = sides.x * sides.y;
    return both > 0.0f ? both / (a.z * a.w + b.z * b.w - both) : 0.0f;
}

// What one pass over an image's truths tells a slot.
typedef struct {
    float best;      // the largest IoU with the slot's box
    int nearest;     // the first truth that has it
    int first, last; // every truth whose centre is within reach lies between these
    uint near;       // and sets the bit of its number modulo 32
} Survey;

// `reach` counts cells from the middle of the slot's. The loop has no branch, so its loads overlap.
INLINE Survey survey(__global const Truth *truths, int count, float4 box, Slot slot, Cells cells, float reach) {
    Survey found = {0.0f, 0, count, -1, 0};
    float2 grid = (float2)(cells.width, cells.height), middle = convert_float2(slot.cell) + 0.5f;
#pragma unroll 4
    for (int t = 0; t < count; t++) {
        float4 truth = box_of(truths[t]);
        float2 apart = fabs(clamp(truth.xy, (float2)0.0f, (float2)1.0f) * grid - middle);
        float fit = iou(box, truth);
        bool is_near = max(apart.x, apart.y) < reach + 0.01f;
        found.nearest = fit > found.best ? t : found.nearest;
        found.best = max(found.best, fit);
        found.first = min(found.first, is_near ? t : count);
        found.last = is_near ? t : found.last;
        found.near |= (uint)is_near << t;
    }
    return found;
}

// The truth before or after `t` that may be within reach. Items that skip to theirs work together.
INLINE int near_before(Survey found, int t) { return t - 1 - clz(rotate(found.near, (uint)-t)); }
INLINE int near_after(Survey found, int t) {
    uint later = rotate(found.near, (uint)~t);
    return t + 1 + popcount(~later & (later - 1));
}

INLINE float shape_iou(float2 a, float2 b) { return iou((float4)(0.0f, 0.0f, a), (float4)(0.0f, 0.0f, b)); }

INLINE float squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

// Zero, or NaN if a prediction is not finite: the comparisons in a loss would hide that.
INLINE float taint(float4 box, float object) { return 0.0f * (box.x + box.y + box.z + box.w + object); }

INLINE uint slot_number(Slot slot, Cells cells, uint first, uint slots) {
    return slot.image * slots + first + (slot.cell.y * cells.width + slot.cell.x) * cells.anchors + slot.anchor;
}

// Classes are taken eight at a time: a GPU then waits once for eight loads, and a CPU has a vector.
#define EACH_EIGHT(first, classes) for (int first = 0; first < (classes); first += 8)
#define EIGHT(first) ((first) + ZERO_TO_SEVEN)

// The lanes past the last class repeat it.
INLINE float8 load_classes(__global const stored *values, int first, int classes) {
    int8 c = min(EIGHT(first), (int8)(classes - 1));
    return (float8)(load1(values + c.s0), load1(values + c.s1), load1(values + c.s2), load1(values + c.s3),
                    load1(values + c.s4), load1(values + c.s5), load1(values + c.s6), load1(values + c.s7));
}

INLINE void store_classes(__global stored *values, int first, int classes, float8 eight) {
    float lanes[8] = {eight.s0, eight.s1, eight.s2, eight.s3, eight.s4, eight.s5, eight.s6, eight.s7};
    EACH(lane, 8) if (first + lane < classes) store1(values + first + lane, lanes[lane]);
}

// The sum of the lanes that hold a class.
INLINE float sum_classes(float8 eight, int first, int classes) {
    eight = select((float8)0.0f, eight, EIGHT(first) < classes);
    float4 four = eight.lo + eight.hi;
    return (four.x + four.y) + (four.z + four.w);
}

INLINE float largest_score(__global const stored *scores, int classes) {
    float8 eight = -INFINITY;
#pragma unroll 2
    EACH_EIGHT(first, classes) eight = fmax(eight, load_classes(scores, first, classes));
    float4 four = fmax(eight.lo, eight.hi);
    return fmax(fmax(four.x, four.y), fmax(four.z, four.w));
}
