//! Judges one image and its labels, whatever their format.

use std::collections::HashSet;
use std::path::Path;

use super::read::{Entry, Label, Unit};
use super::verdicts::{Verdict, Verdicts};
use super::{Bounds, Object, Problem, Repair, Sample};

/// The most boxes that one image may have.
const MAX_BOXES: usize = 10_000;

/// What labels must keep to.
pub(super) struct Rules {
    pub classes: usize,
    /// Whether every class would be in range if they counted from 1.
    pub from_one: bool,
}

impl Rules {
    pub fn examine(
        &self,
        entry: Entry,
        verdicts: &Verdicts,
    ) -> (Sample, Option<Verdict>, Vec<Problem>) {
        let Entry { image, id, file, unit, mut labels, absent, mut problems, .. } = entry;
        let verdict = (!absent).then(|| verdicts.examine(&image)).and_then(|verdict| {
            verdict.map_err(|error| problems.push(Problem::error(&image, None, error))).ok()
        });
        let (width, height) = verdict.map_or((0, 0), |verdict| (verdict.width, verdict.height));
        if labels.len() > MAX_BOXES {
            let message = format!("an image has {} boxes; the limit is {MAX_BOXES}", labels.len());
            problems.push(Problem::error(&file, labels[MAX_BOXES].line, message));
            labels.clear();
        }
        let frame = match unit {
            Unit::Fractions => Some([1.0; 2]),
            Unit::Pixels(stated) => verdict.map(|_| {
                let (frame, doubt) = frame(stated, [width, height].map(f64::from), &image);
                problems.extend(doubt.map(|message| Problem::warning(&file, None, message)));
                frame
            }),
        };
        let (mut objects, mut seen) = (Vec::with_capacity(labels.len()), HashSet::new());
        for (label, frame) in labels.iter().zip(frame.into_iter().cycle()) {
            let name = label.id.map(|id| format!("annotation {id}: ")).unwrap_or_default();
            let mut repair = |repair, message: &str| {
                let warning = Problem::warning(&file, label.line, name.clone() + message);
                problems.push(warning.repaired(repair));
            };
            match self.bounds(label, frame) {
                Err(message) => problems.push(Problem::error(&file, label.line, name + &message)),
                Ok(None) => repair(Repair::NoArea, "the box has no area; it is dropped"),
                Ok(Some(_)) if !seen.insert((label.class, label.bounds.map(f64::to_bits))) => {
                    repair(Repair::Duplicate, "the box is a duplicate; it is dropped");
                }
                Ok(Some((bounds, clipped))) => {
                    if clipped {
                        repair(Repair::Overhang, "the box overhangs the edge; it is clipped");
                    }
                    let Label { class, difficult, crowd, .. } = *label;
                    objects.push(Object { class, bounds, difficult, crowd });
                }
            }
        }
        (Sample { image, width, height, id, objects }, verdict, problems)
    }

    /// The label's box inside the image and whether it was clipped, or `None` if it has no area.
    fn bounds(
        &self,
        label: &Label,
        [width, height]: [f64; 2],
    ) -> Result<Option<(Bounds, bool)>, String> {
        /// Numbers rounded to four decimals can put an edge this far out.
        const ROUNDING: f32 = 1e-4;
        if label.class >= self.classes {
            let hint = if self.from_one { "; the labels seem to count from 1, not 0" } else { "" };
            let (class, last) = (label.class, self.classes - 1);
            return Err(format!("class {class} is out of range; expected 0 to {last}{hint}"));
        }
        let [x, y, w, h] = label.bounds;
        let [x, y, w, h] = [x / width, y / height, w / width, h / height].map(|value| value as f32);
        if w < 0.0 || h < 0.0 {
            return Err("the box has a negative width or height".into());
        }
        if w * h == 0.0 {
            return Ok(None);
        }
        if ![x, y].iter().all(|centre| (0.0..=1.0).contains(centre)) {
            return Err("the box's centre is outside the image".into());
        }
        let bounds = Bounds { x, y, w, h };
        let inside = |edge: &f32| (-ROUNDING..=1.0 + ROUNDING).contains(edge);
        let clipped = !bounds.corners().iter().all(inside);
        Ok(Some((if clipped { bounds.clipped() } else { bounds }, clipped)))
    }
}

/// The size that an image's pixel coordinates refer to, and a warning if that is in doubt.
fn frame(stated: Option<[f64; 2]>, real: [f64; 2], image: &Path) -> ([f64; 2], Option<String>) {
    let Some(stated @ [w, h]) = stated.filter(|stated| *stated != real) else {
        return (real, None);
    };
    let [width, height] = real;
    let (frame, outcome) = if (w * height / (h * width) - 1.0).abs() < 0.01 {
        (stated, "it is taken as resized, and the boxes with it")
    } else if stated == [height, width] {
        (
            real,
            "the boxes are taken as drawn after its EXIF rotation; if they miss in batch.jpg, \
             remove that rotation from the images",
        )
    } else {
        (real, "the boxes are taken as in the image's own pixels")
    };
    let image = image.display();
    (frame, Some(format!("states {w}×{h}, but {image} is {width}×{height}; {outcome}")))
}
