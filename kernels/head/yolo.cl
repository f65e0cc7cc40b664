// The head of YOLOv3 and later.

// Mirrors `Options` in src/ops/head/yolo.rs.
typedef struct {
    uint all_anchors, iou_loss, new_coords, objectness_smooth, rescore, neighbours;
    float ignore_thresh, truth_thresh, iou_thresh, iou_normalizer, obj_normalizer, cls_normalizer;
    float max_delta, scale_x_y, label_smoothing;
} Yolo;

// A prediction is only ignored if some class is likelier than this.
#define CONFIDENT 0.25f

// One slot's values. `offset` is the centre within the cell, and `anchor` is relative to the input.
typedef struct { float4 raw, box; float2 offset, growth, cell, grid, anchor; } Prediction;

INLINE float activated(Yolo head, float raw) { return head.new_coords ? raw : logistic(raw); }

INLINE float2 stretched(Yolo head, float2 offset) { return head.scale_x_y * offset - 0.5f * (head.scale_x_y - 1.0f); }

INLINE Prediction predict(Yolo head, Cells cells, Slot slot, float4 raw, float2 anchor) {
    Prediction p = {.raw = raw, .anchor = anchor, .cell = convert_float2(slot.cell)};
    float4 powers = exp((float4)(-raw.xy, raw.zw));
    p.grid = (float2)(cells.width, cells.height);
    p.offset = stretched(head, head.new_coords ? raw.xy : 1.0f / (1.0f + powers.xy));
    p.growth = head.new_coords ? 4.0f * raw.zw * raw.zw : powers.zw;
    p.box = (float4)((p.cell + p.offset) / p.grid, p.growth * anchor);
    return p;
}

INLINE float4 box_delta(Yolo head, Prediction p, float4 truth, float weight) {
    weight *= head.iou_normalizer;
    if (head.iou_loss == MSE) {
        float2 growth = truth.zw / p.anchor, size = head.new_coords ? sqrt(0.25f * growth) : log(growth);
        return weight * (2.0f - truth.z * truth.w) * (float4)(truth.xy * p.grid - p.cell - p.offset, size - p.raw.zw);
    }
    float4 delta = weight * iou_direction(head.iou_loss, p.box, truth);
    if (!head.new_coords) delta.zw *= p.growth;
    return clamp(select((float4)0.0f, delta, isfinite(delta)), -head.max_delta, head.max_delta);
}

// The first truth of a slot sets every class. A later one sets only its own, so both are wanted.
INLINE void class_deltas(Yolo head, int classes, __global const stored *restrict scores,
                         __global stored *restrict deltas, int class, float weight) {
    float floor = 0.5f * head.label_smoothing;
    if (load1(deltas + class) == 0.0f) {
#pragma unroll 8
        for (int c = 0; c < classes; c++) store1(deltas + c, floor - activated(head, load1(scores + c)));
        weight *= head.cls_normalizer;
    }
    store1(deltas + class, weight * (1.0f - floor - activated(head, load1(scores + class))));
}

INLINE bool is_confident(Yolo head, int classes, __global const stored *scores) {
    float largest = -INFINITY;
#pragma unroll 8
    for (int c = 0; c < classes; c++) largest = fmax(largest, load1(scores + c));
    return activated(head, largest) > CONFIDENT;
}

// Whether a slot's cell holds a truth's centre, or is one of the two `neighbours` nearest to it.
INLINE bool is_near(Yolo head, Truth truth, Slot slot, Cells cells) {
    if (lies_in(truth, slot, cells)) return true;
    if (!head.neighbours) return false;
    float across = fabs(truth.x * cells.width - slot.cell.x - 0.5f), down = fabs(truth.y * cells.height - slot.cell.y - 0.5f);
    return fmax(across, down) < 1.0f && fmin(across, down) <= 0.5f;
}

// Whether the anchor numbered `own` answers for a truth of this size.
INLINE bool answers_for(Yolo head, __global const float2 *anchors, int own, float2 size) {
    int chosen = 0;
    float best = 0.0f;
    for (int anchor = 0; anchor < head.all_anchors; anchor++) {
        float fit = shape_iou(anchors[anchor], size);
        if (anchor == own && head.iou_thresh < 1.0f && fit > head.iou_thresh) return true;
        if (fit > best) best = fit, chosen = anchor;
    }
    return chosen == own;
}

// Reads   anchors of all heads, relative to the input; mask, this head's; class_weights[classes]
// Writes  dx, costs, and positives[groups]. An IoU loss needs `yolo_mean_box_cost` afterwards.
__kernel GROUP(GROUP_SIZE, 1) void yolo_loss(LOSS_ARGUMENTS, SLICE(const float2, anchors), SLICE(const uint, mask),
                                             SLICE(const float, class_weights), SLICE(float, positives),
                                             Yolo head, Cells cells) {
    __local float4 shared[GROUP_SIZE];
    float4 cost = 0.0f; // box, object, class, and the number of positives
    clear_run(dx_base, dx_offset, dx_stride, cells);
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        __global stored *delta = AT(dx, slot.pixel, slot.channel);
        __global const Truth *truths = START(truths) + slot.image * max_boxes;
        int own = START(mask)[slot.anchor], count = min(START(counts)[slot.image], max_boxes);
        Prediction p = predict(head, cells, slot, load_box(input), START(anchors)[own]);
        float raw_object = load1(input + 4), object = activated(head, raw_object), best = 0.0f;

        int nearest = 0, first_here = count, last_here = -1;
        for (int t = 0; t < count; t++) {
            Truth truth = truths[t];
            if (!is_usable(truth, cells)) continue;
            float fit = iou(p.box, box_of(truth));
            if (fit > best) best = fit, nearest = t;
            if (is_near(head, truth, slot, cells)) first_here = min(first_here, t), last_here = t;
        }

        float4 box = 0.0f;
        float object_delta = -head.obj_normalizer * object;
        if (best > head.ignore_thresh && is_confident(head, cells.classes, input + 5))
            object_delta = head.objectness_smooth ? head.obj_normalizer * (best - object) : 0.0f;

        // A prediction past `truth_thresh` takes its nearest truth first, in a turn of its own.
        bool is_close = head.truth_thresh < 1.0f && best > head.truth_thresh, has_truth = false;
        for (int t = first_here - is_close; t < first_here || t <= last_here; t++) {
            bool by_overlap = t < first_here;
            Truth truth = truths[by_overlap ? nearest : t];
            if (!by_overlap && !(is_usable(truth, cells) && is_near(head, truth, slot, cells) &&
                                 answers_for(head, START(anchors), own, box_of(truth).zw)))
                continue;
            float weight = START(class_weights)[truth.class];
            has_truth = true;
            box += box_delta(head, p, box_of(truth), weight);
            class_deltas(head, cells.classes, input + 5, delta + 5, truth.class, weight);
            if (by_overlap) {
                object_delta = head.obj_normalizer * ((head.objectness_smooth ? best * best : 1.0f) - object);
                if (head.objectness_smooth)
                    store1(delta + 5 + truth.class, weight * (best * best - activated(head, load1(input + 5 + truth.class))));
                continue;
            }
            float goal = head.rescore ? best : 1.0f;
            if (!head.objectness_smooth || object_delta == 0.0f) object_delta = weight * head.obj_normalizer * (goal - object);
            if (head.iou_loss != MSE) cost.x += 1.0f - box_quality(head.iou_loss, p.box, box_of(truth));
            cost.w += 1.0f;
        }

        if (has_truth) {
            int wanted = 0;
#pragma unroll 8
            for (int c = 0; c < cells.classes; c++) {
                float class_delta = load1(delta + 5 + c);
                cost.z += class_delta * class_delta;
                wanted += class_delta > 0.0f;
            }
            if (head.iou_thresh < 1.0f && wanted > 0) box /= (float)wanted;
            if (head.iou_loss == MSE) cost.x += squares(box);
        }
        store_slot(delta, box, object_delta);
        cost.y += object_delta * object_delta + taint(p.raw, raw_object);
    }
    cost = combine(cost, false, shared);
    if (head.iou_loss != MSE) cost.xyz *= (float3)(head.iou_normalizer, head.obj_normalizer, head.obj_normalizer);
    if (get_local_id(0) == 0) {
        write_costs(START(costs) + get_group_id(0), cost_stride, cost_weight * cost.xyz);
        START(positives)[get_group_id(0)] = cost.w;
    }
}

// Divides the box costs of `columns` groups by the number of positives in them all.
//
// Launch  one group
__kernel GROUP(GROUP_SIZE, 1) void yolo_mean_box_cost(SLICE(float, costs), uint cost_stride,
                                                      SLICE(const float, positives), int columns) {
    __local float4 shared[GROUP_SIZE];
    float count = 0.0f;
    EACH_OF_GROUP(i, columns) count += START(positives)[i];
    count = max(combine(count, false, shared).x, 1.0f);
    EACH_OF_GROUP(i, columns) {
        __global float *column = START(costs) + i;
        write_costs(column, cost_stride, (float3)(column[cost_stride] / count, column[2 * cost_stride], column[3 * cost_stride]));
    }
}

// The activated values. Sizes stay as they are.
__kernel GROUP(GROUP_SIZE, 1) void yolo_activate(CONST_TENSOR(x), TENSOR(y), Yolo head, Cells cells) {
    EACH_OF_GROUP(i, run_pixels(cells) * cells.padded) {
        int pixel = get_group_id(0) * cells.run + i / cells.padded, channel = i % cells.padded;
        int entry = channel % (5 + cells.classes);
        float raw = load1(AT(x, pixel, channel)), value = entry == 2 || entry == 3 ? raw : activated(head, raw);
        if (entry < 2) value = stretched(head, value).x;
        store1(AT(y, pixel, channel), channel < cells.anchors * (5 + cells.classes) ? value : 0.0f);
    }
}

// Reads   anchors, as for the loss, and the mask
// Writes  records, count; see candidates.cl
__kernel GROUP(GROUP_SIZE, 1) void yolo_decode(DECODE_ARGUMENTS, SLICE(const float2, anchors),
                                               SLICE(const uint, mask), Yolo head, Cells cells) {
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        float object = activated(head, load1(input + 4));
        if (!(object > threshold)) continue;
        float4 box = predict(head, cells, slot, load_box(input), START(anchors)[START(mask)[slot.anchor]]).box;
        float best = object * activated(head, largest_score(input + 5, cells.classes));
        if (!(best + taint(box, object) > threshold)) continue;
        uint number = slot_number(slot, cells, first, slots);
        __global float *scores = claim(START(records), START(count), number, box, cells.classes);
        for (int c = 0; c < cells.classes; c++) scores[c] = object * activated(head, load1(input + 5 + c));
    }
}
