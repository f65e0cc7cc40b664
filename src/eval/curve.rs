//! Precision against recall, and the ways of averaging it.

/// The precision envelope of one class: the best precision at each recall or higher.
#[derive(Clone, Debug, Default)]
pub struct Curve {
    /// At the recall of one, two, … truths.
    precisions: Vec<f64>,
    truths: usize,
}

impl Curve {
    /// From whether each detection is right, best score first.
    pub fn new(hits: impl Iterator<Item = bool>, truths: usize) -> Self {
        let ranks = hits.zip(1u64..).filter(|(hit, _)| *hit).map(|(_, rank)| rank);
        let mut precisions: Vec<_> =
            ranks.zip(1u64..).map(|(rank, found)| found as f64 / rank as f64).collect();
        for at in (1..precisions.len()).rev() {
            precisions[at - 1] = precisions[at - 1].max(precisions[at]);
        }
        Self { precisions, truths }
    }

    /// The precision at a recall, which is 0 past the highest reached.
    pub fn at(&self, recall: f64) -> f64 {
        let reaches = |found: &usize| *found as f64 / self.truths as f64 >= recall;
        let about = (recall * self.truths as f64) as usize;
        let found = (about.saturating_sub(1).max(1)..=self.precisions.len()).find(reaches);
        found.map_or(0.0, |found| self.precisions[found - 1])
    }

    /// The mean precision at `points` recalls from 0 to 1. Protocols round those recalls
    /// differently, and that decides whether 3 truths of 10 reach "0.3": `recall` gives each.
    pub fn sampled(&self, points: usize, recall: impl Fn(f64) -> f64) -> Option<f64> {
        let sum: f64 = (0..points).map(|point| self.at(recall(point as f64))).sum();
        (self.truths > 0).then(|| sum / points as f64)
    }

    /// The area under the curve. A class without truths has none.
    pub fn area(&self) -> Option<f64> {
        let sum = self.precisions.iter().fold(0.0, |sum, precision| sum + precision);
        (self.truths > 0).then(|| sum / self.truths as f64)
    }
}
