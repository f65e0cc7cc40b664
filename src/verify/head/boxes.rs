//! Boxes and slots, for the references of the detection heads.

use std::f64::consts::PI;

use crate::config::{IouLoss, Shape};
use crate::ops::Truth;

/// Centre and size, in fractions of the input.
pub type Rectangle = [f64; 4];

/// One image at a head. Slots are numbered by row, column and anchor.
pub struct Grid<'a> {
    /// Columns and rows.
    pub sides: [f64; 2],
    pub anchors: usize,
    /// Each slot's raw values.
    pub slots: Vec<&'a [f64]>,
    /// Those that have an area, each with its class.
    pub truths: Vec<(Rectangle, usize)>,
}

impl<'a> Grid<'a> {
    pub fn new(shape: Shape, classes: usize, x: &'a [f64], truths: &[Truth]) -> Self {
        let usable = truths.iter().filter(|truth| truth.w * truth.h > 0.0);
        Self {
            sides: [shape.width as f64, shape.height as f64],
            anchors: shape.channels / (5 + classes),
            slots: x.chunks(5 + classes).collect(),
            truths: usable
                .map(|t| ([t.x, t.y, t.w, t.h].map(f64::from), t.class as usize))
                .collect(),
        }
    }

    /// The column and row of a slot.
    pub fn cell(&self, slot: usize) -> [f64; 2] {
        let (cell, columns) = (slot / self.anchors, self.sides[0] as usize);
        [(cell % columns) as f64, (cell / columns) as f64]
    }

    /// The first slot of the cell that holds a point, or that is nearest to it.
    pub fn slot_at(&self, point: [f64; 2]) -> usize {
        let [column, row] =
            [0, 1].map(|k| (point[k] * self.sides[k]).min(self.sides[k] - 1.0) as usize);
        (row * self.sides[0] as usize + column) * self.anchors
    }

    /// The truth that a box overlaps most, and by how much.
    pub fn nearest(&self, predicted: Rectangle) -> (usize, f64) {
        first_best(self.truths.iter().map(|&(truth, _)| iou(predicted, truth)))
    }
}

pub fn first_best(fits: impl Iterator<Item = f64>) -> (usize, f64) {
    fits.enumerate().fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best })
}

/// The sums of squares of the box, object and class parts of every slot's δ.
pub fn squares(deltas: &[Vec<f64>]) -> [f64; 3] {
    [0..4, 4..5, 5..deltas[0].len()]
        .map(|part| deltas.iter().flat_map(|delta| &delta[part.clone()]).map(|d| d * d).sum())
}

/// The low and high edges of a box along one axis.
fn edges(of: Rectangle, axis: usize) -> (f64, f64) {
    (of[axis] - of[axis + 2] / 2.0, of[axis] + of[axis + 2] / 2.0)
}

/// The sides of the intersection, which may be negative, and of the hull.
fn extents(a: Rectangle, b: Rectangle) -> ([f64; 2], [f64; 2]) {
    let pairs = [0, 1].map(|axis| (edges(a, axis), edges(b, axis)));
    (
        pairs.map(|(a, b)| a.1.min(b.1) - a.0.max(b.0)),
        pairs.map(|(a, b)| a.1.max(b.1) - a.0.min(b.0)),
    )
}

/// The areas of the intersection, the union and the hull.
fn areas(a: Rectangle, b: Rectangle) -> [f64; 3] {
    let (inner, outer) = extents(a, b);
    let both = inner[0].max(0.0) * inner[1].max(0.0);
    [both, a[2] * a[3] + b[2] * b[3] - both, outer[0] * outer[1]]
}

pub fn iou(a: Rectangle, b: Rectangle) -> f64 {
    let [both, either, _] = areas(a, b);
    both / either
}

pub fn giou(a: Rectangle, b: Rectangle) -> f64 {
    let [both, either, hull] = areas(a, b);
    both / either - (hull - either) / hull
}

pub fn shape_iou([w, h]: [f64; 2], truth: Rectangle) -> f64 {
    iou([truth[0], truth[1], w, h], truth)
}

/// Darknet's direction for the centre and size of `p`.
pub fn direction(loss: IouLoss, p: Rectangle, truth: Rectangle) -> Rectangle {
    let (inner, outer) = extents(p, truth);
    let (i, hull) = (inner[0] * inner[1], outer[0] * outer[1]);
    let (u, c) = (p[2] * p[3] + truth[2] * truth[3] - i, outer[0].powi(2) + outer[1].powi(2));
    let s = (p[0] - truth[0]).powi(2) + (p[1] - truth[1]).powi(2);
    let pulls = u > 0.0 && (loss == IouLoss::Iou || inner.iter().all(|&side| side > 0.0));
    let mut g = [0.0; 4];
    for (axis, other) in [(0, 1), (1, 0)] {
        let (own, wanted) = (edges(p, axis), edges(truth, axis));
        // `sign` points outwards, and `beyond` is how far the edge lies outside the truth's.
        for (sign, beyond) in [(-1.0, wanted.0 - own.0), (1.0, own.1 - wanted.1)] {
            let (outside, di) =
                (f64::from(beyond > 0.0), sign * inner[other] * f64::from(beyond < 0.0));
            let du = sign * p[other + 2] - di;
            let mut e = if pulls { (u * di - i * du) / (u * u) } else { 0.0 };
            if loss == IouLoss::Giou {
                e += du / hull - u * sign * outer[other] * outside / (hull * hull);
            }
            g[axis] += e;
            g[axis + 2] += sign * e;
            if matches!(loss, IouLoss::Diou | IouLoss::Ciou) {
                g[axis] +=
                    (truth[axis] - p[axis]) / c - 2.0 * outer[axis] * s * sign * outside / (c * c);
                g[axis + 2] += outer[axis] * s * outside / (c * c);
            }
        }
    }
    if loss == IouLoss::Ciou {
        let theta = (truth[2] / truth[3]).atan() - (p[2] / p[3]).atan();
        let v = 4.0 * theta * theta / (PI * PI);
        let pull = 8.0 * v / (1.0 - i / u + v + 1e-6) * theta / (PI * PI);
        g[2] += pull * p[3];
        g[3] -= pull * p[2];
    }
    g
}
