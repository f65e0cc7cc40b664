//! A run that is paused, stopped or killed goes on as if nothing had happened.

use std::fs;

use rand::{RngExt, SeedableRng};
use trainer::format::{LAST, PARTIAL};

use super::{Job, project};
use crate::common::{Folder, Run};

#[test]
fn a_paused_run_continues_bit_for_bit() {
    let project = project();
    let sets = "--set train.subdivisions=2 --set augment.multi_scale=1.4 --set train.steps=130";
    project.train(&format!("net.toml {sets} --out whole")).succeeds();
    let paused = project.train(&format!("net.toml {sets} --out run --stop-after 7")).succeeds();
    paused.logs("trainer train --resume run");
    project.train("--resume run --stop-after 13").succeeds();
    assert_eq!(project.last("run").state.step, 20);
    project.train("--resume run --out moved").succeeds();
    project.assert_same_runs("moved", "whole");
    project.train("net.toml --resume run/last.safetensors").succeeds();
    project.assert_same_runs("run", "whole");
}

#[test]
fn a_new_batch_has_a_new_mini_batch_however_it_is_spaced() {
    let project = project();
    project.train("net.toml --out run --stop-after 1").succeeds();
    project.train("--resume run --stop-after 1 --set").arg("train.batch = 8").succeeds();
    assert_eq!(project.last("run").state.mini_batch, 8);
}

#[test]
fn a_finished_run_stays_as_it_is_unless_extended() {
    let project = project();
    project.train("net.toml --out run").succeeds();
    let stamps = || -> Vec<_> {
        let entries = fs::read_dir(project.path("run")).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.path(), entry.metadata().unwrap().modified().unwrap())).collect()
    };
    let before = stamps();
    project.train("--resume run").succeeds().logs("has finished");
    project.train("net.toml --out run").fails_with("--resume run");
    // Any checkpoint but the last starts a branch, in a folder of its own.
    project.train("--resume run/best.safetensors --set train.steps=45").succeeds();
    assert_eq!(project.last("runs/resumed").state.step, 45);
    assert_eq!(stamps(), before);
    project.train("--resume run --set train.steps=45").succeeds();
    assert_eq!(project.rows("run"), 45);
}

#[test]
fn the_best_checkpoint_starts_afresh_when_scores_no_longer_compare() {
    let project = project();
    project.train("net.toml --out run").succeeds();
    let unbeatable = || {
        let mut last = project.last("run");
        last.state.best_score = Some(2.0);
        last.save(&project.path("run").join(LAST)).unwrap();
        project.read("run/best.safetensors")
    };
    let best = unbeatable();
    project.copy("x.data", "same.data");
    project.train("--resume run --set train.steps=45 --data same.data").succeeds();
    assert_eq!(project.read("run/best.safetensors"), best);

    project.write("one.txt", project.text("all.list").lines().next().unwrap());
    project.write("other.data", format!("valid = one.txt\n{}", project.text("x.data")));
    for (number, change) in [(1, "--data other.data"), (2, "--set net.letterbox=true")] {
        let (best, steps) = (unbeatable(), 45 + number);
        project.train(&format!("--resume run --set train.steps={steps} {change}")).succeeds();
        assert_eq!(project.read(format!("run/best.{number}.safetensors")), best);
        assert_eq!(project.read("run/best.safetensors"), project.read("run/last.safetensors"));
    }
}

#[test]
fn an_edit_to_a_runs_config_is_reported_and_kept() {
    let project = project();
    project.train("net.toml --out run --stop-after 1").succeeds();
    project.train("--resume run --stop-after 1 --set train.seed=7").succeeds();
    assert!(!project.path("run/config.1.toml").exists());
    let edited = project.text("run/config.toml").replacen("leaky", "relu", 1);
    project.write("run/config.toml", &edited);
    project.train("--resume run --stop-after 1").succeeds().logs("ignores any edits");
    assert_eq!(project.text("run/config.1.toml"), edited);
}

#[test]
fn a_run_finds_the_data_that_moved_with_it() {
    let (project, elsewhere) = (project(), Folder::new());
    project.train("net.toml --out runs/a --stop-after 1").succeeds();
    fs::rename(project.path(""), elsewhere.path("moved")).unwrap();
    elsewhere.run("eval moved/runs/a").succeeds().logs("is gone");
    elsewhere.train("--resume moved/runs/a --stop-after 1").succeeds();
    elsewhere.run("export moved/runs/a --to a.safetensors").succeeds();
    assert!(!String::from_utf8_lossy(&elsewhere.read("a.safetensors")).contains("way_to_data"));
    fs::rename(elsewhere.path("moved/runs"), elsewhere.path("runs")).unwrap();
    fs::remove_dir_all(elsewhere.path("moved")).unwrap();
    elsewhere.run("eval runs/a").fails_with("give `--data DATA`");
}

#[test]
fn twenty_kills_change_nothing() {
    const WORDS: &str = "net.toml --set train.steps=500 --set train.save_every=2 --out";
    let project = project();
    project.train(WORDS).arg("whole").succeeds();
    let partial_files = || -> Vec<_> {
        let names = fs::read_dir(project.path("run")).unwrap().flatten().map(|e| e.file_name());
        names.filter(|name| name.to_string_lossy().starts_with(PARTIAL)).collect()
    };
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(7);
    let (mut command, mut kills, mut during_saves) = (project.train(WORDS), 0, 0);
    command.arg("run");
    while kills < 20 || during_saves < 3 {
        let moment = project.rows("run") + random.random_range(1..8);
        let mut job = Job::start(&mut command);
        job.wait_until(|| project.rows("run") >= moment);
        if random.random_bool(0.5) {
            job.wait_until(|| !partial_files().is_empty() || project.rows("run") > moment + 8);
        }
        drop(job);
        kills += 1;
        during_saves += usize::from(!partial_files().is_empty());
        let (saved, rows) = (project.last("run").state.step as usize, project.rows("run"));
        assert!((saved..=saved + 2).contains(&rows), "{rows} rows, and a save at {saved}");
        command = project.train("--resume run");
    }
    command.succeeds();
    project.assert_same_runs("run", "whole");
    assert!(partial_files().is_empty());
}

#[test]
#[cfg(unix)]
fn a_signal_saves_and_says_how_to_resume() {
    let project = project();
    let first = "net.toml --set train.steps=100000000 --set train.eval_every=0 --out";
    for (name, words) in [("INT", first), ("TERM", "--resume")] {
        let (before, mut job) =
            (project.rows("my run"), Job::start(project.train(words).arg("my run")));
        job.wait_until(|| project.rows("my run") > before);
        project.train("--resume").arg("my run").fails_with("another run is using my run");
        super::signal(name, job.child.id());
        job.ends(0, "trainer train --resume 'my run'");
        assert_eq!(project.last("my run").state.step, project.rows("my run") as u64);
    }
}

#[test]
fn checkpoints_are_also_saved_by_time() {
    let project = project();
    let sets = "--set train.steps=100000000 --set train.save_every=0 --set train.save_seconds=0.05";
    let mut job = Job::start(&mut project.train(&format!("net.toml --out run {sets}")));
    job.wait_until(|| project.rows("run") > 0 && project.last("run").state.step > 0);
}

/// On a CPU device the process's resident memory includes the device's.
#[test]
#[cfg(target_os = "linux")]
#[ignore = "takes minutes unoptimised; CI runs it on the installed binary"]
fn memory_stays_flat_over_100_000_steps() {
    let project = project();
    let sets = "--set train.steps=1000000 --set train.eval_every=1000 --set train.save_every=1000";
    let mut job = Job::start(&mut project.train(&format!("net.toml --out run {sets}")));
    let status = format!("/proc/{}/status", job.child.id());
    let [early, late] = [10_000, 110_000].map(|step| {
        job.wait_until(|| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            project.rows("run") >= step
        });
        let status = fs::read_to_string(&status).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    });
    println!("{early} KiB at step 10,000 and {late} KiB at step 110,000");
    // 40 bytes a step would show.
    assert!(late < early + 4_000);
}
