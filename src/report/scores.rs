//! An evaluation as a table.

use super::{printable, table};
use crate::data::Task;
use crate::eval::{Evaluation, Rules};

/// Every figure, with a row for each class.
pub fn scores(evaluation: &Evaluation) -> String {
    let row = |name: &str, truths: usize, values: &[Option<f64>]| -> Vec<_> {
        let cells = values.iter().map(|value| value.map_or("-".into(), |v| format!("{v:.4}")));
        [printable(name), truths.to_string()].into_iter().chain(cells).collect()
    };
    let titles = ["class", "labels"].into_iter().chain(evaluation.measures.iter().map(|m| m.title));
    let overall: Vec<_> = evaluation.values.iter().copied().map(Some).collect();
    let overall = row("all", evaluation.classes.iter().map(|class| class.truths).sum(), &overall);
    let rows = evaluation.classes.iter().map(|class| row(&class.name, class.truths, &class.values));
    let table = table(titles, rows.chain([overall]));
    let Rules { iou, points, confidence, .. } = evaluation.rules;
    let average = if points == 0 { "area".into() } else { format!("{points} points") };
    let notes = format!(
        "\nDarknet: IoU {iou}, {average}. Precision, recall, F1 and IoU: scores over {confidence}."
    );
    table + if evaluation.task == Task::Detect { &notes } else { "" }
}
