//! `metrics.csv`: a row for each step, with the scores of those that were validated.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::schedule::learning_rate;
use crate::config::{Config, Train};
use crate::ops::head::LOSS_PARTS;
use crate::ops::update::Record;
use crate::report::curves::History;

pub struct Metrics<'a> {
    train: &'a Train,
    path: PathBuf,
    file: BufWriter<File>,
    pub history: History,
}

impl<'a> Metrics<'a> {
    /// Opens the file at `path`, and drops any rows after `step`, which will be trained again.
    pub fn open(path: &Path, config: &'a Config, step: u64) -> Result<Self> {
        let scores = if config.is_classifier() { ["top1", "top5"] } else { ["map50", "map50_95"] };
        let mut history = History::new(&LOSS_PARTS, &scores);
        let mut open = || -> std::io::Result<File> {
            let mut options = File::options();
            let file = options.create(true).truncate(false).read(true).write(true).open(path)?;
            let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let text = String::from_utf8_lossy(&line);
                let cells = text.trim_end().split(',').map_while(|cell| cell.parse().ok());
                let values: Vec<f64> = cells.collect();
                if let Some((&[at, a, b, c, d, _rate], scores)) = values.split_first_chunk() {
                    if at > step as f64 {
                        break;
                    }
                    history.add_losses(at as u64, &[a, b, c, d].map(|loss| loss as f32));
                    history.add_scores(at as u64, scores);
                }
                kept += line.len() as u64;
                line.clear();
            }
            file.set_len(kept)?;
            let mut file = File::options().append(true).open(path)?;
            if kept == 0 {
                writeln!(file, "step,{},rate,{}", LOSS_PARTS.join(","), scores.join(","))?;
            }
            Ok(file)
        };
        let file = open().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { train: &config.train, path: path.into(), file: BufWriter::new(file), history })
    }

    /// Appends `rows`. The last of them has `scores`, unless those are empty.
    pub fn append(&mut self, rows: &[Record], scores: &[f64]) -> Result<()> {
        let mut write = || {
            for (index, &Record { step, loss: losses @ [a, b, c, d], .. }) in
                rows.iter().enumerate()
            {
                let scores = if index + 1 == rows.len() { scores } else { &[] };
                self.history.add_losses(step.into(), &losses);
                self.history.add_scores(step.into(), scores);
                let rate = learning_rate(self.train, step.into());
                let [e, f] = [0, 1].map(|at| scores.get(at).map_or(String::new(), f64::to_string));
                writeln!(self.file, "{step},{a},{b},{c},{d},{rate},{e},{f}")?;
            }
            self.file.flush()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Waits for the disk, so that a checkpoint is never ahead of its rows.
    pub fn sync(&self) -> Result<()> {
        let synced = self.file.get_ref().sync_data();
        synced.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
