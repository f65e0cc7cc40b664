//! A data set's figures under each protocol, added up image by image.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::matching::{COCO_THRESHOLDS, DARKNET, Judged, Pair, Tally, VOC};
use super::{Curve, Detection, Rules};
use crate::data::Task;

const DETECTION: [(&str, &str); 9] = [
    ("map50", "COCO AP50"),
    ("map50_95", "COCO AP50-95"),
    ("voc07", "VOC07"),
    ("voc_area", "VOC area"),
    ("darknet", "Darknet"),
    ("precision", "precision"),
    ("recall", "recall"),
    ("f1", "F1"),
    ("mean_iou", "IoU"),
];

/// Each figure's key in JSON, and its title. The first two are the headline.
pub fn measures(task: Task) -> &'static [(&'static str, &'static str)] {
    if task == Task::Detect { &DETECTION } else { &[("top1", "top-1"), ("top5", "top-5")] }
}

#[derive(Clone, Debug, Default)]
pub struct ClassScores {
    pub name: String,
    pub tally: Tally,
    /// One for each of the [`measures`]. An average over no truths has no value.
    pub values: Vec<Option<f64>>,
    /// Under COCO's protocol at IoU 0.5; for detectors only.
    pub curve: Curve,
}

#[derive(Clone, Debug)]
pub struct Evaluation {
    pub task: Task,
    pub rules: Rules,
    /// One for each of the [`measures`], over all classes.
    pub values: Vec<f64>,
    pub classes: Vec<ClassScores>,
    /// How often each true class was taken for each predicted one.
    pub confusion: BTreeMap<Pair, usize>,
    /// For each image, its confident detections and its number of mistakes.
    pub images: Vec<(Vec<Detection>, usize)>,
}

fn share(part: f64, whole: usize) -> f64 {
    if whole == 0 { 0.0 } else { part / whole as f64 }
}

/// Precision, recall, F1 and mean IoU under Darknet's protocol, from verdicts that come best first.
fn confident_figures(classes: &[ClassScores], confidence: f32) -> [f64; 4] {
    let (mut hits, mut found, mut truths, mut iou_sum) = (0.0, 0, 0, 0.0);
    for ClassScores { tally, .. } in classes {
        let confident = tally.verdicts.iter().take_while(|verdict| verdict.score > confidence);
        for is_hit in confident.filter_map(|verdict| verdict.under(DARKNET)) {
            (hits, found) = (hits + f64::from(is_hit), found + 1);
        }
        (truths, iou_sum) = (truths + tally.truths, iou_sum + tally.iou_sum);
    }
    let f1 = share(2.0 * hits, found + truths);
    [share(hits, found), share(hits, truths), f1, share(iou_sum, found)]
}

impl ClassScores {
    fn score_detections(&mut self, Rules { points, confidence, .. }: Rules) {
        let Tally { verdicts, coco_truths, truths, .. } = &mut self.tally;
        verdicts.par_sort_by(|a, b| b.score.total_cmp(&a.score));
        let curve = |protocol, truths| {
            Curve::new(verdicts.iter().filter_map(|verdict| verdict.under(protocol)), truths)
        };
        let thresholds = (0..COCO_THRESHOLDS).into_par_iter();
        let mut coco: Vec<_> = thresholds.map(|at| curve(at, *coco_truths)).collect();
        let coco_ap = |curve: &Curve| curve.sampled(101, |point| point * 0.01);
        let (voc, darknet) = (curve(VOC, *truths), curve(DARKNET, *truths));
        let darknet = match points {
            0 => darknet.area(),
            _ => darknet.sampled(points, |point| point / (points - 1) as f64),
        };
        self.values = vec![
            coco_ap(&coco[0]),
            coco.iter().map(coco_ap).sum::<Option<f64>>().map(|sum| share(sum, coco.len())),
            voc.sampled(11, |point| point * 0.1),
            voc.area(),
            // Darknet's mean is over all classes.
            darknet.or(Some(0.0)),
        ];
        self.values.extend(confident_figures(std::slice::from_ref(self), confidence).map(Some));
        self.curve = coco.swap_remove(0);
    }
}

impl Evaluation {
    /// It has no figures until each image is [added](Self::add) and it is [finished](Self::finish).
    pub(super) fn new(task: Task, rules: Rules, names: &[String], images: usize) -> Self {
        let class = |name: &String| ClassScores { name: name.clone(), ..ClassScores::default() };
        let (classes, images) = (names.iter().map(class).collect(), vec![(Vec::new(), 0); images]);
        Self { task, rules, values: Vec::new(), classes, confusion: BTreeMap::new(), images }
    }

    /// Among equal scores, the detections of an image added earlier rank first.
    pub(super) fn add(&mut self, index: usize, Judged { tallies, shown, pairs }: Judged) {
        for (class, tally) in tallies {
            let sum = &mut self.classes[class].tally;
            sum.verdicts.extend(tally.verdicts);
            sum.coco_truths += tally.coco_truths;
            sum.truths += tally.truths;
            sum.iou_sum += tally.iou_sum;
            sum.guessed = [0, 1].map(|at| sum.guessed[at] + tally.guessed[at]);
        }
        self.images[index] = (shown, pairs.iter().filter(|(truth, found)| truth != found).count());
        pairs.into_iter().for_each(|pair| *self.confusion.entry(pair).or_default() += 1);
    }

    pub(super) fn finish(mut self) -> Self {
        if self.task == Task::Classify {
            for ClassScores { tally: Tally { guessed, truths, .. }, values, .. } in
                &mut self.classes
            {
                *values = guessed.map(|right| (*truths > 0).then(|| share(right, *truths))).into();
            }
            let right = |at: usize| self.classes.iter().map(|class| class.tally.guessed[at]).sum();
            self.values = [0, 1].map(|at| share(right(at), self.images.len())).into();
            return self;
        }
        self.classes.par_iter_mut().for_each(|class| class.score_detections(self.rules));
        let totals = confident_figures(&self.classes, self.rules.confidence);
        let mean = |measure: usize| {
            let known = self.classes.iter().filter_map(|class| class.values[measure]);
            share(known.clone().sum(), known.count())
        };
        self.values = (0..DETECTION.len() - totals.len()).map(mean).chain(totals).collect();
        // There may be millions, and a run keeps its latest evaluation.
        self.classes.iter_mut().for_each(|class| class.tally.verdicts = Vec::new());
        self
    }

    /// What picks the best checkpoint: the mean of mAP50 and mAP50-95, or top-1 accuracy.
    pub fn fitness(&self) -> f64 {
        match self.task {
            Task::Detect => self.values[0].midpoint(self.values[1]),
            Task::Classify => self.values[0],
        }
    }

    /// The headline figures in one line.
    pub fn summary(&self) -> String {
        let (first, second) = (self.values[0], self.values[1]);
        match self.task {
            Task::Detect => format!("mAP50 {first:.3}, mAP50-95 {second:.3}"),
            Task::Classify => format!("top-1 {first:.3}, top-5 {second:.3}"),
        }
    }
}

impl Serialize for Evaluation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys = measures(self.task).iter().map(|&(key, _)| key);
        let class = |(at, class): (usize, &ClassScores)| {
            let mut entry = json!({"class": at, "name": class.name, "labels": class.tally.truths});
            for (key, value) in keys.clone().zip(&class.values) {
                entry[key.replace("map", "ap")] = json!(value);
            }
            entry
        };
        let per_class = self.classes.iter().enumerate().map(class).collect();
        let rest = [("images", json!(self.images.len())), ("per_class", per_class)];
        serializer.collect_map(keys.zip(self.values.iter().map(|value| json!(value))).chain(rest))
    }
}
