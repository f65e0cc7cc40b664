//! The one look of every table.

use comfy_table::{CellAlignment, Table, presets};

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
