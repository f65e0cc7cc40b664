//! The heads' losses. The references apply the truths one after another, as Darknet does.

mod boxes;
mod region;
mod yolo;

use anyhow::Result;

use super::{Case, Expected, Extent, Noise, Rig};
use crate::config::{IouLoss, Layer, LayerKind, Network, Node, Region, Shape, Softmax, Yolo};
use crate::ops::head::{self, Head};
use crate::ops::{Truth, Truths};

/// The truths in each image. The crowded one has many that share a slot.
const COUNTS: [usize; 4] = [7, 0, 260, 1];
const MAX_BOXES: usize = 261;
const INPUT: Shape = Shape { width: 96, height: 64, channels: 3 };

struct HeadCase {
    label: &'static str,
    kind: LayerKind,
    shape: Shape,
    classes: usize,
    seen: u32,
    accumulate: bool,
}

/// What a reference works out for one image.
struct Outcome {
    activated: Vec<f64>,
    delta: Vec<f64>,
    /// Box, object and class.
    costs: [f64; 3],
    /// What the box cost is a mean over, if it is one.
    positives: usize,
}

pub(super) fn cases() -> Vec<impl Case> {
    let case = |label, kind: LayerKind, [width, height]: [usize; 2], classes| {
        let channels = kind.anchors_per_cell().map_or(classes, |anchors| anchors * (5 + classes));
        let shape = Shape { width, height, channels };
        HeadCase { label, kind, shape, classes, seen: 12_800, accumulate: classes % 2 == 0 }
    };
    let softmax = |groups, temperature, label_smoothing| {
        LayerKind::Softmax(Softmax { groups, temperature, label_smoothing })
    };
    let region = Region {
        anchors: vec![[0.7, 1.1], [2.0, 1.3], [3.1, 2.9]],
        thresh: 0.6,
        object_scale: 5.0,
        noobject_scale: 0.7,
        class_scale: 1.3,
        coord_scale: 0.9,
        ..Region::default()
    };
    let usual = Region { softmax: true, bias_match: true, rescore: true, ..region.clone() };
    let yolo = |change: fn(&mut Yolo)| {
        let mut yolo = Yolo {
            anchors: vec![[8.0, 11.0], [20.0, 13.0], [22.0, 30.0], [50.0, 24.0], [61.0, 47.0]],
            mask: vec![3, 1, 2],
            ignore_thresh: 0.5,
            truth_thresh: 1.0,
            iou_thresh: 1.0,
            iou_normalizer: 0.75,
            obj_normalizer: 0.6,
            cls_normalizer: 0.4,
            max_delta: 3.0,
            scale_x_y: 1.1,
            ..Yolo::default()
        };
        change(&mut yolo);
        LayerKind::Yolo(yolo)
    };
    let yolos: [(_, fn(&mut Yolo)); 10] = [
        ("yolo saturated", |y| y.new_coords = true),
        ("yolo mse", |_| {}),
        ("yolo mse new_coords", |y| (y.new_coords, y.label_smoothing) = (true, 0.1)),
        ("yolo iou", |y| y.iou_loss = IouLoss::Iou),
        ("yolo giou new_coords", |y| (y.iou_loss, y.new_coords) = (IouLoss::Giou, true)),
        ("yolo diou smooth", |y| (y.iou_loss, y.objectness_smooth) = (IouLoss::Diou, true)),
        ("yolo ciou iou_thresh", |y| (y.iou_loss, y.iou_thresh) = (IouLoss::Ciou, 0.3)),
        ("yolo counters", |y| (y.counters_per_class, y.truth_thresh) = (vec![10, 0, 7], 0.6)),
        ("yolo truth_thresh smooth", |y| (y.truth_thresh, y.objectness_smooth) = (0.6, true)),
        ("yolo neighbours rescore", |y| (y.neighbours, y.rescore) = (true, true)),
    ];
    let mut cases = vec![
        case("softmax", softmax(1, 1.0, 0.0), [1, 1], 1003),
        case("softmax groups", softmax(3, 2.0, 0.1), [1, 1], 6),
        case("region", LayerKind::Region(usual), [7, 5], 20),
        HeadCase { seen: 12_799, ..case("region early", LayerKind::Region(region), [5, 3], 1) },
        case("yolo", yolo(|y| y.mask = vec![4]), [1, 1], 83),
    ];
    cases.extend(yolos.map(|(label, change)| case(label, yolo(change), [7, 5], 3)));
    cases
}

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softmax(scores: &[f64], temperature: f64) -> Vec<f64> {
    let powers = scores.iter().map(|score| (score / temperature).exp());
    let sum: f64 = powers.clone().sum();
    powers.map(|power| power / sum).collect()
}

fn classify(head: &Softmax, x: &[f64], truth: Option<&Truth>) -> Outcome {
    let groups = x.chunks(x.len() / head.groups);
    let activated: Vec<_> =
        groups.flat_map(|group| softmax(group, head.temperature.into())).collect();
    let (mut delta, mut cost, smoothing) =
        (vec![0.0; x.len()], 0.0, f64::from(head.label_smoothing));
    if let Some(truth) = truth {
        for (class, p) in activated.iter().enumerate() {
            let is_true = class == truth.class as usize;
            delta[class] =
                if is_true { 1.0 - smoothing } else { smoothing / (x.len() - 1) as f64 } - p;
            cost -= if is_true || smoothing > 0.0 { p.ln() } else { 0.0 };
        }
    }
    Outcome { activated, delta, costs: [0.0, 0.0, cost], positives: 0 }
}

impl HeadCase {
    /// `[images][MAX_BOXES]`, with one on the far edge and one without area.
    fn truths(&self) -> Vec<Truth> {
        let truth = |at: usize| {
            let [x, y, w, h, class] =
                [2, 3, 4, 5, 6].map(|seed| Noise::new(seed).at(at).abs() as f32);
            let class = (class * self.classes as f32) as u32;
            Truth { x, y, w: 0.02 + 0.6 * w, h: 0.02 + 0.7 * h, class }
        };
        let mut truths: Vec<_> = (0..COUNTS.len() * MAX_BOXES).map(truth).collect();
        (truths[1].x, truths[2].w) = (1.0, 0.0);
        truths
    }
}

impl Case for HeadCase {
    fn name(&self) -> String {
        format!("{} {}", self.label, self.shape)
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let (bits, centre, spread) = match &self.kind {
            // Probabilities of exactly 0.25 and 1, so that a present class can have a δ of zero.
            LayerKind::Yolo(_) if self.label.contains("saturated") => (1, 0.625, 0.75),
            LayerKind::Yolo(yolo) if yolo.new_coords => (23, 0.4, 0.39),
            _ => (23, -0.5, 1.5),
        };
        let (noise, shape) = (Noise { bits, centre, spread, ..rig.stored(1) }, self.shape);
        let view = Extent::view(COUNTS.len(), shape);
        let x = rig.input("x", view, noise).tensor();
        let [y, dx] =
            ["y", "dx"].map(|name| rig.output(name, view, noise.or_poison(false)).tensor());
        let loss = rig.output("loss", Extent::row(4, 4), Noise::new(9).or_poison(self.accumulate));
        let truths = Truths {
            boxes: rig.plan.constant(&self.truths()),
            counts: rig.plan.constant(&COUNTS.map(|count| count as u32)),
            max_boxes: MAX_BOXES,
        };
        let layer = Layer { kind: self.kind.clone(), ..Layer::default() };
        let nodes = vec![Node { layer, sources: vec![], input: shape, output: shape }];
        let network = Network { input: INPUT, classes: self.classes, nodes };
        (rig.clock.seen, rig.clock.accumulate) = (self.seen, self.accumulate.into());
        rig.plain(|plan| {
            head::activate(plan, &network, 0, x, y);
            head::losses(plan, &network, &[Head { layer: 0, x, dx }], truths, loss.slice())
        })
    }

    fn expected(&self, rig: &Rig, _: usize) -> Vec<Expected> {
        let (x, len, truths) = (rig["x"].values(), self.shape.values() as usize, self.truths());
        let outcome = |image: usize| {
            let (x, truths) =
                (&x[image * len..][..len], &truths[image * MAX_BOXES..][..COUNTS[image]]);
            let grid = || boxes::Grid::new(self.shape, self.classes, x, truths);
            match &self.kind {
                LayerKind::Softmax(head) => classify(head, x, truths.first()),
                LayerKind::Region(head) => region::outcome(head, &grid(), self.seen),
                LayerKind::Yolo(head) => yolo::outcome(head, &grid(), INPUT),
                other => unreachable!("{} is no head", other.name()),
            }
        };
        let all: Vec<_> = (0..COUNTS.len()).map(outcome).collect();
        let [boxes, objects, classes] =
            [0, 1, 2].map(|part| all.iter().map(|one| one.costs[part]).sum::<f64>());
        let boxes = boxes / all.iter().map(|one| one.positives).sum::<usize>().max(1) as f64;
        let loss = [boxes + objects + classes, boxes, objects, classes];
        let loss = (0..4).map(|part| loss[part] + rig["loss"].old(0, part)).collect();

        let ((of_sum, of_value), channels) = (rig.tolerances(), self.shape.channels);
        let joined =
            |array: fn(&Outcome) -> &Vec<f64>| all.iter().flat_map(array).copied().collect();
        vec![
            Expected::whole("y", channels, joined(|one| &one.activated), of_value),
            Expected::whole("dx", channels, joined(|one| &one.delta), of_value),
            Expected::whole("loss", 4, loss, of_sum),
        ]
    }
}
