//! The YOLOv2 head.

use super::boxes::{Grid, Rectangle, first_best, iou, shape_iou, squares};
use super::{Outcome, logistic, softmax};
use crate::config::Region;

pub fn outcome(head: &Region, grid: &Grid, seen: u32) -> Outcome {
    let activate = |raw: &&[f64]| {
        let classes = if head.softmax { softmax(&raw[5..], 1.0) } else { raw[5..].to_vec() };
        [vec![logistic(raw[0]), logistic(raw[1]), raw[2], raw[3], logistic(raw[4])], classes]
            .concat()
    };
    let values: Vec<_> = grid.slots.iter().map(activate).collect();
    let anchor = |slot: usize| {
        [0, 1].map(|k| f64::from(head.anchors[slot % grid.anchors][k]) / grid.sides[k])
    };
    let around = |slot: usize, v: &[f64]| -> Rectangle {
        let [x, y] = [0, 1].map(|k| (grid.cell(slot)[k] + v[k]) / grid.sides[k]);
        [x, y, v[2].exp() * anchor(slot)[0], v[3].exp() * anchor(slot)[1]]
    };
    let predicted = |slot: usize| around(slot, &values[slot]);
    let pull_box = |delta: &mut [f64], slot: usize, target: Rectangle, scale: f64| {
        for (k, v) in [0, 1].map(|k| (k, &values[slot])) {
            let offset = target[k] * grid.sides[k] - grid.cell(slot)[k];
            delta[k] = scale * (offset - v[k]) * v[k] * (1.0 - v[k]);
            delta[k + 2] = scale * ((target[k + 2] / anchor(slot)[k]).ln() - v[k + 2]);
        }
    };
    let pull_object = |slot: usize, target: f64, scale: f32| {
        let o = values[slot][4];
        f64::from(scale) * (target - o) * o * (1.0 - o)
    };

    let mut deltas = vec![vec![0.0; values[0].len()]; values.len()];
    for (slot, delta) in deltas.iter_mut().enumerate() {
        if grid.nearest(predicted(slot)).1 <= head.thresh.into() {
            delta[4] = pull_object(slot, 0.0, head.noobject_scale);
        }
        if seen < 12_800 {
            pull_box(delta, slot, around(slot, &[0.5, 0.5, 0.0, 0.0]), 0.01);
        }
    }
    for &(truth, class) in &grid.truths {
        let first = grid.slot_at([truth[0], truth[1]]);
        let size =
            |slot| if head.bias_match { anchor(slot) } else { [2, 3].map(|k| predicted(slot)[k]) };
        let slot =
            first + first_best((first..first + grid.anchors).map(|s| shape_iou(size(s), truth))).0;
        let delta = &mut deltas[slot];
        pull_box(delta, slot, truth, head.coord_scale.into());
        let target = if head.rescore { iou(predicted(slot), truth) } else { 1.0 };
        delta[4] = pull_object(slot, target, head.object_scale);
        for (c, p) in values[slot][5..].iter().enumerate() {
            delta[5 + c] = f64::from(head.class_scale) * (f64::from(c == class) - p);
        }
    }
    Outcome {
        activated: values.concat(),
        costs: squares(&deltas),
        delta: deltas.concat(),
        positives: 0,
    }
}
