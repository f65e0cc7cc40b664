// Darknet's IoU losses. Their directions are Darknet's own, and not quite the true gradients.

// Mirrors `IouLoss` in src/config/heads.rs.
enum { MSE, IOU, GIOU, DIOU, CIOU };

// 1 where a comparison of vectors holds, else 0.
INLINE float2 ones(int2 holds) { return select((float2)0.0f, (float2)1.0f, holds); }

// The sides of the smallest box around both.
INLINE float2 hull(float4 a, float4 b) {
    return max(high_edges(a), high_edges(b)) - min(low_edges(a), low_edges(b));
}

// The figure whose shortfall from 1 is the box cost.
INLINE float box_quality(uint loss, float4 box, float4 truth) {
    float quality = iou(box, truth);
    if (loss != GIOU) return quality;
    float2 inner = max(overlap(box, truth), (float2)0.0f), outer = hull(box, truth);
    float either = box.z * box.w + truth.z * truth.w - inner.x * inner.y, around = outer.x * outer.y;
    return quality - (around - either) / around;
}

// Which way the centre and the size of `box` should move. Each float2 holds both axes.
INLINE float4 iou_direction(uint loss, float4 box, float4 truth) {
    float2 low = low_edges(box), high = high_edges(box), true_low = low_edges(truth), true_high = high_edges(truth);
    float2 inner = overlap(box, truth), outer = hull(box, truth);
    float both = inner.x * inner.y, either = box.z * box.w + truth.z * truth.w - both;
    float2 low_outside = ones(low < true_low), high_outside = ones(high > true_high);

    // Derivatives by the low edges (left, top) and then the high ones (right, bottom).
    float4 d_both = (float4)(-inner.yx * ones(low > true_low), inner.yx * ones(high < true_high));
    float4 d_either = (float4)(-box.wz, box.wz) - d_both, edges = 0.0f;
    if (either > 0.0f && (loss == IOU || (inner.x > 0.0f && inner.y > 0.0f)))
        edges = (either * d_both - both * d_either) / (either * either);
    if (loss == GIOU) {
        float around = outer.x * outer.y;
        float4 d_around = (float4)(-outer.yx * low_outside, outer.yx * high_outside);
        edges += (around * d_either - either * d_around) / (around * around);
    }
    float2 centre = edges.xy + edges.zw, size = edges.zw - edges.xy;

    if (loss == DIOU || loss == CIOU) {
        float2 apart = truth.xy - box.xy;
        float diagonal = dot(outer, outer), distance = dot(apart, apart), square = diagonal * diagonal;
        centre += 2.0f * (apart * diagonal - outer * distance * (high_outside - low_outside)) / square;
        size += outer * distance * (high_outside + low_outside) / square;
    }
    if (loss == CIOU) {
        float2 angles = atan((float2)(truth.z / truth.w, box.z / box.w));
        float turn = angles.x - angles.y, unit = 4.0f / (M_PI_F * M_PI_F), mismatch = unit * turn * turn;
        float weight = mismatch / (1.0f - both / either + mismatch + 1e-6f);
        size += 2.0f * unit * weight * turn * (float2)(box.w, -box.z);
    }
    return (float4)(centre, size);
}
