// The head of YOLOv3 and later.

typedef struct {
    uint all_anchors, iou_loss, new_coords, objectness_smooth, rescore, neighbours;
    float ignore_thresh, truth_thresh, iou_thresh, iou_normalizer, obj_normalizer, cls_normalizer;
    float max_delta, scale_x_y, label_smoothing;
} Yolo;

// The anchors are those of all heads, relative to the input, and the mask picks this head's.
#define HEAD SLICE(const float2, anchors), SLICE(const uint, mask), SLICE(const float, class_weights), Yolo head, Cells cells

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

// A slot's first truth gives every class the δ of an absent one, and then each truth sets its own.
// To pass over the classes only once, the truths go first, and leave a zero as -0 to show that they
// were there.
INLINE void set_class(__global stored *delta, float value) { store1(delta, value == 0.0f ? -0.0f : value); }

INLINE float absent_target(Yolo head) { return 0.5f * head.label_smoothing; }

// Darknet takes a truth for its slot's first whenever its class has a δ of zero.
INLINE bool starts_afresh(Yolo head, __global const stored *delta, float probability) {
    float set = load1(delta);
    return as_uint(set) ? set == 0.0f : probability == absent_target(head);
}

// Writes the δ of the classes that no truth set. Gives the sum of squares, and how many are over 0.
INLINE float2 finish_classes(Yolo head, int classes, __global const stored *scores, __global stored *deltas) {
    float2 sums = 0.0f;
    float8 next_raw = load_classes(scores, 0, classes), next_set = load_classes(deltas, 0, classes);
    EACH_EIGHT(first, classes) {
        float8 raw = next_raw, set = next_set;
        next_raw = load_classes(scores, first + 8, classes), next_set = load_classes(deltas, first + 8, classes);
        float8 absent = absent_target(head) - (head.new_coords ? raw : logistic_value(raw));
        float8 delta = select(absent, set, as_uint8(set) != 0);
        store_classes(deltas, first, classes, delta);
        sums.x += sum_classes(delta * delta, first, classes);
        sums.y += sum_classes(select((float8)0.0f, (float8)1.0f, delta > 0.0f), first, classes);
    }
    return sums;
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
    float fit = shape_iou(anchors[own], size);
    bool is_best = true;
#pragma unroll 3
    for (int anchor = 0; anchor < head.all_anchors; anchor++) {
        float other = shape_iou(anchors[anchor], size);
        is_best &= anchor < own ? other < fit : anchor == own || other <= fit;
    }
    return is_best || (head.iou_thresh < 1.0f && fit > head.iou_thresh);
}

// Writes  dx, costs, and positives[groups]. An IoU loss needs `yolo_mean_box_cost` afterwards.
__kernel GROUP(GROUP_SIZE, 1) void yolo_loss(LOSS_ARGUMENTS, HEAD) {
    __local float4 shared[GROUP_SIZE];
    float4 cost = 0.0f; // box, object, class, and the number of positives
    clear_run(PASS(dx), cells);
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        __global stored *delta = AT(dx, slot.pixel, slot.channel);
        __global const Truth *truths = START(truths) + slot.image * max_boxes;
        int own = START(mask)[slot.anchor], count = min(START(counts)[slot.image], max_boxes);
        Prediction p = predict(head, cells, slot, load_box(input), START(anchors)[own]);
        float raw_object = load1(input + 4), object = activated(head, raw_object);
        Survey found = survey(truths, count, p.box, slot, cells, head.neighbours ? 1.0f : 0.5f);
        float best = found.best;

        float4 box = 0.0f;
        float object_delta = -head.obj_normalizer * object;
        if (best > head.ignore_thresh && activated(head, largest_score(input + 5, cells.classes)) > CONFIDENT)
            object_delta = head.objectness_smooth ? head.obj_normalizer * (best - object) : 0.0f;

        // A prediction past `truth_thresh` takes its nearest truth first, in a turn of its own.
        bool is_close = head.truth_thresh < 1.0f && best > head.truth_thresh, has_truth = false;
        for (int t = found.first - is_close; t < found.first || t <= found.last; t = near_after(found, t)) {
            bool by_overlap = t < found.first;
            Truth truth = truths[by_overlap ? found.nearest : t];
            if (!is_usable(truth, cells)) continue;
            if (!by_overlap && !(is_near(head, truth, slot, cells) && answers_for(head, START(anchors), own, box_of(truth).zw)))
                continue;
            float weight = START(class_weights)[truth.class], score = activated(head, load1(input + 5 + truth.class));
            __global stored *class_delta = delta + 5 + truth.class;
            bool is_first = !has_truth || starts_afresh(head, class_delta, score);
            if (has_truth && is_first)
                for (int c = 0; c < cells.classes; c++) store1(delta + 5 + c, 0.0f);
            has_truth = true;
            set_class(class_delta, weight * (is_first ? head.cls_normalizer : 1.0f) * (1.0f - absent_target(head) - score));
            box += box_delta(head, p, box_of(truth), weight);
            if (by_overlap) {
                object_delta = head.obj_normalizer * ((head.objectness_smooth ? best * best : 1.0f) - object);
                if (head.objectness_smooth) set_class(class_delta, weight * (best * best - score));
                continue;
            }
            float goal = head.rescore ? best : 1.0f;
            if (!head.objectness_smooth || object_delta == 0.0f) object_delta = weight * head.obj_normalizer * (goal - object);
            if (head.iou_loss != MSE) cost.x += 1.0f - box_quality(head.iou_loss, p.box, box_of(truth));
            cost.w += 1.0f;
        }

        if (has_truth) {
            float2 sums = finish_classes(head, cells.classes, input + 5, delta + 5);
            cost.z += sums.x;
            if (head.iou_thresh < 1.0f && sums.y > 0.0f) box /= sums.y;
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
                                                      SLICE(const float, positives), int columns, HEAD) {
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
__kernel GROUP(GROUP_SIZE, 1) void yolo_activate(CONST_TENSOR(x), TENSOR(y), HEAD) {
    EACH_OF_GROUP(i, run_pixels(cells) * cells.padded) {
        int pixel = get_group_id(0) * cells.run + i / cells.padded, channel = i % cells.padded;
        int entry = channel % (5 + cells.classes);
        float raw = load1(AT(x, pixel, channel)), value = entry == 2 || entry == 3 ? raw : activated(head, raw);
        if (entry < 2) value = stretched(head, value).x;
        store1(AT(y, pixel, channel), channel < cells.anchors * (5 + cells.classes) ? value : 0.0f);
    }
}

// Writes  records, count; see head.cl
__kernel GROUP(GROUP_SIZE, 1) void yolo_decode(DECODE_ARGUMENTS, HEAD) {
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
