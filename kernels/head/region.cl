// The YOLOv2 head.

typedef struct {
    uint softmax, bias_match, rescore;
    float thresh, object_scale, noobject_scale, class_scale, coord_scale;
} Region;

// The anchors are in cells.
#define HEAD SLICE(const float2, anchors), Region head, Cells cells

// Until this many images have been seen, every box is drawn towards its anchor.
#define PRIOR_IMAGES 12800

// A slot's largest class score, and the reciprocal of the sum of exponentials relative to it.
INLINE float2 softmax_terms(__global const stored *scores, int classes) {
    float largest = largest_score(scores, classes), sum = 0.0f;
    EACH_EIGHT(first, classes) sum += sum_classes(exp(load_classes(scores, first, classes) - largest), first, classes);
    return (float2)(largest, 1.0f / sum);
}

// Of one score, or a vector of them.
#define probability(head, score, terms) (head.softmax ? exp((score) - terms.x) * terms.y : (score))

// The anchor that answers for a truth of this size, in cells.
INLINE int chosen_anchor(Region head, Cells cells, __global const float2 *anchors,
                         __global const stored *pixel, float2 size) {
    int chosen = 0;
    float best = 0.0f;
#pragma unroll 4
    for (int anchor = 0; anchor < cells.anchors; anchor++) {
        float2 shape = anchors[anchor];
        if (!head.bias_match) shape *= exp(load_box(pixel + anchor * (5 + cells.classes)).zw);
        float fit = shape_iou(shape, size);
        if (fit > best) best = fit, chosen = anchor;
    }
    return chosen;
}

// Writes  dx, costs
__kernel GROUP(GROUP_SIZE, 1) void region_loss(LOSS_ARGUMENTS, HEAD) {
    __local float4 shared[GROUP_SIZE];
    float2 grid = (float2)(cells.width, cells.height);
    float4 cost = 0.0f;
    clear_run(PASS(dx), cells);
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        __global stored *delta = AT(dx, slot.pixel, slot.channel);
        __global const Truth *truths = START(truths) + slot.image * max_boxes;
        float2 anchor = START(anchors)[slot.anchor], cell = convert_float2(slot.cell);
        float4 raw = load_box(input), powers = exp((float4)(-raw.xy, raw.zw));
        float2 centre = 1.0f / (1.0f + powers.xy);
        float4 box = (float4)((cell + centre) / grid, powers.zw * anchor / grid);
        float raw_object = load1(input + 4), object = logistic(raw_object);
        Survey found = survey(truths, min(START(counts)[slot.image], max_boxes), box, slot, cells, 0.5f);

        // A later truth overwrites an earlier one, so the slot belongs to the last that picks it.
        int owner = found.last;
        for (; owner >= found.first; owner = near_before(found, owner)) {
            Truth truth = truths[owner];
            if (is_usable(truth, cells) && lies_in(truth, slot, cells) &&
                chosen_anchor(head, cells, START(anchors), AT(x, slot.pixel, 0), box_of(truth).zw * grid) == slot.anchor)
                break;
        }

        float4 target = (float4)(0.5f, 0.5f, 0.0f, 0.0f);
        float box_scale = clock.seen < PRIOR_IMAGES ? 0.01f : 0.0f;
        float object_delta = found.best > head.thresh ? 0.0f : -head.noobject_scale * object;
        if (owner >= found.first) {
            Truth truth = truths[owner];
            float4 wanted = box_of(truth);
            target = (float4)(wanted.xy * grid - cell, log(wanted.zw * grid / anchor));
            box_scale = head.coord_scale;
            object_delta = head.object_scale * ((head.rescore ? iou(box, wanted) : 1.0f) - object);
            float2 terms = softmax_terms(input + 5, cells.classes);
            EACH_EIGHT(first, cells.classes) {
                float8 scores = load_classes(input + 5, first, cells.classes);
                float8 one_hot = select((float8)0.0f, (float8)1.0f, EIGHT(first) == (int)truth.class);
                float8 deltas = head.class_scale * (one_hot - probability(head, scores, terms));
                store_classes(delta + 5, first, cells.classes, deltas);
                cost.z += sum_classes(deltas * deltas, first, cells.classes);
            }
        }
        float4 box_delta = box_scale * (target - (float4)(centre, raw.zw));
        box_delta.xy *= centre * (1.0f - centre);
        object_delta *= object * (1.0f - object);
        store_slot(delta, box_delta, object_delta);
        cost.x += squares(box_delta);
        cost.y += object_delta * object_delta + taint(raw, raw_object);
    }
    cost = combine(cost, false, shared);
    if (get_local_id(0) == 0) write_costs(START(costs) + get_group_id(0), cost_stride, cost_weight * cost.xyz);
}

// The activated values. Sizes stay as they are.
__kernel GROUP(GROUP_SIZE, 1) void region_activate(CONST_TENSOR(x), TENSOR(y), HEAD) {
    clear_run(PASS(y), cells);
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        __global stored *output = AT(y, slot.pixel, slot.channel);
        float4 raw = load_box(input);
        store_slot(output, (float4)(logistic(raw.x), logistic(raw.y), raw.zw), logistic(load1(input + 4)));
        float2 terms = softmax_terms(input + 5, cells.classes);
        for (int c = 5; c < 5 + cells.classes; c++) store1(output + c, probability(head, load1(input + c), terms));
    }
}

// Writes  records, count; see head.cl
__kernel GROUP(GROUP_SIZE, 1) void region_decode(DECODE_ARGUMENTS, HEAD) {
    EACH_OF_GROUP(index, run_pixels(cells) * cells.anchors) {
        Slot slot = slot_of_run(cells, index);
        __global const stored *input = AT(x, slot.pixel, slot.channel);
        float object = logistic(load1(input + 4));
        if (head.softmax && !(object > threshold)) continue;
        float4 raw = load_box(input);
        float2 grid = (float2)(cells.width, cells.height), terms = softmax_terms(input + 5, cells.classes);
        float2 centre = convert_float2(slot.cell) + (float2)(logistic(raw.x), logistic(raw.y));
        float4 box = (float4)(centre / grid, exp(raw.zw) * START(anchors)[slot.anchor] / grid);
        if (!(object * probability(head, terms.x, terms) + taint(box, object) > threshold)) continue;
        uint number = slot_number(slot, cells, first, slots);
        __global float *scores = claim(START(records), START(count), number, box, cells.classes);
        for (int c = 0; c < cells.classes; c++) scores[c] = object * probability(head, load1(input + 5 + c), terms);
    }
}
