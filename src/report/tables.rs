//! The one look of every table, and the table of an evaluation.

use comfy_table::{CellAlignment, Table, presets};

use super::printable;
use crate::data::Task;
use crate::eval::{Evaluation, Rules, measures};

/// Aligned columns without borders. A column whose cells all start with a digit is set flush right.
pub fn table<R>(header: impl IntoIterator<Item = impl ToString>, rows: R) -> String
where
    R: IntoIterator<Item: IntoIterator<Item = String>>,
{
    let rows: Vec<Vec<String>> = rows.into_iter().map(Vec::from_iter).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(&rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 1));
        let mut initials = rows.iter().filter_map(|row| row.get(index)?.chars().next());
        if initials.all(|initial| initial.is_ascii_digit() || initial == '-') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Every figure, with a row for each class.
pub fn scores(evaluation: &Evaluation) -> String {
    let row = |name: &str, truths: usize, values: &[Option<f64>]| -> Vec<_> {
        let cells = values.iter().map(|value| value.map_or("-".into(), |v| format!("{v:.4}")));
        [printable(name), truths.to_string()].into_iter().chain(cells).collect()
    };
    let Evaluation { task, classes, values, .. } = evaluation;
    let titles = ["class", "labels"].into_iter().chain(measures(*task).iter().map(|it| it.1));
    let overall: Vec<_> = values.iter().copied().map(Some).collect();
    let overall = row("all", classes.iter().map(|class| class.tally.truths).sum(), &overall);
    let rows = classes.iter().map(|class| row(&class.name, class.tally.truths, &class.values));
    let table = table(titles, rows.chain([overall]));
    let Rules { iou, points, confidence, .. } = evaluation.rules;
    let average = if points == 0 { "area".into() } else { format!("{points} points") };
    let notes = format!(
        "\nDarknet: IoU {iou}, {average}. Precision, recall, F1 and IoU: scores over {confidence}."
    );
    table + if evaluation.task == Task::Detect { &notes } else { "" }
}
