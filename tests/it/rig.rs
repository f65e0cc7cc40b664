//! A network on the test device, fed by hand, one mini-batch at a time.

use std::path::Path;

use trainer::config::{Config, Kernels, Network, Precision};
use trainer::format::Weights;
use trainer::net::{Arena, Folded, Inference, Learner, Setup};
use trainer::opencl::test_device;
use trainer::ops::head::{self, Head, LOSS_PARTS};
use trainer::ops::{Batch, Clock, Plan, Replay, Target, Tensor, Truth};

use crate::common::skip;

const MAX_BOXES: usize = 32;

/// One image in CHW order, and its labels.
#[derive(Clone)]
pub struct Example {
    pub pixels: Vec<f32>,
    pub truths: Vec<Truth>,
}

impl Example {
    /// The image must have the network's size.
    pub fn read(image: &Path, truths: Vec<Truth>) -> Self {
        let image = trainer::data::decode(image).unwrap();
        let plane = |channel| image.pixels().map(move |pixel| f32::from(pixel[channel]) / 255.0);
        Self { pixels: (0..3).flat_map(plane).collect(), truths }
    }
}

/// What a pass leaves at one head, in NCHW order.
pub struct HeadState {
    pub input: Vec<f32>,
    pub delta: Vec<f32>,
}

pub struct Rig {
    pub target: Target,
    pub network: Network,
    pub learner: Learner,
}

/// Whether the device trains in bf16 by default. If not, this reports the test as skipped.
pub fn has_bf16() -> bool {
    let found = Target::new(&test_device(), &Kernels::default()).unwrap().is_bf16();
    if !found {
        skip("it needs a GPU with bf16 tensor cores");
    }
    found
}

pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

/// Binds `plan`, keeping `tensors` for the host.
fn bind(mut plan: Plan, tensors: impl IntoIterator<Item = Tensor>) -> Replay {
    tensors.into_iter().for_each(|tensor| plan.keep(tensor.buffer));
    Replay::new(plan).unwrap()
}

impl Rig {
    pub fn new(config: &Config, precision: Precision, weights: &Weights) -> Self {
        let mut kernels = config.kernels.clone();
        kernels.precision = Some(precision);
        let target = Target::new(&test_device(), &kernels).unwrap();
        let network = config.network().unwrap();
        let setup = Setup {
            networks: std::slice::from_ref(&network),
            train: &config.train,
            mini_batch: config.train.batch / config.train.subdivisions.unwrap_or(1),
            max_boxes: MAX_BOXES,
            fresh: &vec![false; network.nodes.len()],
        };
        let mut learner = Learner::plan(&target, &setup).unwrap();
        let kept = learner.heads.iter().flat_map(|head| [head.x, head.dx]);
        kept.for_each(|tensor| learner.passes[0].keep(tensor.buffer));
        let learner = learner.bind().unwrap();
        learner.parameters.upload(Arena::Values, weights).unwrap();
        Self { target, network, learner }
    }

    fn write_images(&self, batch: &Batch, examples: &[Example]) {
        let mut plan = Plan::new(&self.target);
        let images = batch.images(&mut plan, self.network.input);
        let pixels: Vec<_> = examples.iter().flat_map(|example| example.pixels.clone()).collect();
        Replay::new(plan).unwrap().write_tensor(images, &pixels).unwrap();
    }

    /// Runs forward and backward on one mini-batch.
    pub fn pass(&mut self, examples: &[Example], clock: &Clock) -> Vec<HeadState> {
        let (batch, queue) = (&self.learner.batch, self.target.device.queue());
        for (image, Example { truths, .. }) in examples.iter().enumerate() {
            queue.write(&batch.boxes, image * MAX_BOXES * size_of::<Truth>(), truths).unwrap();
            queue.write(&batch.counts, image * size_of::<u32>(), &[truths.len() as u32]).unwrap();
        }
        self.write_images(batch, examples);
        self.learner.passes[0].run(clock).unwrap();
        let read = |tensor| self.learner.passes[0].read_tensor(tensor).unwrap();
        let state = |head: &Head| HeadState { input: read(head.x), delta: read(head.dx) };
        self.learner.heads.iter().map(state).collect()
    }

    /// The cost of one head alone, given its input, on the mini-batch last passed.
    pub fn cost(&self, layer: usize, input: &[f32], clock: &Clock) -> f32 {
        let mut plan = Plan::new(&self.target);
        let (batch, shape) = (&self.learner.batch, self.network.nodes[layer].input);
        let [x, dx] = [0; 2].map(|_| plan.tensor(batch.size, shape));
        let (truths, loss) = (batch.truths(&mut plan), plan.constant(&[0f32; LOSS_PARTS.len()]));
        head::losses(&mut plan, &self.network, &[Head { layer, x, dx }], truths, loss).unwrap();
        let mut replay = bind(plan, [x]);
        replay.write_tensor(x, input).unwrap();
        replay.run(clock).unwrap();
        replay.read(loss).unwrap()[0]
    }

    /// Each head's input in inference, for one mini-batch.
    pub fn infer(&self, weights: &Weights, examples: &[Example]) -> Vec<Vec<f32>> {
        let Inference { plan, batch, parameters, heads } =
            Inference::new(&self.target, &self.network, examples.len()).unwrap();
        parameters.upload_folded(&Folded::new(&self.network, weights).unwrap()).unwrap();
        let mut replay = bind(plan, heads.iter().map(|&(_, x)| x));
        self.write_images(&batch, examples);
        replay.run(&Clock::default()).unwrap();
        heads.iter().map(|&(_, x)| replay.read_tensor(x).unwrap()).collect()
    }

    pub fn download(&self, arena: Arena) -> Weights {
        self.learner.parameters.download(arena).unwrap()
    }
}
