//! Scores weights on a data set's validation images.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::matching::{Judged, TOP};
use super::{Detection, Evaluation, Filter, Prediction, Predictor, Rules, coco};
use crate::config::Config;
use crate::data::{Dataset, Task};
use crate::net::Folded;
use crate::ops::Target;

/// Builds its kernels once, and then scores any number of weights.
pub struct Validator<'a> {
    predictor: Predictor,
    task: Task,
    rules: Rules,
    dataset: &'a Dataset,
    /// The images' places in the data set, in the order that they are scored.
    order: Vec<usize>,
}

impl<'a> Validator<'a> {
    /// With `repeat` the images stay decoded, and without it, it scores only once.
    pub fn new(
        target: &Target,
        config: &Config,
        dataset: &'a Dataset,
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
        let ids = coco::image_ids(samples);
        let order = (0..samples.len()).sorted_by_key(|&index| &ids[index]).collect_vec();
        let paths = order.iter().map(|&index| samples[index].image.clone()).collect();
        let predictor = Predictor::new(target, config, paths, filter, repeat)?;
        Ok(Self { predictor, task, rules, dataset, order })
    }

    /// `each` sees every image's place in the data set, and its detections.
    pub fn run(
        &mut self,
        weights: &Folded,
        mut each: impl FnMut(usize, &[Detection]) -> Result<()> + Send,
    ) -> Result<Evaluation> {
        let Self { predictor, task, rules, dataset, order } = self;
        let mut evaluation = Evaluation::new(*task, *rules, &dataset.classes, order.len());
        let judge = |at: usize, prediction: Result<Prediction>| -> Result<_> {
            let (objects, detections) = (&dataset.valid[order[at]].objects, prediction?.detections);
            Ok((order[at], Judged::new(*task, rules, objects, &detections), detections))
        };
        predictor.run(weights, judge, |judged| {
            let (index, judged, detections) = judged?;
            evaluation.add(index, judged);
            each(index, &detections)
        })?;
        Ok(evaluation.finish())
    }
}
