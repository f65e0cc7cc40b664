//! Losses and scores over a run, as text for a terminal and as SVG.

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;
use textplots::{Chart, LabelBuilder, LabelFormat, Plot, Shape};

/// A series has from half this many points to this many, however long the run.
const POINTS: usize = 512;

/// Values over steps, each point the mean of `width` of them.
#[derive(Clone)]
struct Series {
    name: &'static str,
    width: u32,
    /// Sums of steps, of values, and of ones.
    sums: Vec<[f64; 3]>,
}

impl Series {
    fn add(&mut self, step: u64, value: f64) {
        let plus = |a: [f64; 3], b: [f64; 3]| [0, 1, 2].map(|at| a[at] + b[at]);
        let point = [step as f64, value, 1.0];
        match self.sums.last_mut() {
            _ if !value.is_finite() => {}
            Some(last) if last[2] < f64::from(self.width) => *last = plus(*last, point),
            _ => {
                if self.sums.len() == POINTS {
                    self.sums = self.sums.chunks(2).map(|pair| plus(pair[0], pair[1])).collect();
                    self.width *= 2;
                }
                self.sums.push(point);
            }
        }
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.sums.iter().map(|[step, value, count]| (step / count, value / count))
    }

    /// The points that a logarithmic axis can show.
    fn positive(&self) -> impl Iterator<Item = (f64, f64)> {
        self.points().filter(|&(_, value)| value > 0.0)
    }
}

#[derive(Clone)]
pub struct History {
    /// The total, and then its parts.
    losses: Vec<Series>,
    scores: Vec<Series>,
    pub first_loss: Option<f32>,
    /// Darknet's running average.
    pub recent_loss: Option<f32>,
}

impl History {
    pub fn new(losses: &[&'static str], scores: &[&'static str]) -> Self {
        let empty = |&name: &&'static str| Series { name, width: 1, sums: Vec::new() };
        let [losses, scores] = [losses, scores].map(|names| names.iter().map(empty).collect());
        Self { losses, scores, first_loss: None, recent_loss: None }
    }

    pub fn add_losses(&mut self, step: u64, losses: &[f32]) {
        self.losses.iter_mut().zip(losses).for_each(|(all, &loss)| all.add(step, loss.into()));
        if losses[0].is_finite() {
            let first = *self.first_loss.get_or_insert(losses[0]);
            self.recent_loss = Some(0.9 * self.recent_loss.unwrap_or(first) + 0.1 * losses[0]);
        }
    }

    pub fn add_scores(&mut self, step: u64, scores: &[f64]) {
        self.scores.iter_mut().zip(scores).for_each(|(series, &score)| series.add(step, score));
    }

    /// The total loss over a run of `steps`, in Braille dots on a logarithmic scale.
    pub fn text(&self, steps: u64) -> String {
        let points = self.losses[0].positive().map(|(step, loss)| (step as f32, loss.ln() as f32));
        let points: Vec<_> = points.collect();
        if points.len() < 2 {
            return String::new();
        }
        let (low, high) = extent(points.iter().map(|point| point.1.into()));
        let columns = console::Term::stderr().size().1.clamp(30, 80) - 12;
        let (shape, top) = (Shape::Lines(&points), high.max(low + 0.01) as f32);
        let mut chart =
            Chart::new_with_y_range(2 * u32::from(columns), 36, 0.0, steps as f32, low as f32, top);
        let chart = chart
            .lineplot(&shape)
            .x_label_format(LabelFormat::Custom(Box::new(|step| format!("{step:.0}"))))
            .y_label_format(LabelFormat::Custom(Box::new(|loss| format!("{:.3}", loss.exp()))));
        chart.figures();
        format!("loss (log scale)\n{}", chart.to_string().trim_end())
    }

    /// The loss with its parts, above the validation scores.
    pub fn svg(&self) -> Result<String> {
        let mut text = String::new();
        let validated = !self.scores[0].sums.is_empty();
        let page = SVGBackend::with_string(&mut text, (900, if validated { 680 } else { 400 }));
        let page = page.into_drawing_area();
        page.fill(&WHITE)?;
        let (upper, lower) = page.split_vertically(400);
        let (first, last) = extent(self.losses[0].points().map(|point| point.0));
        let last = self.scores[0].points().fold(last, |last, point| last.max(point.0));
        let steps = (first - 1.0).floor()..last.max(first).ceil();

        let (low, high) =
            extent(self.losses.iter().flat_map(Series::positive).map(|point| point.1));
        let (low, high) = (low.max(high * 1e-6).log10() - 0.05, high.log10() + 0.05);
        let logarithms = |series: &Series| {
            series.positive().map(|(step, loss)| (step, loss.log10().max(low))).collect()
        };
        let label =
            |power: f64| format!("{:.*}", (2.0 - power).max(0.0) as usize, 10f64.powf(power));
        panel(&upper, "loss", (steps.clone(), low..high), &self.losses, logarithms, label)?;
        if validated {
            let (points, label) = (|all: &Series| all.points().collect(), |y| format!("{y:.1}"));
            panel(&lower, "validation", (steps, 0.0..1.0), &self.scores, points, label)?;
        }
        page.present()?;
        drop((page, upper, lower));
        Ok(text)
    }
}

/// The least and the greatest value; 1 and 1 if there are none.
fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.minmax().into_option().unwrap_or((1.0, 1.0))
}

fn panel(
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    title: &str,
    (steps, values): (std::ops::Range<f64>, std::ops::Range<f64>),
    all: &[Series],
    points: impl Fn(&Series) -> Vec<(f64, f64)>,
    label: impl Fn(f64) -> String,
) -> Result<()> {
    const FONT: (&str, u32) = ("sans-serif", 15);
    const COLOURS: [RGBColor; 4] =
        [RGBColor(20, 20, 20), RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115)];
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .margin_right(32)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(steps, values)?;
    (chart.configure_mesh().max_light_lines(0).label_style(FONT))
        .x_desc("step")
        .y_desc(title)
        .x_label_formatter(&|step| step.to_string())
        .y_label_formatter(&|&value| label(value))
        .draw()?;
    for (series, colour) in all.iter().zip(COLOURS).filter(|(own, _)| !points(own).is_empty()) {
        let (points, style) = (points(series), colour.filled().stroke_width(2));
        let dot = if points.len() < 50 { 3 } else { 0 };
        (chart.draw_series(LineSeries::new(points, style).point_size(dot))?)
            .label(series.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let is_loss = all.len() > 2;
    let corner =
        if is_loss { SeriesLabelPosition::UpperRight } else { SeriesLabelPosition::LowerRight };
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(corner).label_font(FONT).background_style(WHITE.mix(0.8)).draw()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_small_and_keeps_its_shape() {
        let mut history = History::new(&["loss"], &["map50"]);
        (1..=100_000).for_each(|step| history.add_losses(step, &[step as f32]));
        assert!((POINTS / 2..=POINTS).contains(&history.losses[0].sums.len()));
        assert!(history.losses[0].points().all(|(step, loss)| step == loss));
    }

    #[test]
    fn any_losses_can_be_drawn() {
        for losses in [&[][..], &[0.0, 0.0], &[2.0, 2.0], &[f32::NAN, 1.0], &[1e-30, 3e38, 1.0]] {
            let mut history = History::new(&["loss"], &["map50"]);
            losses.iter().zip(1..).for_each(|(&loss, step)| history.add_losses(step, &[loss]));
            history.add_scores(1, &[0.5]);
            assert!(!history.text(3).contains("NaN"));
            roxmltree::Document::parse(&history.svg().unwrap()).unwrap();
        }
    }
}
