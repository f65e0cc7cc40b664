//! Whole networks against a float64 forward pass on the host, and its finite differences.
//!
//! A head's δ is not always a derivative, so the function differentiated is Σ δ·x over the heads'
//! inputs x, with δ held as the device found it.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use trainer::config::{Config, Precision, Shape};
use trainer::data::{self, Bounds, Object, Request, Sample};
use trainer::format::{LayerWeights, Weights};
use trainer::net::Arena;
use trainer::ops::Truth;

use crate::common::repository;
use crate::reference::{Parameters, channels_last, clock, forward};
use crate::rig::{Example, HeadState, Rig, cosine, has_bf16};

/// The arrays that learn, as indices into [`LayerWeights::NAMES`].
const LEARNT: [usize; 3] = [0, 1, 4];

/// A network with random weights and examples.
struct Trial {
    text: String,
    config: Config,
    weights: Weights,
    examples: Vec<Example>,
}

/// `layers` is a `.cfg` with spaces for line ends. Each `HEAD` is a convolution and a yolo head.
fn parse([width, height, batch]: [usize; 3], layers: &str, conv: &str) -> anyhow::Result<Config> {
    let head = "[conv] filters=14 activation=linear [yolo] classes=2 num=2 anchors=3,4,7,5";
    let net = format!("[net] width={width} height={height} channels=3 batch={batch}");
    let text = format!("{net} {layers}").replace("HEAD", head).replace("BN", "batch_normalize=1");
    let lines: Vec<_> = text.split_whitespace().collect();
    let config = Config::parse(&lines.join("\n"), "x.cfg", &[format!("kernels.conv={conv}")])?;
    config.network().map(|_| config)
}

impl Trial {
    fn new(size: [usize; 3], layers: &str, conv: &str) -> Self {
        let (config, mut random) =
            (parse(size, layers, conv).unwrap(), ChaCha8Rng::seed_from_u64(1));
        let network = config.network().unwrap();
        let mut weights = Weights::random(&network, 1);
        for LayerWeights { biases, scales, .. } in &mut weights.layers {
            biases
                .iter_mut()
                .chain(scales)
                .for_each(|value| *value += random.random_range(-0.3..0.3));
        }
        // Noise, with a box that is brighter in the channel of its class.
        let example = |image: usize| {
            let (Shape { width, height, .. }, class) =
                (network.input, image % network.classes.min(3));
            let [x, y, w, h] = [0; 4].map(|_| random.random_range(0.2..0.8));
            let pixel = |at: usize| {
                let across = (at % width) as f32 / width as f32 - x;
                let down = (at / width % height) as f32 / height as f32 - y;
                let is_lit =
                    at / width / height == class && across.abs() < w / 2.0 && down.abs() < h / 2.0;
                random.random_range(0.0..0.5) + 0.5 * f32::from(is_lit)
            };
            let pixels = (0..3 * width * height).map(pixel).collect();
            Example { pixels, truths: vec![Truth { x, y, w, h, class: class as u32 }] }
        };
        let examples = (0..size[2]).map(example).collect();
        for LayerWeights { rolling_mean, rolling_variance, .. } in &mut weights.layers {
            rolling_mean.fill_with(|| random.random_range(-0.3..0.3));
            rolling_variance.fill_with(|| random.random_range(0.3..1.0));
        }
        Self { text: layers.into(), config, weights, examples }
    }

    /// The toy detector's first step.
    fn toy() -> Self {
        let mut config = Config::load(&repository("cfg/tiny.toml"), &[]).unwrap();
        let dataset = data::load(&config.data, Request { task: None, train: true }).unwrap();
        config.set_classes(dataset.classes.len()).unwrap();
        let truth = |object: &Object| {
            let Bounds { x, y, w, h } = object.bounds;
            Truth { x, y, w, h, class: object.class as u32 }
        };
        let example = |sample: &Sample| {
            Example::read(&sample.image, sample.objects.iter().map(truth).collect())
        };
        let examples = dataset.train[..config.train.batch].iter().map(example).collect();
        let weights = Weights::random(&config.network().unwrap(), config.train.seed);
        Self { text: "cfg/tiny.toml".into(), config, weights, examples }
    }

    /// The second of two passes, so that nothing may count on fresh memory.
    fn run(&self, precision: Precision) -> (Vec<HeadState>, Weights) {
        let mut rig = Rig::new(&self.config, precision, &self.weights);
        rig.pass(&self.examples, &clock());
        (rig.pass(&self.examples, &clock()), rig.download(Arena::Gradients))
    }

    fn infer(&self, precision: Precision) -> Vec<Vec<f32>> {
        Rig::new(&self.config, precision, &self.weights).infer(&self.weights, &self.examples)
    }

    /// Checks the heads' inputs in training and in inference, and each array's gradient along a random direction.
    fn check(&self) {
        let (network, (states, gradients)) =
            (self.config.network().unwrap(), self.run(Precision::F32));
        let widen = |array: &Vec<f32>| array.iter().map(|&value| f64::from(value)).collect();
        let parameters: Parameters =
            self.weights.layers.iter().map(|l| l.arrays().map(widen)).collect();
        let images: Vec<_> =
            self.examples.iter().flat_map(|e| channels_last(&e.pixels, network.input)).collect();
        let heads = || states.iter().zip(network.nodes.iter().filter(|node| node.is_head()));
        let trained = states.iter().map(|state| state.input.clone()).collect();
        for (training, inputs) in [(true, trained), (false, self.infer(Precision::F32))] {
            let inputs =
                inputs.iter().zip(heads()).flat_map(|(x, (_, node))| channels_last(x, node.input));
            for (found, wanted) in
                inputs.zip(forward(&network, &parameters, &images, training).concat())
            {
                let error = (found - wanted).abs() / (1.0 + wanted.abs());
                assert!(error < 1e-4, "a head reads {found}, not {wanted}, in {}", self.text);
            }
        }

        let deltas: Vec<_> =
            heads().flat_map(|(state, node)| channels_last(&state.delta, node.input)).collect();
        let size =
            |array: &Vec<f32>| array.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt();
        // An array whose terms cancel still has their rounding.
        let floor =
            1e-2 * gradients.layers.iter().map(|layer| size(&layer.weights)).fold(0.0, f64::max);
        let (mut random, step) = (ChaCha8Rng::seed_from_u64(2), 1e-8);
        for (layer, array) in
            (0..parameters.len()).flat_map(|layer| LEARNT.map(|array| (layer, array)))
        {
            let gradient = gradients.layers[layer].arrays()[array];
            if gradient.is_empty() {
                continue;
            }
            let direction: Vec<f64> =
                gradient.iter().map(|_| random.random_range(-1.0..1.0)).collect();
            let [above, below] = [step, -step].map(|step| {
                let mut moved = parameters.clone();
                moved[layer][array].iter_mut().zip(&direction).for_each(|(w, d)| *w += step * d);
                forward(&network, &moved, &images, true)
                    .concat()
                    .iter()
                    .zip(&deltas)
                    .map(|(x, d)| x * d)
                    .sum::<f64>()
            });
            let found: f64 = gradient.iter().zip(&direction).map(|(&g, d)| f64::from(g) * d).sum();
            let (wanted, name) = ((above - below) / (2.0 * step), LayerWeights::NAMES[array]);
            assert!(
                (found - wanted).abs() <= 1e-3 * (size(gradient) + floor) + 1e-5,
                "layer {layer}'s {name} have a slope of {found}, not {wanted}, in {}",
                self.text
            );
        }
    }
}

/// Between them, every layer and activation, on sizes that suit no vector.
const NETWORKS: [&str; 4] = [
    "[conv] filters=6 size=3 pad=1 BN activation=leaky [maxpool] size=2 stride=2
     [conv] filters=10 size=3 pad=1 BN activation=mish [route] layers=-1 groups=2 group_id=1
     [conv] filters=5 size=3 pad=1 groups=5 activation=swish [route] layers=-1,-2,2
     [maxpool] size=5 stride=1 [route] layers=-1,-2 [conv] filters=9 BN activation=leaky HEAD
     [route] layers=8 [upsample] stride=2 [route] layers=-1,0 HEAD",
    "[conv] filters=12 size=3 stride=2 pad=1 BN activation=leaky [dropout] probability=0.2
     [conv] filters=7 size=3 pad=1 dilation=2 BN activation=linear [shortcut] from=-2 activation=relu
     [conv] filters=19 activation=logistic [shortcut] from=-2 [maxpool] size=3 stride=2
     [connected] output=11 BN activation=leaky [connected] output=5 activation=linear [softmax]",
    "[conv] filters=8 size=3 pad=1 BN activation=leaky [conv] filters=16 BN activation=leaky
     [route] layers=-1,-2 [conv] filters=12 groups=2 BN activation=leaky [reorg] stride=2
     [route] layers=0 [maxpool] size=2 stride=2 [route] layers=-1,4 [maxpool] size=2 stride=1
     [conv] filters=8 BN activation=linear [dropout] [shortcut] from=6 [shortcut] from=2
     [conv] filters=3 activation=linear [avgpool] [softmax]",
    "[conv] filters=16 size=3 pad=1 BN activation=leaky [route] layers=-1 groups=2 group_id=1
     [conv] filters=8 BN activation=leaky [conv] filters=5 size=3 pad=1 BN activation=leaky
     [route] layers=0,2,3 [maxpool] size=2 stride=2 [conv] filters=8 BN activation=leaky HEAD",
];

/// Convolutions that can do a pool, a shortcut or an upsample as well, with and without other readers.
const FOLLOWED: &str = "[conv] filters=16 size=3 pad=1 BN activation=leaky
    [conv] filters=40 size=3 pad=1 BN activation=leaky [conv] filters=16 BN activation=leaky
    [conv] filters=40 size=3 pad=1 BN activation=leaky [shortcut] from=1
    [conv] filters=20 BN activation=mish [route] layers=1,5 [maxpool] size=2 stride=2
    [conv] filters=72 size=3 pad=1 BN activation=mish [maxpool] size=2 stride=2 HEAD
    [route] layers=8 [conv] filters=8 BN activation=mish [upsample] stride=2 [route] layers=-1,5 HEAD";

#[test]
fn bf16_inference_points_where_f32_does() {
    if !has_bf16() {
        return;
    }
    for size in [[36, 20, 1], [208, 160, 32]] {
        let trial = Trial::new(size, FOLLOWED, "auto");
        for (coarse, fine) in trial.infer(Precision::Bf16).iter().zip(trial.infer(Precision::F32)) {
            assert!(cosine(coarse, &fine) >= 0.9995, "{} at {size:?}", cosine(coarse, &fine));
        }
    }
}

#[test]
fn every_layer_has_its_true_gradient() {
    Trial::new([8, 4, 3], FOLLOWED, "auto").check();
    NETWORKS.iter().for_each(|layers| Trial::new([10, 6, 3], layers, "auto").check());
}

#[test]
fn a_shortcut_may_add_a_part_of_its_own_input() {
    let layers = "[conv] filters=8 activation=leaky [conv] filters=24 activation=leaky
        [route] layers=0,1 [shortcut] from=1 HEAD";
    Trial::new([10, 6, 3], layers, "auto").check();
}

/// Depthwise and 1x1 layers in chains, after other layers, and around shortcuts.
const MOBILE: &str = "[conv] filters=8 size=3 pad=1 BN activation=leaky
    [conv] filters=20 BN activation=leaky [conv] filters=20 groups=20 size=3 pad=1 BN activation=leaky
    [conv] filters=8 BN activation=linear [shortcut] from=0
    [conv] filters=8 groups=8 size=3 pad=1 BN activation=linear [shortcut] from=-2
    [conv] filters=13 size=3 pad=1 BN activation=swish
    [conv] filters=13 groups=13 size=3 stride=2 pad=1 BN activation=leaky
    [conv] filters=13 groups=13 size=3 pad=1 BN activation=leaky HEAD";

#[test]
fn convolutions_fused_with_batch_norm_have_their_true_gradients() {
    let mut trial = Trial::new([10, 6, 3], MOBILE, "auto");
    // A CPU fuses them only when it runs a GPU's kernels.
    trial.config.kernels.portable = true;
    let rig = Rig::new(&trial.config, Precision::F32, &trial.weights);
    let chosen = rig.learner.passes[0].plan.chosen.iter();
    assert_eq!(chosen.filter(|chosen| chosen.choice.variant == "depthwise/fused").count(), 8);
    trial.check();
}

/// Views, in-place layers and shared δ can meet in more ways than anyone would write down.
#[test]
fn random_wirings_have_their_true_gradients() {
    let count = std::env::var("TRAINER_WIRINGS").map_or(60, |count| count.parse().unwrap());
    for seed in 0..count {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut any = |count: usize| random.random_range(0..count);
        let (size, mut layers) = ([4, 2, 3], String::new());
        let mut readable: Vec<usize> = Vec::new();
        while readable.len() < 10 {
            let [a, b, c] = [0; 3].map(|_| readable.iter().rev().nth(any(6)).copied().unwrap_or(0));
            let (filters, groups) = ([8, 8, 16, 5, 12][any(5)], 1 + any(4) / 3);
            let split = format!("groups={groups} group_id={}", any(groups));
            let next = match any(22) {
                0..=3 => format!("[conv] filters={filters} BN activation=leaky"),
                4 => format!("[conv] filters={filters} activation=linear"),
                5 => format!("[conv] filters={filters} activation=leaky"),
                6 | 7 => format!("[route] layers={a} {split}"),
                8..=10 => format!("[route] layers={a},{b} {split}"),
                11 => format!("[route] layers={a},{b},{c}"),
                12..=14 => {
                    format!("[shortcut] from={a} activation={}", ["linear", "leaky"][any(4) / 3])
                }
                15 => "[dropout] probability=0.3".into(),
                16 => format!("[maxpool] size=2 stride={}", 1 + any(2)),
                17 => ["[upsample] stride=2", "[reorg] stride=2", "[avgpool]"][any(3)].into(),
                18 => format!("[connected] output={filters} activation=linear"),
                19 | 20 => format!(
                    "[conv] filters={filters} activation=linear [dropout] [shortcut] from={a}"
                ),
                _ => format!("HEAD [route] layers={a}"),
            };
            let longer = format!("{layers} {next}");
            let Ok(config) = parse(size, &longer, "naive") else { continue };
            let last = config.network().unwrap().nodes.pop().unwrap();
            // Batch norm over a few values magnifies rounding, and nothing here reads a head.
            let is_touchy = next.contains("BN") && last.input.width == 1;
            if last.output.values() <= 600
                && !is_touchy
                && !(layers.is_empty() && next.contains("HEAD"))
            {
                readable.push(config.layers.len() - 1);
                layers = longer;
            }
        }
        Trial::new(size, &format!("{layers} HEAD"), "naive").check();
    }
}

#[test]
fn bf16_gradients_point_where_f32_ones_do() {
    if !has_bf16() {
        return;
    }
    let made_up = NETWORKS.into_iter().chain([MOBILE]);
    let made_up = made_up.map(|layers| Trial::new([64, 48, 32], layers, "auto"));
    for trial in made_up.chain([Trial::toy()]) {
        let [coarse, fine] =
            [Precision::Bf16, Precision::F32].map(|precision| trial.run(precision).1);
        let learnt = |layer: &LayerWeights| LEARNT.map(|at| &layer.arrays()[at][..]).concat();
        let pairs = coarse.layers.iter().zip(&fine.layers).filter(|(a, _)| !a.weights.is_empty());
        let cosines: Vec<_> = pairs.map(|(a, b)| cosine(&learnt(a), &learnt(b))).collect();
        println!("cosines: {cosines:.4?}");
        assert!(cosines.iter().all(|&cosine| cosine >= 0.99), "{}", trial.text);
    }
}
