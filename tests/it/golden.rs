//! Darknet's own outputs and weight updates. In f32 they must match at the tolerances that
//! `tests/golden/README.md` gives. In bf16 only an update's direction is checked.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use trainer::config::{Config, Precision};
use trainer::format::{LayerWeights, Loaded, Weights, darknet};
use trainer::net::{Arena, RING_LEN};
use trainer::ops::update::Record;
use trainer::ops::{Clock, Truth};
use trainer::train::schedule;

use crate::common::{Run, repository, trainer};
use crate::rig::{Example, Rig, cosine, has_bf16};

macro_rules! cases {
    ($($name:ident),*) => {$(
        mod $name {
            fn case() -> super::Case {
                super::Case::open(&stringify!($name).replace('_', "-"))
            }

            #[test]
            fn library() {
                case().check_library();
            }

            #[test]
            fn training_command() {
                case().check_training_command();
            }

            #[test]
            fn bf16_direction() {
                case().check_bf16();
            }
        }
    )*};
}

cases!(
    classifier,
    csp_mish,
    depthwise,
    new_coords,
    no_bn,
    region,
    region_early,
    reorg,
    subdivisions,
    yolo_ciou,
    yolo_mse
);

struct Case {
    folder: PathBuf,
    config: Config,
    expected: Value,
    before: Loaded,
    after: Weights,
}

fn number(value: &Value) -> f32 {
    value.as_f64().unwrap() as f32
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[track_caller]
fn assert_within(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what}[{at}] is {found}, not {expected}");
    }
}

#[track_caller]
fn assert_cost(found: f32, expected: &Value, what: &str) {
    assert_within(&[found], &[number(expected)], 1e-4 * number(expected), what);
}

impl Case {
    fn open(name: &str) -> Self {
        let folder = repository("tests/golden").join(name);
        let config = Config::load(&folder.join("net.cfg"), &[]).unwrap();
        let expected = fs::read(folder.join("expected.json")).unwrap();
        let [before, after] = ["before.weights", "after.weights"]
            .map(|file| darknet::read(&folder.join(file), &config, 0).unwrap());
        let expected = serde_json::from_slice(&expected).unwrap();
        Self { folder, config, expected, before, after: after.weights }
    }

    fn text(&self, file: impl AsRef<Path>) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap()
    }

    fn floats(&self, file: &Value) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&fs::read(self.folder.join(file.as_str().unwrap())).unwrap())
    }

    fn example(&self, path: &str) -> Example {
        let truth = |line: &str| {
            let fields: Vec<f32> = line.split(' ').map(|field| field.parse().unwrap()).collect();
            let [class, x, y, w, h] = fields.try_into().unwrap();
            Truth { x, y, w, h, class: class as u32 }
        };
        let truths = if self.config.is_classifier() {
            let class = self.text("x.names").lines().position(|name| path.contains(name));
            vec![Truth { class: class.unwrap() as u32, ..Truth::default() }]
        } else {
            self.text(Path::new(path).with_extension("txt")).lines().map(truth).collect()
        };
        Example::read(&self.folder.join(path), truths)
    }

    /// Calls `check` with each array's name, its change in `trained`, and its change in Darknet.
    fn each_change(&self, trained: &Weights, mut check: impl FnMut(&str, &[f32], &[f32])) {
        for (layer, before) in self.before.weights.layers.iter().enumerate() {
            for (array, name) in LayerWeights::NAMES.iter().enumerate() {
                let [ours, theirs] = [trained, &self.after].map(|after| -> Vec<f32> {
                    let pairs =
                        after.layers[layer].arrays()[array].iter().zip(before.arrays()[array]);
                    pairs.map(|(after, before)| after - before).collect()
                });
                if !theirs.is_empty() {
                    check(&format!("the change in layer {layer}'s {name}"), &ours, &theirs);
                }
            }
        }
    }

    fn check_update(&self, trained: &Weights) {
        self.each_change(trained, |what, ours, theirs| {
            let largest = theirs.iter().fold(0.0, |largest, change| change.abs().max(largest));
            assert_within(ours, theirs, 1e-3 * largest, what);
        });
    }

    fn check_library(&self) {
        let mut rig = Rig::new(&self.config, Precision::F32, &self.before.weights);
        let examples: Vec<_> =
            self.text("all.list").lines().map(|path| self.example(path)).collect();
        let (heads, size) = (list(&self.expected["heads"]), rig.learner.batch.size);
        let share = |file: &Value, part: usize| {
            let all = self.floats(file);
            all.chunks(all.len() / examples.len() * size).nth(part).unwrap().to_vec()
        };
        for (part, examples) in examples.chunks(size).enumerate() {
            for (output, head) in rig.infer(&self.before.weights, examples).iter().zip(heads) {
                assert_within(output, &share(&head["output_file"], part), 1e-4, "the output");
            }
        }

        for (done, expected) in (0..).zip(list(&self.expected["steps"])) {
            let (step, seen) = (expected["iteration"].as_u64().unwrap(), self.before.seen);
            let seen = seen + done * examples.len() as u64;
            let clocks = schedule::clocks(&self.config.train, size, 0, step, seen);
            for (part, examples) in examples.chunks(size).enumerate() {
                let clock = Clock { accumulate: u32::from(part > 0), ..clocks[part] };
                for (index, state) in rig.pass(examples, &clock).iter().enumerate() {
                    let head = &expected["heads"][index];
                    if done == 0 {
                        let delta = share(&heads[index]["delta_file"], part);
                        assert_within(&state.delta, &delta, 1e-4, "δ");
                    }
                    let cost = rig.cost(rig.learner.heads[index].layer, &state.input, &clock);
                    assert_cost(cost, &head["cost_per_subdivision"][part], "the cost");
                }
            }
            rig.learner.update.run(&clocks[0]).unwrap();
            let ring: Vec<Record> =
                rig.target.device.queue().read(&rig.learner.ring, 0, RING_LEN).unwrap();
            assert_cost(
                ring[step as usize % RING_LEN].loss[0],
                &expected["printed_loss"],
                "the loss",
            );
        }
        self.check_update(&rig.download(Arena::Values));
    }

    /// The exported weights and the logged losses, after two steps from the command line.
    fn train(&self, precision: &str) -> (Loaded, Vec<f32>) {
        let out = tempfile::tempdir().unwrap();
        let (run, file) = (out.path().join("run"), out.path().join("trained.weights"));
        let words = format!(
            "train net.cfg --data x.data --resume before.weights --stop-after 2 \
             --set train.shuffle=false --set augment.enabled=false \
             --set kernels.precision={precision} --out"
        );
        trainer(&self.folder, &words).arg(&run).succeeds();
        trainer(&self.folder, "export").arg(&run).arg("--to").arg(&file).succeeds();
        let metrics = fs::read_to_string(run.join("metrics.csv")).unwrap();
        let loss = |row: &str| row.split(',').nth(1).unwrap().parse().unwrap();
        (
            darknet::read(&file, &self.config, 0).unwrap(),
            metrics.lines().skip(1).map(loss).collect(),
        )
    }

    fn check_training_command(&self) {
        let (trained, losses) = self.train("f32");
        assert_eq!(
            (trained.seen, losses.len()),
            (self.expected["seen_after"].as_u64().unwrap(), 2)
        );
        for (loss, step) in losses.into_iter().zip(list(&self.expected["steps"])) {
            assert_cost(loss, &step["printed_loss"], "the loss");
        }
        self.check_update(&trained.weights);
    }

    /// Only `new-coords` and `no-bn` are held to a cosine of 0.98 in each array. The other nine
    /// cases miss that or barely meet it, and are held to a weaker bar: 0.95 over the whole update.
    ///
    /// These networks are so small that one flipped pool contest or leaky input turns an array's
    /// update. Rounding just the weights to bf16, with f32 arithmetic, takes some array's cosine
    /// under 0.98 in six of the cases, and down to 0.61.
    fn check_bf16(&self) {
        if !has_bf16() {
            return;
        }
        let is_steady = ["new-coords", "no-bn"].iter().any(|name| self.folder.ends_with(name));
        let (mut all_ours, mut all_theirs, mut least) = (Vec::new(), Vec::new(), 1.0_f64);
        self.each_change(&self.train("bf16").0.weights, |what, ours, theirs| {
            let cosine = cosine(ours, theirs);
            assert!(cosine >= 0.98 || !is_steady, "{what} has a cosine of {cosine}");
            least = least.min(cosine);
            if !what.contains("rolling") {
                all_ours.extend(ours);
                all_theirs.extend(theirs);
            }
        });
        let whole = cosine(&all_ours, &all_theirs);
        println!("cosines: {whole:.4} over the whole update, {least:.4} in the worst array");
        assert!(whole >= 0.95, "the whole update has a cosine of {whole}");
    }
}
