//! Tells keypoints from polygons. Both make a YOLO line longer than a box, and only the data set as
//! a whole shows which they are.

use std::path::Path;

use super::Source;
use crate::data::Problem;

/// A line read as a box followed by keypoints.
#[derive(Clone, Debug, PartialEq)]
pub struct Pose {
    pub bounds: [f64; 4],
    /// Every third number after the box is a visibility: 0, 1 or 2.
    pub has_flags: bool,
    /// The box lies in the image and holds the points, other than unlabelled ones at 0, 0.
    is_likely: bool,
}

impl Pose {
    pub fn new(bounds: [f64; 4], points: &[f64]) -> Self {
        const MARGIN: f64 = 0.02;
        let (triples, rest) = points.as_chunks();
        let has_flags =
            rest.is_empty() && triples.iter().all(|[_, _, v]| [0.0, 1.0, 2.0].contains(v));
        let fits = |(axis, &value): (usize, &f64)| {
            let (centre, reach) = (bounds[axis], bounds[axis + 2] / 2.0);
            (centre - 0.5).abs() + reach < 0.5 + MARGIN
                && (value == 0.0 || (value - centre).abs() < reach + MARGIN)
        };
        Self { bounds, has_flags, is_likely: (0..2).cycle().zip(points).all(fits) }
    }
}

/// Gives the long lines their own boxes if they are poses, and warns if that is in doubt.
pub(super) fn settle(path: &Path, mut source: Source) -> Source {
    let entries = source.train.iter_mut().chain(source.valid.iter_mut().flatten());
    let labels = entries.flat_map(|entry| &mut entry.labels);
    let long: Vec<_> = labels.filter_map(|label| Some((label.pose.take()?, label))).collect();
    let nearly_all = |holds: fn(&Pose) -> bool| {
        10 * long.iter().filter(|(pose, _)| holds(pose)).count() > 9 * long.len()
    };
    if source.has_keypoints || nearly_all(|pose| pose.has_flags) {
        long.into_iter().for_each(|(pose, label)| label.bounds = pose.bounds);
    } else if nearly_all(|pose| pose.is_likely) {
        let message = "the labels are taken as polygons, but also read as boxes with keypoints; \
                       if they are those, give a data.yaml that has `kpt_shape`";
        source.problems.push(Problem::warning(path, None, message));
    }
    source
}
