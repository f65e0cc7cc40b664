//! The head of YOLOv3 and later.

use std::array::from_fn;

use super::boxes::{Grid, Rectangle, direction, first_best, giou, iou, shape_iou, squares};
use super::{Outcome, logistic};
use crate::config::{IouLoss, Shape, Yolo};

struct Image<'a> {
    head: &'a Yolo,
    grid: &'a Grid<'a>,
    /// In fractions of the input.
    anchors: Vec<[f64; 2]>,
    values: Vec<Vec<f64>>,
    deltas: Vec<Vec<f64>>,
}

pub fn outcome(head: &Yolo, grid: &Grid, input: Shape) -> Outcome {
    let stretch = f64::from(head.scale_x_y);
    let activate = |(k, &raw): (usize, &f64)| {
        let value = if head.new_coords || k == 2 || k == 3 { raw } else { logistic(raw) };
        if k < 2 { stretch * value - (stretch - 1.0) / 2.0 } else { value }
    };
    let relative = |&[w, h]: &[f32; 2]| {
        [f64::from(w) / input.width as f64, f64::from(h) / input.height as f64]
    };
    let anchors = head.anchors.iter().map(relative).collect();
    let values = grid.slots.iter().map(|raw| raw.iter().enumerate().map(activate).collect());
    let deltas = grid.slots.iter().map(|raw| vec![0.0; raw.len()]).collect();
    let mut image = Image { head, grid, anchors, values: values.collect(), deltas };
    (0..grid.slots.len()).for_each(|slot| image.background(slot));
    let shortfalls: Vec<_> = grid.truths.iter().flat_map(|&truth| image.assign(truth)).collect();
    for delta in image.deltas.iter_mut().filter(|_| head.iou_thresh < 1.0) {
        let wanted = delta[5..].iter().filter(|&&class| class > 0.0).count().max(1);
        delta[..4].iter_mut().for_each(|side| *side /= wanted as f64);
    }
    let (mut costs, mut positives) = (squares(&image.deltas), 0);
    if head.iou_loss != IouLoss::Mse {
        costs = costs.map(|cost| f64::from(head.obj_normalizer) * cost);
        (costs[0], positives) =
            (f64::from(head.iou_normalizer) * shortfalls.iter().sum::<f64>(), shortfalls.len());
    }
    Outcome { activated: image.values.concat(), delta: image.deltas.concat(), costs, positives }
}

impl Image<'_> {
    fn anchor(&self, slot: usize) -> [f64; 2] {
        self.anchors[self.head.mask[slot % self.grid.anchors]]
    }

    fn predicted(&self, slot: usize) -> Rectangle {
        let v = &self.values[slot];
        from_fn(|k| match k {
            0 | 1 => (self.grid.cell(slot)[k] + v[k]) / self.grid.sides[k],
            _ if self.head.new_coords => 4.0 * v[k] * v[k] * self.anchor(slot)[k - 2],
            _ => v[k].exp() * self.anchor(slot)[k - 2],
        })
    }

    fn pull_object(&mut self, slot: usize, target: f64, weight: f64) {
        self.deltas[slot][4] =
            weight * f64::from(self.head.obj_normalizer) * (target - self.values[slot][4]);
    }

    /// Adds the box δ, sets the class δ, and gives the weight of the class.
    fn pull(&mut self, slot: usize, (truth, class): (Rectangle, usize)) -> f64 {
        let (head, grid, v) = (self.head, self.grid, &self.values[slot]);
        let (limit, counters) = (f64::from(head.max_delta), &head.counters_per_class);
        let (weight, first_weight) = counters.iter().max().map_or((1.0, 1.0), |&largest| {
            let weight = (f64::from(largest) / f64::from(counters[class].max(1))).min(limit);
            (weight, weight * f64::from(head.cls_normalizer))
        });
        let scale = weight * f64::from(head.iou_normalizer);
        let (g, anchor) =
            (direction(head.iou_loss, self.predicted(slot), truth), self.anchor(slot));
        let delta = &mut self.deltas[slot];
        for k in 0..4 {
            let target = match k {
                0 | 1 => truth[k] * grid.sides[k] - grid.cell(slot)[k],
                _ if head.new_coords => (truth[k] / (4.0 * anchor[k - 2])).sqrt(),
                _ => (truth[k] / anchor[k - 2]).ln(),
            };
            let growth = if k < 2 || head.new_coords { 1.0 } else { v[k].exp() };
            delta[k] += match head.iou_loss {
                IouLoss::Mse => scale * (2.0 - truth[2] * truth[3]) * (target - v[k]),
                _ => (scale * g[k] * growth).clamp(-limit, limit),
            };
        }
        let (floor, is_first) = (f64::from(head.label_smoothing) / 2.0, delta[5 + class] == 0.0);
        (5..v.len()).filter(|_| is_first).for_each(|k| delta[k] = floor - v[k]);
        delta[5 + class] =
            (1.0 - floor - v[5 + class]) * if is_first { first_weight } else { weight };
        weight
    }

    /// What every prediction gets, before any truth is assigned.
    fn background(&mut self, slot: usize) {
        let (head, (nearest, best)) = (self.head, self.grid.nearest(self.predicted(slot)));
        if best <= head.ignore_thresh.into() || self.values[slot][5..].iter().all(|&p| p <= 0.25) {
            self.pull_object(slot, 0.0, 1.0);
        } else if head.objectness_smooth {
            self.pull_object(slot, best, 1.0);
        }
        if best > head.truth_thresh.into() {
            let truth @ (_, class) = self.grid.truths[nearest];
            let weight = self.pull(slot, truth);
            self.pull_object(slot, if head.objectness_smooth { best * best } else { 1.0 }, 1.0);
            if head.objectness_smooth {
                self.deltas[slot][5 + class] =
                    weight * (best * best - self.values[slot][5 + class]);
            }
        }
    }

    /// Applies one truth, and gives each of its positives' shortfall from a perfect overlap.
    fn assign(&mut self, truth @ (wanted @ [x, y, ..], _): (Rectangle, usize)) -> Vec<f64> {
        let (head, grid) = (self.head, self.grid);
        let fits: Vec<_> = self.anchors.iter().map(|&anchor| shape_iou(anchor, wanted)).collect();
        let best = first_best(fits.iter().copied()).0;
        let [across, down] = grid.sides.map(|side| 0.5 * f64::from(head.neighbours) / side);
        let points = [[x, y], [x - across, y], [x + across, y], [x, y - down], [x, y + down]];
        let cells: std::collections::BTreeSet<_> = points.map(|point| grid.slot_at(point)).into();
        let mut shortfalls = Vec::new();
        for slot in cells.into_iter().flat_map(|first| first..first + grid.anchors) {
            let (anchor, predicted) = (head.mask[slot % grid.anchors], self.predicted(slot));
            if anchor == best || fits[anchor] > head.iou_thresh.into() {
                let weight = self.pull(slot, truth);
                if !head.objectness_smooth || self.deltas[slot][4] == 0.0 {
                    let target = if head.rescore { grid.nearest(predicted).1 } else { 1.0 };
                    self.pull_object(slot, target, weight);
                }
                let quality = if head.iou_loss == IouLoss::Giou { giou } else { iou };
                shortfalls.push(1.0 - quality(predicted, wanted));
            }
        }
        shortfalls
    }
}
