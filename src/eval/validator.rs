//! Scores weights on a data set's validation images.

use anyhow::{Result, ensure};

use super::evaluation::{Judged, Scorer, TOP};
use super::{Detection, Evaluation, Filter, Prediction, Predictor, Rules, coco};
use crate::config::Config;
use crate::data::{Dataset, Object, Task};
use crate::net::Folded;
use crate::ops::Target;

/// Builds its kernels once, and then scores any number of weights.
pub struct Validator {
    predictor: Predictor,
    task: Task,
    rules: Rules,
    names: Vec<String>,
    /// Each image's place in the data set and its labels, in the order that they are scored.
    images: Vec<(usize, Vec<Object>)>,
}

impl Validator {
    /// With `repeat` the images stay decoded, and without it, it scores only once.
    pub fn new(
        target: &Target,
        config: &Config,
        dataset: &Dataset,
        rules: Rules,
        repeat: bool,
    ) -> Result<Self> {
        let (task, samples) = (Task::of(config), &dataset.valid);
        ensure!(!samples.is_empty(), "there are no validation images to score");
        let filter = match task {
            Task::Detect => Filter::Boxes { threshold: rules.threshold, nms: rules.nms },
            Task::Classify => Filter::Top(TOP),
        };
        // COCO ranks equal scores by image id.
        let (ids, mut order) = (coco::image_ids(samples), Vec::from_iter(0..samples.len()));
        order.sort_by_key(|&index| &ids[index]);
        let paths = order.iter().map(|&index| samples[index].image.clone()).collect();
        let predictor = Predictor::new(target, config, paths, filter, repeat)?;
        let images = order.into_iter().map(|at| (at, samples[at].objects.clone())).collect();
        Ok(Self { predictor, task, rules, names: dataset.classes.clone(), images })
    }

    /// `each` sees every image's place in the data set, and its detections.
    pub fn run(
        &mut self,
        weights: &Folded,
        mut each: impl FnMut(usize, &[Detection]) -> Result<()> + Send,
    ) -> Result<Evaluation> {
        let Self { predictor, task, rules, names, images } = self;
        let mut scorer = Scorer::new(*task, *rules, names, images.len());
        let judge = |at: usize, prediction: Result<Prediction>| -> Result<_> {
            let ((index, objects), detections) = (&images[at], prediction?.detections);
            Ok((*index, Judged::new(*task, rules, objects, &detections), detections))
        };
        predictor.run(weights, judge, |judged| {
            let (index, judged, detections) = judged?;
            scorer.add(index, judged);
            each(index, &detections)
        })?;
        Ok(scorer.finish())
    }
}
