//! Whole steps of a network on synthetic data, for timing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use half::bf16;
use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Job;
use crate::config::Network;
use crate::format::Weights;
use crate::net::{Arena, Folded, Inference, Learner};
use crate::ops::update::Record;
use crate::ops::{Batch, Clock, Launch, Memory, Replay, Step, Target, Truth, padded_input};

/// A step in the thick of training. Its rate is so low that the weights stay sound on noise.
const CLOCK: Clock = Clock {
    step: 0,
    seen: u32::MAX,
    seed: 1,
    first_sample: 0,
    accumulate: 0,
    rate: 1e-7,
    ema: 0.999,
    adam_correction: [1.0; 2],
    rolling_weight: [0.01; 2],
    rolling_keep: [0.99; 2],
};

/// The launches of one step, with their inputs in place.
pub struct Steps {
    replays: Vec<Replay>,
    /// Where training reports.
    ring: Option<crate::opencl::Buffer>,
    /// Device memory.
    pub bytes: usize,
}

impl Steps {
    pub fn new(target: &Target, job: Job) -> Result<Self> {
        if job.training { Self::training(target, job) } else { Self::inference(target, job) }
    }

    /// Forward, loss, backward and update, as `train` runs them.
    fn training(target: &Target, job: Job) -> Result<Self> {
        let mini_batch = job.batch;
        job.with_setup(|setup| {
            let (network, memory) = (&setup.networks[0], setup.memory(target)?);
            ensure!(
                memory.total as u64 <= target.info().global_bytes,
                "a batch of {mini_batch} needs {} MiB, and {} has {}; give a smaller --batch",
                memory.total >> 20,
                target.info().name,
                target.info().global_bytes >> 20
            );
            let (learner, weights) =
                rayon::join(|| Learner::new(target, setup), || Weights::random(network, 1));
            let Learner { parameters, batch, mut passes, update, ring, .. } = learner?;
            parameters.upload(Arena::Values, &weights)?;
            fill(target, network, &batch)?;
            passes.push(update);
            Ok(Self { replays: passes, ring: Some(ring), bytes: memory.total })
        })
    }

    /// Inference up to the heads' inputs, with batch norm folded.
    fn inference(target: &Target, Job { config, batch: size, .. }: Job) -> Result<Self> {
        let network = config.network()?;
        let Inference { plan, batch, parameters, .. } = Inference::new(target, &network, size)?;
        let mut weights = Weights::random(&network, 1);
        weights.layers.iter_mut().for_each(|layer| layer.rolling_variance.fill(1.0 / 3.0));
        parameters.upload_folded(&Folded::new(&network, &weights)?)?;
        fill(target, &network, &batch)?;
        let bytes = Memory::of(&[&plan]).total;
        Ok(Self { replays: vec![Replay::new(plan)?], ring: None, bytes })
    }

    /// Runs `count` steps back to back, and gives the time of one.
    pub fn run(&mut self, count: u32) -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..count {
            self.replays.iter_mut().try_for_each(|replay| replay.run(&CLOCK))?;
        }
        self.replays[0].plan.target.device.queue().finish()?;
        Ok(start.elapsed() / count)
    }

    /// The median time of a step over five rounds, which after a warm-up take about `budget`.
    pub fn time(&mut self, budget: Duration) -> Result<Duration> {
        let fits = |time: Duration| (budget / 6).div_duration_f64(time).clamp(1.0, 1e5) as u32;
        let warm_up = fits(self.run(1)?);
        let count = fits(self.run(warm_up)?);
        let mut rounds = (0..5).map(|_| self.run(count)).collect::<Result<Vec<_>>>()?;
        rounds.sort();
        Ok(rounds[2])
    }

    /// The last step's loss. It fails if that step's update was skipped, which saves time.
    pub fn loss(&self) -> Result<Option<f32>> {
        let Some(ring) = &self.ring else { return Ok(None) };
        let record: Record = self.replays[0].plan.target.device.queue().read(ring, 0, 1)?[0];
        ensure!(
            record.fault == u32::MAX,
            "the loss or a gradient is not finite; run `trainer selftest`"
        );
        Ok(Some(record.loss[0]))
    }

    pub fn launches(&self) -> usize {
        self.replays.iter().flat_map(|replay| replay.plan.launches()).filter(|l| !l.once).count()
    }

    /// Each launch with its median time on the device over five steps.
    pub fn profile(&mut self) -> Result<Vec<(Launch, Duration)>> {
        let mut all = Vec::new();
        for replay in &mut self.replays {
            let steps = 0..replay.plan.steps.len();
            let runs: Vec<_> =
                (0..5).map(|_| replay.profile(steps.clone(), &CLOCK)).try_collect()?;
            for (at, step) in replay.plan.steps.iter().enumerate() {
                let mut times: Vec<_> = runs.iter().map(|run| run[at]).collect();
                times.sort();
                if let Step::Launch(launch @ Launch { once: false, .. }) = step {
                    all.push((launch.clone(), times[2]));
                }
            }
        }
        Ok(all)
    }
}

/// Writes noise for images, and boxes of all sizes and classes.
fn fill(target: &Target, network: &Network, batch: &Batch) -> Result<()> {
    let (queue, input) = (target.device.queue(), network.input);
    let (mut random, padded) = (ChaCha8Rng::seed_from_u64(1), padded_input(input.channels));
    // Each image is the same noise, begun one pixel later.
    let len = input.width * input.height * padded;
    let value = |at| if at % padded < input.channels { random.random() } else { 0.0 };
    let noise: Vec<f32> = (0..len + batch.size * padded).map(value).collect();
    let noise: Vec<u8> = match target.is_bf16() {
        true => noise.into_iter().flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
        false => bytemuck::cast_slice(&noise).to_vec(),
    };
    let [bytes, pixel] = [len, padded].map(|values| values * target.precision.bytes());
    for image in 0..batch.size {
        queue.write(&batch.images, image * bytes, &noise[image * pixel..][..bytes])?;
    }
    let truth = |_| {
        let [w, h] = [(); 2].map(|()| random.random_range(0.2..0.8_f32).powi(2));
        let [x, y] = [w, h].map(|side| random.random_range(side / 2.0..1.0 - side / 2.0));
        Truth { x, y, w, h, class: random.random_range(0..network.classes.max(1) as u32) }
    };
    queue.write(&batch.boxes, 0, &Vec::from_iter((0..batch.size * batch.max_boxes).map(truth)))?;
    queue.write(&batch.counts, 0, &vec![batch.max_boxes as u32; batch.size])
}
