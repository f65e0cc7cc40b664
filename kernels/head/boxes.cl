// What the region and yolo heads share. A slot is one anchor of one cell: tx, ty, tw, th, the
// objectness and then the classes. A box is a float4 of centre and size, in fractions of the input.
//
// Launch  one group per run of `Cells.run` pixels; its items take turns over their slots
// Edges   any number of truths, anchors and classes
// Order   each slot walks its image's truths in order, as if they were applied one after another

// Mirrors `Cells` in src/ops/head/mod.rs.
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
    float2 sides = overlap(a, b);
    if (!(sides.x > 0.0f && sides.y > 0.0f)) return 0.0f;
    float both = sides.x * sides.y;
    return both / (a.z * a.w + b.z * b.w - both);
}

INLINE float shape_iou(float2 a, float2 b) { return iou((float4)(0.0f, 0.0f, a), (float4)(0.0f, 0.0f, b)); }

INLINE float squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

// Zero, or NaN if a prediction is not finite: the comparisons in a loss would hide that.
INLINE float taint(float4 box, float object) { return 0.0f * (box.x + box.y + box.z + box.w + object); }

INLINE uint slot_number(Slot slot, Cells cells, uint first, uint slots) {
    return slot.image * slots + first + (slot.cell.y * cells.width + slot.cell.x) * cells.anchors + slot.anchor;
}

INLINE float largest_score(__global const stored *scores, int classes) {
    float largest = -INFINITY;
    for (int c = 0; c < classes; c++) largest = fmax(largest, load1(scores + c));
    return largest;
}
