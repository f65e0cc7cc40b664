//! The precision-recall curves and the confusion matrix, as SVG.

use std::cmp::Reverse;

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::canvas::class_color;
use crate::data::Task;
use crate::eval::Evaluation;
use crate::report::printable;

const FONT: &str = "sans-serif";
/// A chart names this many classes: those with the most labels.
const NAMED: usize = 30;
const NAME_CHARACTERS: usize = 20;

/// The classes that a chart names, in their own order.
fn named_classes(evaluation: &Evaluation) -> Vec<usize> {
    let rank = |&class: &usize| Reverse(evaluation.classes[class].tally.truths);
    (0..evaluation.classes.len()).sorted_by_key(rank).take(NAMED).sorted().collect()
}

fn short_name(evaluation: &Evaluation, class: usize) -> String {
    console::truncate_str(&printable(&evaluation.classes[class].name), NAME_CHARACTERS, "…").into()
}

fn anchored(size: u32, across: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size)).pos(Pos::new(across, VPos::Center))
}

pub fn precision_recall(evaluation: &Evaluation) -> Result<String> {
    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, (860, 600)).into_drawing_area();
    root.fill(&WHITE)?;
    let (plot, legend) = root.split_horizontally(640);
    let title = format!("Precision and recall at IoU 0.5: mAP50 {:.3}", evaluation.values[0]);
    let mut chart = (ChartBuilder::on(&plot).caption(title, (FONT, 22)).margin(16))
        .x_label_area_size(44)
        .y_label_area_size(52)
        .build_cartesian_2d(0.0..1.0, 0.0..1.01)?;
    (chart.configure_mesh().max_light_lines(0).label_style((FONT, 16)))
        .x_desc("recall")
        .y_desc("precision")
        .draw()?;
    let named = named_classes(evaluation);
    for (class, scores) in evaluation.classes.iter().enumerate() {
        let Some(average) = scores.values[0] else { continue };
        let ([r, g, b], row) = (class_color(class), named.binary_search(&class));
        let style = row.map_or(BLACK.mix(0.1).into(), |_| RGBColor(r, g, b).stroke_width(2));
        let recalls = (0..=200).map(|point| f64::from(point) / 200.0);
        chart.draw_series(LineSeries::new(recalls.map(|x| (x, scores.curve.at(x))), style))?;
        if let Ok(row) = row {
            let y = 50 + 18 * row as i32;
            legend.draw(&PathElement::new([(0, y), (18, y)], style))?;
            let text = format!("{average:.3} {}", short_name(evaluation, class));
            legend.draw_text(&text, &anchored(16, HPos::Left), (24, y))?;
        }
    }
    root.present()?;
    drop((chart, plot, legend, root));
    Ok(svg)
}

/// A row for each true class, shaded by the share of it that each predicted class got.
pub fn confusion(evaluation: &Evaluation) -> Result<String> {
    let named = named_classes(evaluation);
    let mut titles: Vec<_> = named.iter().map(|&class| short_name(evaluation, class)).collect();
    titles.extend((named.len() < evaluation.classes.len()).then(|| "(others)".into()));
    titles.extend((evaluation.task == Task::Detect).then(|| "(background)".into()));
    let last = titles.len() - 1;
    let place = |class: Option<usize>| {
        class.map_or(last, |class| named.binary_search(&class).unwrap_or(named.len()))
    };
    let mut counts = vec![vec![0; titles.len()]; titles.len()];
    for (&(truth, found), count) in &evaluation.confusion {
        counts[place(truth)][place(found)] += count;
    }

    let cell = (480 / titles.len() as i32).max(36);
    let (margin, side) = (190, cell * titles.len() as i32);
    let (mut svg, whole) = (String::new(), (margin + side + 20) as u32);
    let root = SVGBackend::with_string(&mut svg, (whole, whole)).into_drawing_area();
    root.fill(&WHITE)?;
    let upright = |style: TextStyle<'static>| style.transform(FontTransform::Rotate270);
    root.draw_text("predicted", &anchored(22, HPos::Center), (margin + side / 2, 20))?;
    root.draw_text("labelled", &upright(anchored(22, HPos::Center)), (20, margin + side / 2))?;
    let middle = |index: usize| margin + index as i32 * cell + cell / 2;
    for (row, (title, counts)) in titles.iter().zip(counts).enumerate() {
        root.draw_text(title, &anchored(16, HPos::Right), (margin - 8, middle(row)))?;
        root.draw_text(title, &upright(anchored(16, HPos::Left)), (middle(row), margin - 8))?;
        let total = counts.iter().sum::<usize>().max(1);
        for (column, count) in counts.into_iter().enumerate() {
            let (share, x, y) = (count as f64 / total as f64, middle(column), middle(row));
            let shade = if row == column { RGBColor(20, 90, 170) } else { RGBColor(190, 50, 30) };
            let corners = [-1, 1].map(|way| (x + way * (cell / 2 - 1), y + way * (cell / 2 - 1)));
            let shade = if count == 0 { BLACK.mix(0.03) } else { shade.mix(0.08 + 0.92 * share) };
            root.draw(&Rectangle::new(corners, shade.filled()))?;
            if count > 0 {
                let style = anchored((cell as u32 / 3).clamp(14, 22), HPos::Center);
                let style = style.color(if share > 0.5 { &WHITE } else { &BLACK });
                root.draw_text(&count.to_string(), &style, (x, y))?;
            }
        }
    }
    root.present()?;
    drop(root);
    Ok(svg)
}
