//! A data set's figures under each protocol, added up image by image.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::matching::{self, COCO_THRESHOLDS, DARKNET, Pair, Review, Rules, Tally, VOC};
use super::{Curve, Detection};
use crate::data::{Object, Task};

/// The guesses that top-5 accuracy looks at.
pub const TOP: usize = 5;

/// One kind of figure.
#[derive(Clone, Copy, Debug)]
pub struct Measure {
    /// In JSON, for all classes and for one.
    pub key: &'static str,
    pub class_key: &'static str,
    pub title: &'static str,
}

const fn measure(key: &'static str, class_key: &'static str, title: &'static str) -> Measure {
    Measure { key, class_key, title }
}

const DETECTION: [Measure; 9] = [
    measure("map50", "ap50", "COCO AP50"),
    measure("map50_95", "ap50_95", "COCO AP50-95"),
    measure("voc07", "voc07", "VOC07"),
    measure("voc_area", "voc_area", "VOC area"),
    measure("darknet", "darknet", "Darknet"),
    measure("precision", "precision", "precision"),
    measure("recall", "recall", "recall"),
    measure("f1", "f1", "F1"),
    measure("mean_iou", "mean_iou", "IoU"),
];
const CLASSIFICATION: [Measure; 2] =
    [measure("top1", "top1", "top-1"), measure("top5", "top5", "top-5")];

#[derive(Clone, Debug)]
pub struct ClassScores {
    pub name: String,
    pub truths: usize,
    /// One for each measure. An average over no truths has no value.
    pub values: Vec<Option<f64>>,
    /// Under COCO's protocol at IoU 0.5; for detectors only.
    pub curve: Option<Curve>,
}

#[derive(Clone, Debug)]
pub struct Evaluation {
    pub task: Task,
    pub rules: Rules,
    pub measures: &'static [Measure],
    /// One for each measure, over all classes.
    pub values: Vec<f64>,
    pub classes: Vec<ClassScores>,
    /// How often each true class was taken for each predicted one.
    pub confusion: BTreeMap<Pair, usize>,
    /// For each image, its confident detections and its number of mistakes.
    pub images: Vec<(Vec<Detection>, usize)>,
}

/// What one image adds to an [`Evaluation`].
pub struct Judged {
    tallies: Vec<(usize, Tally)>,
    review: Review,
    in_top: bool,
}

impl Judged {
    /// `detections` come best first.
    pub fn new(task: Task, rules: &Rules, objects: &[Object], detections: &[Detection]) -> Self {
        match task {
            Task::Detect => Self {
                tallies: matching::judge(objects, detections, rules),
                review: Review::of_boxes(objects, detections, rules.confidence),
                in_top: false,
            },
            Task::Classify => Self {
                tallies: Vec::new(),
                review: Review::of_guesses(objects, detections),
                in_top: (detections.iter().take(TOP))
                    .any(|guess| objects.iter().any(|object| object.class == guess.class)),
            },
        }
    }
}

/// An [`Evaluation`] in the making.
pub struct Scorer {
    evaluation: Evaluation,
    tallies: Vec<Tally>,
    /// For each class, its images with the class among the top guesses.
    in_top: Vec<usize>,
}

impl Scorer {
    pub fn new(task: Task, rules: Rules, names: &[String], images: usize) -> Self {
        let class = |name: &String| ClassScores {
            name: name.clone(),
            truths: 0,
            values: Vec::new(),
            curve: None,
        };
        let evaluation = Evaluation {
            task,
            rules,
            measures: if task == Task::Detect { &DETECTION } else { &CLASSIFICATION },
            values: Vec::new(),
            classes: names.iter().map(class).collect(),
            confusion: BTreeMap::new(),
            images: vec![Default::default(); images],
        };
        let classes = names.len();
        Self { evaluation, tallies: vec![Tally::default(); classes], in_top: vec![0; classes] }
    }

    /// Among equal scores, the detections of an image added earlier rank first.
    pub fn add(&mut self, index: usize, Judged { tallies, review, in_top }: Judged) {
        for (class, tally) in tallies {
            let sum = &mut self.tallies[class];
            sum.verdicts.extend(tally.verdicts);
            sum.coco_truths += tally.coco_truths;
            sum.truths += tally.truths;
            sum.iou_sum += tally.iou_sum;
        }
        for &pair in &review.pairs {
            *self.evaluation.confusion.entry(pair).or_default() += 1;
            if let Some(class) = pair.0 {
                self.evaluation.classes[class].truths += 1;
                self.in_top[class] += usize::from(in_top);
            }
        }
        let mistakes = review.pairs.iter().filter(|(truth, found)| truth != found).count();
        self.evaluation.images[index] = (review.shown, mistakes);
    }

    pub fn finish(self) -> Evaluation {
        let Self { mut evaluation, tallies, in_top } = self;
        match evaluation.task {
            Task::Detect => evaluation.score_detections(tallies),
            Task::Classify => evaluation.score_guesses(&in_top),
        }
        evaluation
    }
}

fn share(part: f64, whole: usize) -> f64 {
    if whole == 0 { 0.0 } else { part / whole as f64 }
}

/// The confident detections under Darknet's protocol.
#[derive(Clone, Copy, Default)]
struct Counts {
    hits: usize,
    detections: usize,
    truths: usize,
    iou_sum: f64,
}

impl Counts {
    fn of(tally: &Tally, confidence: f32) -> Self {
        let confident = tally.verdicts.iter().filter(|verdict| verdict.score > confidence);
        let counted = confident.filter_map(|verdict| verdict.under(DARKNET));
        let (hits, detections) = (counted.clone().filter(|&hit| hit).count(), counted.count());
        Self { hits, detections, truths: tally.truths, iou_sum: tally.iou_sum }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            hits: self.hits + other.hits,
            detections: self.detections + other.detections,
            truths: self.truths + other.truths,
            iou_sum: self.iou_sum + other.iou_sum,
        }
    }

    /// Precision, recall, F1 and mean IoU.
    fn figures(self) -> [f64; 4] {
        let (Self { detections, truths, iou_sum, .. }, hits) = (self, self.hits as f64);
        let f1 = share(2.0 * hits, detections + truths);
        [share(hits, detections), share(hits, truths), f1, share(iou_sum, detections)]
    }
}

impl Evaluation {
    fn score_detections(&mut self, tallies: Vec<Tally>) {
        let Rules { points, confidence, .. } = self.rules;
        let score = |(class, mut tally): (&mut ClassScores, Tally)| {
            tally.verdicts.par_sort_by(|a, b| b.score.total_cmp(&a.score));
            let curve = |protocol, truths| {
                Curve::new(tally.verdicts.iter().filter_map(|v| v.under(protocol)), truths)
            };
            let thresholds = (0..COCO_THRESHOLDS).into_par_iter();
            let coco: Vec<_> = thresholds.map(|at| curve(at, tally.coco_truths)).collect();
            let coco_ap = |curve: &Curve| curve.sampled(101, |point| point * 0.01);
            let (voc, darknet) = (curve(VOC, tally.truths), curve(DARKNET, tally.truths));
            let darknet = match points {
                0 => darknet.area(),
                _ => darknet.sampled(points, |point| point / (points - 1) as f64),
            };
            class.values = vec![
                coco_ap(&coco[0]),
                coco.iter().map(coco_ap).sum::<Option<f64>>().map(|sum| share(sum, coco.len())),
                voc.sampled(11, |point| point * 0.1),
                voc.area(),
                // Darknet's mean is over all classes.
                darknet.or(Some(0.0)),
            ];
            let counts = Counts::of(&tally, confidence);
            class.values.extend(counts.figures().map(Some));
            class.curve = coco.into_iter().next();
            counts
        };
        let counts: Vec<_> = self.classes.par_iter_mut().zip(tallies).map(score).collect();
        let totals = counts.into_iter().fold(Counts::default(), Counts::plus).figures();
        let mean = |measure: usize| {
            let known = self.classes.iter().filter_map(|class| class.values[measure]);
            share(known.clone().sum(), known.count())
        };
        self.values = (0..DETECTION.len() - totals.len()).map(mean).chain(totals).collect();
    }

    fn score_guesses(&mut self, in_top: &[usize]) {
        let mut totals = [0; 2];
        for (at, class) in self.classes.iter_mut().enumerate() {
            let right = [*self.confusion.get(&(Some(at), Some(at))).unwrap_or(&0), in_top[at]];
            let accuracy = |right| (class.truths > 0).then(|| share(right as f64, class.truths));
            class.values = right.map(accuracy).into();
            totals = [totals[0] + right[0], totals[1] + right[1]];
        }
        self.values = totals.map(|right| share(right as f64, self.images.len())).into();
    }

    /// `map50` and `map50_95`, or `top1` and `top5`.
    pub fn headline(&self) -> &[f64] {
        &self.values[..2]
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
        let entry = |(key, value): (&str, Value)| (key.to_owned(), value);
        let class = |(at, class): (usize, &ClassScores)| {
            let about = [
                ("class", json!(at)),
                ("name", json!(class.name)),
                ("labels", json!(class.truths)),
            ];
            let figures = self.measures.iter().zip(&class.values);
            let figures = figures.map(|(measure, value)| (measure.class_key, json!(value)));
            about.into_iter().chain(figures).map(entry).collect::<Map<_, _>>()
        };
        let per_class: Vec<_> = self.classes.iter().enumerate().map(class).collect();
        let figures =
            self.measures.iter().zip(&self.values).map(|(m, value)| (m.key, json!(value)));
        let rest = [("images", json!(self.images.len())), ("per_class", json!(per_class))];
        serializer.collect_map(figures.chain(rest))
    }
}
