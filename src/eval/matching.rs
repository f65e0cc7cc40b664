//! Judges one image's detections under each protocol.

use std::collections::BTreeMap;
use std::mem::replace;

use super::{Detection, Rules};
use crate::data::{Bounds, Object, Task};

/// The protocols, as bits of a [`Verdict`]: COCO at each of its IoU thresholds, then the others.
pub const COCO_THRESHOLDS: usize = 10;
pub const VOC: usize = COCO_THRESHOLDS;
pub const DARKNET: usize = VOC + 1;

/// The guesses that top-5 accuracy looks at.
pub const TOP: usize = 5;
/// COCO counts this many detections of each class in an image.
const COCO_DETECTIONS: usize = 100;
/// The IoU of VOC, of COCO's first threshold and of a [`Pair`].
const MATCH: f64 = 0.5;
/// The most detections that are kept to draw.
const SHOWN: usize = 300;

/// How one detection counts, with a bit for each protocol.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub score: f32,
    hit: u16,
    ignored: u16,
}

impl Verdict {
    /// Whether it is right, unless the protocol leaves it out.
    pub fn under(self, protocol: usize) -> Option<bool> {
        (self.ignored >> protocol & 1 == 0).then_some(self.hit >> protocol & 1 == 1)
    }

    fn set(&mut self, protocol: usize, right: Option<bool>) {
        self.hit |= u16::from(right == Some(true)) << protocol;
        self.ignored |= u16::from(right.is_none()) << protocol;
    }
}

/// One class's verdicts, in one image or in many.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub verdicts: Vec<Verdict>,
    /// The truths that COCO counts, and those that the other protocols do.
    pub coco_truths: usize,
    pub truths: usize,
    /// Over the confident hits under Darknet's protocol.
    pub iou_sum: f64,
    /// The truths that are a classifier's first guess, and those among its [`TOP`] guesses.
    pub guessed: [f64; 2],
}

/// A true and a predicted class; `None` is the background.
pub type Pair = (Option<usize>, Option<usize>);

/// What one image adds to an evaluation.
pub struct Judged {
    /// For each class that is labelled or detected.
    pub tallies: Vec<(usize, Tally)>,
    /// The confident detections, and how they pair with the truths whatever their class.
    pub shown: Vec<Detection>,
    pub pairs: Vec<Pair>,
}

impl Judged {
    /// `detections` come best first.
    pub fn new(task: Task, rules: &Rules, objects: &[Object], detections: &[Detection]) -> Self {
        if task == Task::Classify {
            let (truth, guess) = (objects.first().map(|truth| truth.class), detections.first());
            let is_among = |top| detections.iter().take(top).any(|one| Some(one.class) == truth);
            let guessed = [1, TOP].map(|top| is_among(top).into());
            let tally =
                truth.map(|class| (class, Tally { truths: 1, guessed, ..Tally::default() }));
            let (shown, pair) = (Vec::from_iter(guess.copied()), (truth, guess.map(|it| it.class)));
            return Self { tallies: Vec::from_iter(tally), shown, pairs: vec![pair] };
        }
        let mut classes = BTreeMap::<usize, (Vec<_>, Vec<_>)>::new();
        objects.iter().for_each(|object| classes.entry(object.class).or_default().0.push(object));
        detections.iter().for_each(|found| classes.entry(found.class).or_default().1.push(found));
        let tallies =
            classes.iter().map(|(&at, (truths, found))| (at, judge(truths, found, rules)));
        let confident = &detections[..detections.partition_point(|d| d.score > rules.confidence)];
        let shown = confident[..confident.len().min(SHOWN)].to_vec();
        Self { tallies: tallies.collect(), shown, pairs: pair(objects, confident) }
    }
}

/// Whether VOC and Darknet neither require an object nor punish finding it.
fn is_optional(object: &Object) -> bool {
    object.difficult || object.crowd
}

/// The IoU; with a crowd, the share of the detection that lies inside it.
#[inline(always)]
fn overlap(found: Bounds, truth: &Object) -> f64 {
    // In a crowded image nearly every pair ends here. The factor leaves room for rounding.
    let Bounds { x, y, w, h } = truth.bounds;
    let apart = |offset: f32, sides: f32| offset.abs() > 0.501 * sides;
    if apart(found.x - x, found.w + w) | apart(found.y - y, found.h + h) {
        return 0.0;
    }
    let [a, b] = [found, truth.bounds].map(|b| [b.x, b.y, b.w, b.h].map(f64::from));
    let common = |axis: usize| {
        let (one, other) = (a[axis + 2], b[axis + 2]);
        ((one + other) / 2.0 - (a[axis] - b[axis]).abs()).min(one).min(other).max(0.0)
    };
    let (common, area) = (common(0) * common(1), a[2] * a[3]);
    let whole = if truth.crowd { area } else { area + b[2] * b[3] - common };
    if common > 0.0 { common / whole } else { 0.0 }
}

/// The first of the highest overlaps.
fn best(overlaps: impl Iterator<Item = (usize, f64)>) -> Option<(usize, f64)> {
    overlaps.reduce(|best, next| if next.1 > best.1 { next } else { best })
}

/// Judges the detections of one class.
fn judge(truths: &[&Object], detections: &[&Detection], rules: &Rules) -> Tally {
    let mut tally = Tally {
        coco_truths: truths.iter().filter(|truth| !truth.crowd).count(),
        truths: truths.iter().filter(|truth| !is_optional(truth)).count(),
        ..Tally::default()
    };
    let mut taken = [(); DARKNET + 1].map(|()| vec![false; truths.len()]);
    let mut near = Vec::new();
    for (rank, found) in detections.iter().enumerate() {
        let overlaps = truths.iter().map(|truth| overlap(found.bounds, truth)).enumerate();
        near.clear();
        near.extend(overlaps.filter(|(_, iou)| *iou >= MATCH.min(rules.iou.into())));
        if near.is_empty() {
            // Most detections touch nothing, above all those of an untrained network.
            let ignored = if rank < COCO_DETECTIONS { 0 } else { (1 << COCO_THRESHOLDS) - 1 };
            tally.verdicts.push(Verdict { score: found.score, hit: 0, ignored });
            continue;
        }
        let over = |least: f64| near.iter().copied().filter(move |(_, iou)| *iou >= least);
        let mut verdict = Verdict { score: found.score, hit: 0, ignored: 0 };

        // COCO takes the best truth that is still free, the last of equals, or else a crowd.
        for (step, taken) in taken[..COCO_THRESHOLDS].iter_mut().enumerate() {
            let least = MATCH + step as f64 * 0.05;
            let free = over(least).rev().filter(|&(at, _)| !truths[at].crowd && !taken[at]);
            let right = match best(free) {
                _ if rank >= COCO_DETECTIONS => None,
                Some((at, _)) => Some(!replace(&mut taken[at], true)),
                None if over(least).any(|(at, _)| truths[at].crowd) => None,
                None => Some(false),
            };
            verdict.set(step, right);
        }

        // The others take the best truth even if it is taken, which makes a false positive.
        let right = match best(over(MATCH)) {
            Some((at, _)) if is_optional(truths[at]) => None,
            Some((at, _)) => Some(!replace(&mut taken[VOC][at], true)),
            None => Some(false),
        };
        verdict.set(VOC, right);

        // Darknet looks at the difficult truths only if no other is hit.
        let least = f64::from(rules.iou).next_up();
        let right = match best(over(least).filter(|&(at, _)| !is_optional(truths[at]))) {
            Some((at, iou)) if !replace(&mut taken[DARKNET][at], true) => {
                tally.iou_sum += if found.score > rules.confidence { iou } else { 0.0 };
                Some(true)
            }
            None if over(least).next().is_some() => None,
            _ => Some(false),
        };
        verdict.set(DARKNET, right);
        tally.verdicts.push(verdict);
    }
    tally
}

/// Pairs detections with truths of their own class, and then with any.
fn pair(objects: &[Object], detections: &[Detection]) -> Vec<Pair> {
    let (mut left, mut taken) = (detections.to_vec(), vec![false; objects.len()]);
    let mut pairs = Vec::new();
    for any_class in [false, true] {
        left.retain(|found| {
            let free = (objects.iter().enumerate())
                .filter(|&(at, truth)| !taken[at] && (any_class || truth.class == found.class))
                .map(|(at, truth)| (at, overlap(found.bounds, truth)));
            let Some((at, _)) = best(free).filter(|best| best.1 >= MATCH) else { return true };
            taken[at] = !objects[at].crowd;
            if !is_optional(&objects[at]) {
                pairs.push((Some(objects[at].class), Some(found.class)));
            }
            false
        });
    }
    let missed = objects.iter().zip(taken).filter(|(truth, taken)| !taken && !is_optional(truth));
    pairs.extend(missed.map(|(object, _)| (Some(object.class), None)));
    pairs.extend(left.iter().map(|found| (None, Some(found.class))));
    pairs
}
