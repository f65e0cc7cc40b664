//! Runs a network over image files.
//!
//! Three stages overlap: the feed decodes the next files, the device runs a mini-batch, and all
//! cores finish the one before.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel, sync_channel};

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::Detection;
use super::nms::{Candidate, Nms};
use crate::config::{Config, Network};
use crate::data::Bounds;
use crate::feed::{Images, Placed};
use crate::net::{Folded, Inference, Parameters};
use crate::opencl::{Event, Queue};
use crate::ops::head::{self, Boxes, Candidates};
use crate::ops::{Batch, Clock, Guard, Memory, Plan, Replay, Target};
use crate::threads;

/// The input pixels of a mini-batch: enough to fill a GPU, and few enough for a CPU's caches.
const GPU_PIXELS: u64 = 1 << 23;
const CPU_PIXELS: u64 = 1 << 19;
/// A device has at least this much memory for each of those pixels.
const BYTES_PER_PIXEL: u64 = 4096;
/// Images travel at up to a megapixel however small the input, and pinning their memory is slow.
const MAX_BATCH: usize = 64;
/// The mini-batches that may wait to be finished, which they do in line with the feed's decoding.
const BACKLOG: usize = 4;

/// Which of a network's outputs to keep.
#[derive(Clone, Copy, Debug)]
pub enum Filter {
    /// A detector's scores over `threshold`, less the boxes that overlap a better one by over `nms`.
    Boxes { threshold: f32, nms: f32 },
    /// A classifier's best guesses.
    Top(usize),
}

/// What was found in one image.
#[derive(Clone, Debug)]
pub struct Prediction {
    pub width: u32,
    pub height: u32,
    /// Best first.
    pub detections: Vec<Detection>,
}

/// What goes with the plan of a network for inference, which has batch norm folded.
struct Ports {
    batch: Batch,
    parameters: Parameters,
    candidates: Candidates,
    /// The steps before those that write the candidates.
    body: usize,
}

impl Ports {
    /// Only the boxes that score over `least` become candidates.
    fn plan(target: &Target, net: &Network, images: usize, least: f32) -> Result<(Plan, Self)> {
        let pixels = if target.is_cpu() { CPU_PIXELS } else { GPU_PIXELS };
        let pixels = pixels.min(target.info().global_bytes / BYTES_PER_PIXEL) as usize;
        let most = (pixels / (net.input.width * net.input.height)).clamp(1, MAX_BATCH);
        // Equal mini-batches leave the last with the fewest idle places.
        let size = images.div_ceil(images.div_ceil(most).max(1)).max(1);
        let Inference { mut plan, batch, parameters, heads } = Inference::new(target, net, size)?;
        ensure!(!heads.is_empty(), "the network has no region, yolo or softmax layer");
        let body = plan.steps.len();
        let candidates = head::decode(&mut plan, net, &heads, least);
        Ok((plan, Self { batch, parameters, candidates, body }))
    }
}

pub struct Predictor {
    images: Images,
    replay: Replay,
    guard: Guard,
    ports: Ports,
    reader: Queue,
    filter: Filter,
    nms: Nms,
}

impl Predictor {
    /// With `repeat`, the images stay decoded and [`Self::run`] may be called again.
    pub fn new(
        target: &Target,
        config: &Config,
        paths: Vec<PathBuf>,
        filter: Filter,
        repeat: bool,
    ) -> Result<Self> {
        let network = config.network()?;
        let (threshold, overlap) = match filter {
            Filter::Boxes { threshold, nms } => (threshold, nms),
            Filter::Top(_) => (0.0, 1.0),
        };
        let (plan, ports) = Ports::plan(target, &network, paths.len(), threshold)?;
        let images = Images::new(target, &ports.batch, config, paths, repeat)?;
        let (replay, nms) = (Replay::new(plan)?, Nms::new(&network, overlap));
        let (reader, guard) = (target.device.new_queue(false)?, Guard::new(target, [&replay])?);
        Ok(Self { images, replay, guard, ports, reader, filter, nms })
    }

    /// The device memory that a predictor for this many images takes, their staging aside.
    pub fn bytes(target: &Target, network: &Network, images: usize) -> Result<usize> {
        Ok(Memory::of(&[&Ports::plan(&target.dry(), network, images, 0.0)?.0]).total)
    }

    /// Passes over the images. `work` takes each one's index and prediction, or why its file cannot
    /// be read, on any thread. `sink` takes the results of that in order.
    pub fn run<T: Send>(
        &mut self,
        weights: &Folded,
        work: impl Fn(usize, Result<Prediction>) -> T + Sync,
        sink: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        self.ports.parameters.upload_folded(weights)?;
        let (filter, nms) = (self.filter, self.nms);
        let finish = &|first: usize, boxes: Boxes, places: Vec<Result<Placed>>| {
            let images = boxes.by_image(places.len()).into_par_iter().zip(places).enumerate();
            let results = images.map(|(at, (boxes, placed))| {
                work(first + at, placed.map(|placed| predict(&boxes, placed, filter, nms)))
            });
            results.collect()
        };
        let (line, promises) = sync_channel::<Receiver<Vec<T>>>(BACKLOG);
        let drive = move || {
            rayon::in_place_scope(|cores| {
                let mut count = 0;
                self.drive(|boxes, places| {
                    let ((results, promise), first) = (channel(), count);
                    count += places.len();
                    cores.spawn(move |_| _ = results.send(finish(first, boxes, places)));
                    line.send(promise).is_ok()
                })
            })
        };
        let sink = || promises.into_iter().flatten().flatten().try_for_each(sink);
        let (sunk, driven) = threads::beside(sink, drive);
        driven.and(sunk)
    }

    /// Hands each mini-batch to `each`, until the images end or it answers `false`.
    fn drive(&mut self, mut each: impl FnMut(Boxes, Vec<Result<Placed>>) -> bool) -> Result<()> {
        let (clock, steps) = (Clock::default(), self.replay.plan.steps.len());
        let mut previous: Option<(Event, _)> = None;
        loop {
            // The device has this mini-batch to work on while the one before is read.
            let next = self.images.advance()?;
            if next.is_some() {
                self.replay.run_steps(0..self.ports.body, &clock)?;
                self.replay.plan.target.device.queue().flush()?;
            }
            if let Some((done, places)) = previous {
                // A blocking read would spin on a core that could be decoding.
                done.doze()?;
                self.guard.confirm()?;
                if !each(self.ports.candidates.take(&self.replay, &self.reader)?, places) {
                    return Ok(());
                }
            }
            let Some(places) = next else { return Ok(()) };
            self.replay.run_steps(self.ports.body..steps, &clock)?;
            self.guard.look()?;
            previous = Some((self.replay.plan.target.device.queue().marker()?, places));
        }
    }
}

fn predict(boxes: &[([f32; 4], &[f32])], placed: Placed, filter: Filter, nms: Nms) -> Prediction {
    let detections = match filter {
        Filter::Boxes { threshold, .. } => {
            let candidates = boxes.iter().map(|&([x, y, w, h], scores)| Candidate {
                bounds: Bounds { x, y, w, h }.relative_to(placed.frame),
                scores,
            });
            // A box that lies wholly on a letterbox's padding is of nothing in the image.
            let is_outside = |Bounds { x, y, w, h }| {
                (x - 0.5).abs() > 0.5 + w / 2.0 || (y - 0.5).abs() > 0.5 + h / 2.0
            };
            let candidates = candidates.filter(|one| !is_outside(one.bounds));
            nms.apply(&candidates.collect::<Vec<_>>(), threshold)
        }
        Filter::Top(count) => {
            let scores = boxes.last().map_or(&[][..], |(_, scores)| scores).iter().enumerate();
            let guess = |(class, &score)| Detection { class, score, bounds: Bounds::WHOLE };
            let mut guesses: Vec<_> = scores.map(guess).filter(|g| g.score.is_finite()).collect();
            guesses.sort_by(|a, b| b.score.total_cmp(&a.score));
            guesses[..count.min(guesses.len())].to_vec()
        }
    };
    Prediction { width: placed.width, height: placed.height, detections }
}
