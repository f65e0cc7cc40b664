//! Tests of suppression and of the protocols, against figures worked out on paper.

use itertools::iproduct;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::matching::Judged;
use super::nms::{Candidate, Nms};
use super::{Detection, Evaluation, Rules};
use crate::data::{Bounds, Object, Task, numbered};

/// Darknet's measure, from the corners.
fn measure(a: Bounds, b: Bounds, exponent: Option<f32>) -> f32 {
    let (p, q) = (a.corners(), b.corners());
    let inner = |axis: usize| (p[axis + 2].min(q[axis + 2]) - p[axis].max(q[axis])).max(0.0);
    let outer = |axis: usize| p[axis + 2].max(q[axis + 2]) - p[axis].min(q[axis]);
    let common = inner(0) * inner(1);
    let distance = (a.x - b.x).hypot(a.y - b.y) / outer(0).hypot(outer(1));
    common / (a.w * a.h + b.w * b.h - common) - exponent.map_or(0.0, |e| distance.powf(2.0 * e))
}

#[test]
fn suppression_matches_comparing_every_pair() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let rows: Vec<[f32; 7]> = (0..300).map(|_| random.random()).collect();
    let (mut candidates, mut all) = (Vec::new(), Vec::new());
    for [x, y, w, h, scores @ ..] in &rows {
        let bounds = Bounds { x: *x, y: y * 0.3, w: w * 0.4, h: h * 0.4 };
        candidates.push(Candidate { bounds, scores });
        all.extend((0..3).map(|class| Detection { class, score: scores[class], bounds }));
    }
    all.retain(|found| found.score > 0.2);
    all.sort_by(|a, b| b.score.total_cmp(&a.score));
    for (overlap, exponent) in iproduct!([0.0, 0.1, 0.45, 0.7, 1.0], [None, Some(0.6), Some(1.0)]) {
        let mut expected: Vec<Detection> = Vec::new();
        for &found in &all {
            let mut rivals = expected.iter().filter(|kept| kept.class == found.class);
            if !rivals.any(|kept| measure(kept.bounds, found.bounds, exponent) > overlap) {
                expected.push(found);
            }
        }
        assert_eq!(expected.len() < all.len(), overlap < 1.0);
        let survivors = Nms { overlap, exponent }.apply(&candidates, 0.2);
        assert_eq!(survivors, expected, "{overlap} {exponent:?}");
    }
}

/// A box of width 1 that starts at `left`. Two of them `d` apart have the IoU (1 - d) / (1 + d).
fn at(left: f32) -> Bounds {
    Bounds::from_corners([left, 0.0, left + 1.0, 1.0])
}

fn truth(left: f32) -> Object {
    Object { bounds: at(left), ..Object::default() }
}

fn found(left: f32, score: f32) -> Detection {
    Detection { class: 0, score, bounds: at(left) }
}

type Image<'a> = (&'a [Object], &'a [Detection]);

fn score(task: Task, rules: Rules, classes: usize, images: &[Image]) -> Evaluation {
    let mut evaluation = Evaluation::new(task, rules, &numbered(classes), images.len());
    for (index, (objects, detections)) in images.iter().enumerate() {
        evaluation.add(index, Judged::new(task, &rules, objects, detections));
    }
    evaluation.finish()
}

fn boxes(objects: &[Object], detections: &[Detection]) -> Evaluation {
    score(Task::Detect, Rules::DARKNET, 1, &[(objects, detections)])
}

#[track_caller]
fn assert_figures(evaluation: &Evaluation, expected: &[(&str, f64)]) {
    let json = serde_json::to_value(evaluation).unwrap();
    for &(key, expected) in expected {
        let actual = json[key].as_f64().unwrap();
        assert!((actual - expected).abs() < 1e-6, "{key} is {actual}, not {expected}");
    }
}

#[test]
fn protocols_average_one_curve_in_their_own_ways() {
    // Hit, miss, hit: precision is 1 up to a recall of 1/4, and 2/3 up to 2/4.
    let objects = [0.0, 2.0, 4.0, 6.0].map(truth);
    let detections = [found(0.0, 0.9), found(9.0, 0.8), found(2.25, 0.2)];
    let (both, first) = ((26.0 + 25.0 * 2.0 / 3.0) / 101.0, 26.0 / 101.0);
    let expected = [
        ("map50", both),
        // The second hit has an IoU of exactly 0.6.
        ("map50_95", (3.0 * both + 7.0 * first) / 10.0),
        ("voc07", (3.0 + 3.0 * 2.0 / 3.0) / 11.0),
        ("voc_area", (1.0 + 2.0 / 3.0) / 4.0),
        ("darknet", (1.0 + 2.0 / 3.0) / 4.0),
        ("precision", 0.5),
        ("recall", 0.25),
        ("f1", 1.0 / 3.0),
        ("mean_iou", 0.5),
    ];
    assert_figures(&boxes(&objects, &detections), &expected);

    // A class without truths counts for Darknet alone.
    let rules = Rules { iou: 0.75, points: 11, ..Rules::DARKNET };
    let strict = score(Task::Detect, rules, 2, &[(&objects, &detections)]);
    assert_figures(&strict, &[("darknet", 3.0 / 11.0 / 2.0), expected[0], expected[2]]);
    assert_eq!(strict.classes[1].values[0], None);
}

#[test]
fn only_coco_passes_a_detection_on_to_a_free_truth_and_stops_at_a_hundred() {
    let evaluation = boxes(&[truth(0.0), truth(0.25)], &[found(0.0, 0.9), found(0.1, 0.8)]);
    assert_figures(&evaluation, &[("map50", 1.0), ("voc_area", 0.5), ("darknet", 0.5)]);
    let detections = [vec![found(5.0, 0.9); 100], vec![found(0.0, 0.5)]].concat();
    assert_figures(&boxes(&[truth(0.0)], &detections), &[("map50", 0.0), ("voc07", 1.0 / 101.0)]);
}

#[test]
fn difficult_objects_and_crowds_are_neither_wanted_nor_wrong() {
    let difficult = Object { difficult: true, ..truth(2.0) };
    let detections = [found(2.0, 0.9), found(2.0, 0.8), found(0.0, 0.7)];
    let expected = [("voc07", 1.0), ("darknet", 1.0), ("map50", (51.0 + 50.0 * 2.0 / 3.0) / 101.0)];
    assert_figures(&boxes(&[truth(0.0), difficult], &detections), &expected);

    let bounds = Bounds::from_corners([2.0, 0.0, 9.0, 1.0]);
    let evaluation =
        boxes(&[truth(0.0), Object { crowd: true, bounds, ..truth(0.0) }], &detections);
    assert_figures(&evaluation, &[("map50_95", 1.0), ("voc_area", 1.0), ("precision", 1.0)]);
    assert_eq!(evaluation.images[0].1, 0);
}

#[test]
fn nothing_found_and_nothing_labelled_score_zero() {
    for evaluation in [boxes(&[truth(0.0)], &[]), boxes(&[], &[found(0.0, 0.9)]), boxes(&[], &[])] {
        assert!(evaluation.values.iter().all(|value| value.to_bits() == 0), "{evaluation:?}");
    }
}

#[test]
fn confusion_prefers_a_truth_of_the_same_class() {
    let other = |left, score| Detection { class: 1, ..found(left, score) };
    let detections = [other(0.0, 0.9), found(0.1, 0.8), other(2.0, 0.7), found(4.0, 0.1)];
    let evaluation =
        score(Task::Detect, Rules::DARKNET, 2, &[(&[0.0, 2.0, 4.0].map(truth), &detections)]);
    let pairs = [(None, Some(1)), (Some(0), None), (Some(0), Some(0)), (Some(0), Some(1))];
    assert_eq!(evaluation.confusion, pairs.map(|pair| (pair, 1)).into());
    assert_eq!(evaluation.images[0].1, 3);
}

#[test]
fn accuracy_counts_the_first_guess_and_the_first_five() {
    let guesses: Vec<_> = (0..7).map(|class| Detection { class, ..found(0.0, 0.1) }).collect();
    let labels = [0, 0, 4, 5].map(|class| [Object { class, ..truth(0.0) }]);
    let images = labels.each_ref().map(|label| (&label[..], &guesses[..]));
    let evaluation = score(Task::Classify, Rules::DARKNET, 7, &images);
    assert_figures(&evaluation, &[("top1", 0.5), ("top5", 0.75)]);
    assert_eq!(evaluation.classes[4].values, [Some(0.0), Some(1.0)]);
}
