//! Non-maximum suppression.
//!
//! Suppression is per class, but whether one box covers another does not depend on the class. So
//! the boxes that a survivor covers are found once, by a sweep along x, and serve every class.

use super::Detection;
use crate::config::{LayerKind, Network, NmsKind};
use crate::data::Bounds;

/// The exponent of the distance term in Darknet's `greedynms`.
const GREEDY_EXPONENT: f32 = 0.6;

/// A decoded box with a score for every class.
pub struct Candidate<'a> {
    pub bounds: Bounds,
    pub scores: &'a [f32],
}

#[derive(Clone, Copy, Debug)]
pub struct Nms {
    /// A survivor suppresses a box whose overlap with it exceeds this.
    pub overlap: f32,
    /// With one, overlap is IoU less the relative squared distance of the centres to this power.
    pub exponent: Option<f32>,
}

/// The width and height that two boxes share, which are negative where they lie apart.
fn common(a: Bounds, b: Bounds) -> [f32; 2] {
    // `f32::min` spends instructions on NaN.
    let lesser = |one: f32, other: f32| if one < other { one } else { other };
    let side =
        |apart: f32, one, other| lesser((one + other) / 2.0 - apart.abs(), lesser(one, other));
    [side(a.x - b.x, a.w, b.w), side(a.y - b.y, a.h, b.h)]
}

fn iou(a: Bounds, b: Bounds) -> f32 {
    let [w, h] = common(a, b);
    let common = w.max(0.0) * h.max(0.0);
    common / (a.w * a.h + b.w * b.h - common)
}

impl Nms {
    /// The kind that the network's last head names.
    pub fn new(network: &Network, overlap: f32) -> Self {
        let exponent = match network.last_head() {
            Some(LayerKind::Yolo(yolo)) => match yolo.nms_kind {
                NmsKind::Default => None,
                NmsKind::Greedy => Some(GREEDY_EXPONENT),
                NmsKind::Diou => Some(yolo.beta_nms),
            },
            _ => None,
        };
        Self { overlap, exponent }
    }

    pub fn covers(&self, a: Bounds, b: Bounds) -> bool {
        let distance = |exponent| {
            let ((dx, dy), [common_w, common_h]) = ((a.x - b.x, a.y - b.y), common(a, b));
            let (outer_w, outer_h) = (a.w + b.w - common_w, a.h + b.h - common_h);
            ((dx * dx + dy * dy) / (outer_w * outer_w + outer_h * outer_h)).powf(exponent)
        };
        iou(a, b) - self.exponent.map_or(0.0, distance) > self.overlap
    }

    /// The survivors among the scores over `threshold`, best first. Ties go to the earlier box.
    pub fn apply(&self, candidates: &[Candidate], threshold: f32) -> Vec<Detection> {
        let mut by_x: Vec<_> = candidates.iter().map(|c| c.bounds).zip(0u32..).collect();
        by_x.sort_unstable_by(|a, b| a.0.x.total_cmp(&b.0.x));
        let sides: [Vec<f32>; 4] = [0, 1, 2, 3].map(|side| {
            by_x.iter().map(|&(Bounds { x, y, w, h }, _)| [x, y, w, h][side]).collect()
        });
        // An IoU over t needs a common width over t times the wider box's, so the centres are
        // within this many of either box's widths.
        let reach = (1.0 - self.overlap) * (0.5 / self.overlap).max(1.0) + 1e-3;
        let mut ious = Vec::new();
        let mut covered_by = |bounds: Bounds| -> Vec<u32> {
            let start = sides[0].partition_point(|&x| x < bounds.x - reach * bounds.w);
            let count = sides[0][start..].partition_point(|&x| x <= bounds.x + reach * bounds.w);
            // The IoUs come first and apart, so that they are found in vectors.
            let [x, y, w, h] = sides.each_ref().map(|side| &side[start..][..count]);
            ious.clear();
            ious.extend(
                (0..count).map(|at| iou(bounds, Bounds { x: x[at], y: y[at], w: w[at], h: h[at] })),
            );
            let near = by_x[start..].iter().zip(&ious).filter(|(_, iou)| **iou > self.overlap);
            near.filter(|(other, _)| self.covers(bounds, other.0))
                .map(|(other, _)| other.1)
                .collect()
        };

        let mut ranked = vec![Vec::new(); candidates.first().map_or(0, |c| c.scores.len())];
        for (index, candidate) in candidates.iter().enumerate() {
            for (rank, &score) in ranked.iter_mut().zip(candidate.scores) {
                if score > threshold {
                    // The bits of positive floats are in the floats' order.
                    rank.push(u64::from(!score.to_bits()) << 32 | index as u64);
                }
            }
        }
        let mut covered = vec![None; candidates.len()];
        let mut suppressed_in = vec![usize::MAX; candidates.len()];
        let mut survivors = Vec::new();
        for (class, mut rank) in ranked.into_iter().enumerate() {
            rank.sort_unstable();
            for index in rank.into_iter().map(|key| key as u32 as usize) {
                if suppressed_in[index] != class {
                    let Candidate { bounds, scores } = candidates[index];
                    survivors.push(Detection { class, score: scores[class], bounds });
                    for &other in &*covered[index].get_or_insert_with(|| covered_by(bounds)) {
                        suppressed_in[other as usize] = class;
                    }
                }
            }
        }
        survivors.sort_by(|a, b| b.score.total_cmp(&a.score));
        survivors
    }
}
