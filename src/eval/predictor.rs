//! Runs a network over image files.
//!
//! Three stages overlap: the feed decodes the next files, the device runs a mini-batch, and all
//! cores finish the one before.

use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::Detection;
use super::nms::{Candidate, Nms};
use crate::config::{Config, Network};
use crate::data::Bounds;
use crate::feed::{Images, Placed};
use crate::format::Weights;
use crate::net::{self, Arena, Parameters};
use crate::ops::head::{self, Boxes, Candidates};
use crate::ops::{Batch, Clock, Plan, Pool, Replay, Target};

/// The input pixels of a mini-batch: enough to fill a GPU, and few enough for a CPU's caches.
const GPU_PIXELS: u64 = 1 << 23;
const CPU_PIXELS: u64 = 1 << 19;
/// A device has at least this much memory for each of those pixels.
const BYTES_PER_PIXEL: u64 = 4096;
const MAX_BATCH: usize = 256;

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

/// A network planned for inference, with batch norm folded.
struct Planned {
    plan: Plan,
    batch: Batch,
    parameters: Parameters,
    candidates: Candidates,
}

impl Planned {
    fn new(target: &Target, network: &Network, images: usize, threshold: f32) -> Result<Self> {
        let pixels = if target.is_cpu() { CPU_PIXELS } else { GPU_PIXELS };
        let pixels = pixels.min(target.info().global_bytes / BYTES_PER_PIXEL) as usize;
        let most = (pixels / (network.input.width * network.input.height)).clamp(1, MAX_BATCH);
        // Equal mini-batches leave the last with the fewest idle places.
        let size = images.div_ceil(images.div_ceil(most).max(1)).max(1);
        let batch = Batch::new(target, size, network.input, 1)?;
        let (mut plan, parameters) =
            (Plan::new(target), Parameters::for_inference(target, network)?);
        let input = batch.images(&mut plan, network.input);
        let heads = net::infer(&mut plan, network, &parameters, input)?;
        ensure!(!heads.is_empty(), "the network has no region, yolo or softmax layer");
        let candidates = head::decode(&mut plan, network, &heads, threshold);
        Ok(Self { plan, batch, parameters, candidates })
    }
}

pub struct Predictor {
    images: Images,
    replay: Replay,
    parameters: Parameters,
    candidates: Candidates,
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
        let Planned { plan, batch, parameters, candidates } =
            Planned::new(target, &network, paths.len(), threshold)?;
        let images = Images::new(target, &batch, config, paths, repeat)?;
        let (replay, nms) = (Replay::new(plan)?, Nms::new(&network, overlap));
        Ok(Self { images, replay, parameters, candidates, filter, nms })
    }

    /// The device memory that a predictor for this many images takes, their staging aside.
    pub fn bytes(target: &Target, network: &Network, images: usize) -> Result<usize> {
        let Planned { plan, batch, parameters, .. } = Planned::new(target, network, images, 0.0)?;
        Ok(Pool::bytes(&[&plan]) + batch.images.bytes() + parameters.bytes())
    }

    /// Passes over the images. `work` takes each one's index and prediction, or why its file cannot
    /// be read, on any thread. `sink` takes the results of that in order.
    pub fn run<T: Send>(
        &mut self,
        weights: &Weights,
        work: impl Fn(usize, Result<Prediction>) -> T + Sync,
        mut sink: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        self.parameters.upload(Arena::Values, weights)?;
        let (sender, outputs) = sync_channel::<(Boxes, Vec<Result<Placed>>)>(1);
        let (filter, nms, work) = (self.filter, self.nms, &work);
        let finish = move || {
            let mut first = 0;
            for (boxes, places) in outputs {
                let images = boxes.by_image(places.len()).into_par_iter().zip(places).enumerate();
                let results = images.map(|(at, (boxes, placed))| {
                    work(first + at, placed.map(|placed| predict(&boxes, placed, filter, nms)))
                });
                let results: Vec<_> = results.collect();
                first += results.len();
                results.into_iter().try_for_each(&mut sink)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let finisher = scope.spawn(finish);
            let driven = self.drive(sender);
            driven.and(finisher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    /// Keeps the device busy until the images end, or the receiver has gone.
    fn drive(&mut self, outputs: SyncSender<(Boxes, Vec<Result<Placed>>)>) -> Result<()> {
        let mut next = self.images.advance()?;
        let mut previous = None;
        while let Some(places) = next {
            self.replay.run(&Clock::default())?;
            let done = self.replay.plan.target.device.queue().marker()?;
            if previous.take().is_some_and(|output| outputs.send(output).is_err()) {
                return self.candidates.take(&self.replay).map(drop);
            }
            next = self.images.advance()?;
            // A blocking read would spin on a core that could be decoding.
            done.doze()?;
            previous = Some((self.candidates.take(&self.replay)?, places));
        }
        // A receiver that has gone has an error of its own to report.
        previous.into_iter().for_each(|output| _ = outputs.send(output));
        Ok(())
    }
}

fn predict(boxes: &[([f32; 4], &[f32])], placed: Placed, filter: Filter, nms: Nms) -> Prediction {
    let detections = match filter {
        Filter::Boxes { threshold, .. } => {
            let candidates = boxes.iter().map(|&([x, y, w, h], scores)| Candidate {
                bounds: placed.to_image(Bounds { x, y, w, h }),
                scores,
            });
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
