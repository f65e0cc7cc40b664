//! `trainer train`

mod devices;
mod failures;
mod resume;

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use trainer::config::Precision;
use trainer::format::{BEST, Checkpoint, LAST, Weights};

use crate::common::{Folder, Run};

const ENDLESS: &str = "net.toml --out run --set train.steps=100000000 --set train.save_every=5";

/// A golden case's four images, with `net.toml`.
fn project() -> Folder {
    let project = Folder::golden("region");
    let config = format!("{}\n[data]\npath = \"x.data\"\n", include_str!("net.toml"));
    project.write("net.toml", config);
    project
}

impl Folder {
    fn train(&self, words: &str) -> Command {
        self.run(&format!("train {words}"))
    }

    fn last(&self, run: &str) -> Checkpoint {
        Checkpoint::load(&self.path(run).join(LAST), &[]).unwrap()
    }

    fn losses(&self, run: &str) -> Vec<f32> {
        let text = self.text(format!("{run}/metrics.csv"));
        text.lines().skip(1).map(|row| row.split(',').nth(1).unwrap().parse().unwrap()).collect()
    }

    /// The steps that a run has recorded so far.
    fn rows(&self, run: &str) -> usize {
        let text = fs::read_to_string(self.path(run).join("metrics.csv")).unwrap_or_default();
        text.lines().count().saturating_sub(1)
    }

    #[track_caller]
    fn assert_same_runs(&self, ours: &str, theirs: &str) {
        for name in ["metrics.csv", LAST, BEST] {
            let bytes = |run| self.read(format!("{run}/{name}"));
            assert!(bytes(ours) == bytes(theirs), "{name} differs");
        }
    }
}

/// A run in the background, which ends with its test.
struct Job {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Job {
    fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let command = command.stdout(Stdio::null()).stderr(log.reopen().unwrap());
        Self { child: command.spawn().unwrap(), log }
    }

    /// The deadline only turns a hang into a failure.
    fn poll(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < Duration::from_secs(300), "it hangs:\n{}", self.log());
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn wait_until(&mut self, condition: impl Fn() -> bool) {
        self.poll(|job| {
            assert!(job.child.try_wait().unwrap().is_none(), "it ended early:\n{}", job.log());
            condition()
        });
    }

    fn exit_code(&mut self) -> Option<i32> {
        self.poll(|job| job.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    /// Asserts the exit code, and a log that holds `text`.
    #[track_caller]
    fn ends(&mut self, code: i32, text: &str) {
        let (found, log) = (self.exit_code(), self.log());
        assert!(found == Some(code) && log.contains(text), "{found:?}:\n{log}");
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[cfg(unix)]
fn signal(name: &str, process: impl std::fmt::Display) {
    Command::new("sh").arg("-c").arg(format!("kill -s {name} {process}")).succeeds();
}

#[test]
fn a_small_network_converges_and_fills_its_folder() {
    let project = project();
    let words = "net.toml --json --set train.steps=400 --set augment.enabled=false";
    let output = project.train(words).args(["--set", "train.eval_every=100"]).succeeds();
    let (result, losses) = (output.json(), project.losses("runs/net"));
    assert_eq!(losses.len(), 400);
    assert!(losses[399] < losses[0] / 5.0, "{losses:?}");
    assert!(result["scores"]["map50"].as_f64().unwrap() > 0.7, "{result}");
    assert!(project.text("runs/net/metrics.csv").starts_with("step,loss,"));
    assert!(project.text("runs/net/loss.svg").contains("map50_95"));
    for name in [BEST].iter().chain(trainer::report::pictures::NAMES) {
        assert!(project.path("runs/net").join(name).exists(), "no {name}");
    }
    let output = output.logs("mini-batch 4").logs("step 400/400").logs("loss (log scale)");
    assert!(!output.stderr.contains(['\x1b', '\r']));
}

#[test]
fn a_seed_or_the_resolved_config_repeats_a_run_in_a_new_folder() {
    let project = project();
    project.train("net.toml").succeeds();
    project.train("net.toml").succeeds();
    project.assert_same_runs("runs/net", "runs/net-2");
    project.train("net.toml --set train.seed=2").succeeds();
    assert_ne!(project.losses("runs/net"), project.losses("runs/net-3"));

    let resolved = project.config("runs/net/config.toml");
    assert_eq!(resolved.kernels.precision, Some(Precision::F32));
    assert!(resolved.kernels.reduce.is_some() && resolved.train.subdivisions == Some(1));
    project.train("runs/net/config.toml --out again").succeeds();
    assert_eq!(project.losses("runs/net"), project.losses("again"));
}

#[test]
fn fine_tuning_starts_at_step_0_and_leaves_frozen_layers() {
    let project = project();
    project.train("net.toml --out first --set train.ema=0 --stop-after 5").succeeds();
    project.train("net.toml --out second --weights first --set train.freeze=1").succeeds();
    let (first, second) = (project.last("first").model, project.last("second").model);
    assert_eq!(second.seen, 40 * 4);
    let same = |at: usize| first.weights.layers[at].weights == second.weights.layers[at].weights;
    assert_eq!([same(0), same(1)], [true, false]);
    project.train("net.toml --set train.freeze=4").fails_with("no layer is left to learn");
    project.run("check net.toml --set train.freeze=4").exits(1).prints("no layer is left to learn");
}

#[test]
fn the_defaults_keep_a_large_region_grid_from_collapsing() {
    let project = project();
    let config = "net = { width = 32, height = 32 }\ntrain = { steps = 50, batch = 4 }\n\
        layers = [{ type = 'conv', filters = 128 }, { type = 'conv' }, \
                  { type = 'region', anchors = [4, 4, 8, 8, 12, 12] }]";
    project.write("wide.toml", config);
    let last_object_loss = |run: &str, more: &str| -> f32 {
        project.train(&format!("wide.toml --data x.data --out {run} {more}")).succeeds();
        let metrics = project.text(format!("{run}/metrics.csv"));
        metrics.lines().last().unwrap().split(',').nth(3).unwrap().parse().unwrap()
    };
    // A collapsed head has no gradient left, and so no loss.
    let darknet = last_object_loss("darknet", "--set layers.-1.initial_objectness=0.5");
    let ours = last_object_loss("ours", "");
    assert!(darknet < 1e-6 && ours > 1e-4, "{darknet} and {ours}");
}

#[test]
fn layers_thaw_at_their_step() {
    let project = project();
    project.train("net.toml --out run --set layers.1.frozen_until=4 --stop-after 3").succeeds();
    let has_learnt = || {
        let model = project.last("run").model;
        let fresh = Weights::random(&model.config.network().unwrap(), model.config.train.seed);
        let layers = model.weights.layers.iter().zip(&fresh.layers);
        let learning = layers.filter(|(layer, _)| !layer.weights.is_empty());
        Vec::from_iter(learning.map(|(layer, fresh)| layer.weights != fresh.weights))
    };
    assert_eq!(has_learnt(), [false, false, true]);
    project.train("--resume run --stop-after 1").succeeds();
    assert_eq!(has_learnt(), [true; 3]);
}

#[test]
fn darknets_average_replaces_the_weights_at_its_step() {
    let project = project();
    let sets = "--set train.steps=2010 --set train.ema_swap=true --set train.eval_every=0";
    project.train(&format!("net.toml --out run {sets} --stop-after 1009")).succeeds();
    let is_average = |last: Checkpoint| Some(last.model.weights) == last.state.average;
    assert!(!is_average(project.last("run")));
    project.train("--resume run --stop-after 1").succeeds();
    assert!(is_average(project.last("run")));
}
