//! What goes wrong is named, and leaves the last checkpoint whole.

use std::fs;

use super::{Job, Project};
use crate::common::Run;

const ENDLESS: &str = "net.toml --out run --set train.steps=100000000 --set train.save_every=5";

#[test]
fn divergence_stops_the_run_and_keeps_the_last_good_checkpoint() {
    let project = Project::new();
    project.train("net.toml --out run --set train.optimizer=sgd --stop-after 5").succeeds();
    let good = project.last("run");
    let output = project.train("--resume run --set train.learning_rate=1e30").exits(1);
    for expected in ["since 7", "output of layer 0 (conv)", "learning rate", "last good checkpoint"]
    {
        assert!(output.stderr.contains(expected), "{}", output.stderr);
    }
    assert_eq!(project.last("run"), good);
    project.train("--resume run").succeeds();
    assert!(project.losses("run").iter().all(|loss| loss.is_finite()));
}

#[test]
fn a_run_that_cannot_start_says_why_and_leaves_no_folder() {
    let project = Project::new();
    for (words, message) in [
        ("net.toml --out net.toml/run", "cannot create net.toml"),
        ("net.toml --data nowhere", "nowhere"),
        ("net.toml --device 99", "no device matches"),
        ("net.toml --set train.steps=0", "no steps"),
        ("net.toml --set kernels.conv=tield", "naive"),
        ("net.toml --device auto,auto --set train.batch=1", "cannot be shared by 2"),
        ("--resume images", "no images"),
        ("--resume nothing", "no run or checkpoint"),
    ] {
        project.train(words).fails_with(message);
        assert_eq!(fs::read_dir(project.path("runs")).into_iter().flatten().count(), 0, "{words}");
    }
}

#[test]
fn weights_from_past_the_schedule_are_not_a_finished_model() {
    let (project, case) = (Project::new(), crate::common::repository("tests/golden/region"));
    let mut command = project.train("--data x.data --set train.steps=100");
    command.arg(case.join("net.cfg")).arg("--resume").arg(case.join("before.weights"));
    command.fails_with("--weights");
}

#[test]
fn an_image_that_vanishes_is_named_and_the_run_resumes() {
    let project = Project::new();
    // More images than are ever on their way to the device at once.
    let mut list = project.text("all.list");
    for copy in 4..400 {
        for kind in ["png", "txt"] {
            let [from, to] = [0, copy].map(|n| project.path(&format!("images/{n}.{kind}")));
            fs::copy(from, to).unwrap();
        }
        list += &format!("\nimages/{copy}.png");
    }
    fs::write(project.path("all.list"), list).unwrap();
    let sets = ["--set", "data.cache_mib=0", "--set", "train.eval_every=0"];
    let mut job = Job::start(project.train(ENDLESS).args(sets));
    job.wait_until(|| project.rows("run") > 10);
    fs::rename(project.path("images/1.png"), project.path("away")).unwrap();
    assert_eq!(job.exit_code(), Some(1));
    assert!(job.log().contains("1.png"), "{}", job.log());
    fs::rename(project.path("away"), project.path("images/1.png")).unwrap();
    let step = project.last("run").state.step as usize;
    project.train("--resume run --stop-after 3").succeeds();
    assert!(step >= 10 && project.rows("run") == step + 3);
}

/// A limit on file size stands in for a full disk.
#[test]
#[cfg(target_os = "linux")]
fn a_failed_save_leaves_the_one_before() {
    use std::process::Command;
    let (project, mut shell) = (Project::new(), Command::new("sh"));
    shell
        .current_dir(&project.0)
        .args(["-c", &format!("trap '' XFSZ; exec \"$0\" train {ENDLESS}")]);
    let mut job = Job::start(shell.arg(crate::common::binary()));
    job.wait_until(|| project.rows("run") > 20);
    Command::new("prlimit")
        .args(["--fsize=20000", "--pid", &job.child.id().to_string()])
        .succeeds();
    assert_eq!(job.exit_code(), Some(1));
    let log = fs::read_to_string(&job.log).unwrap();
    assert!(log.contains("cannot write run/"), "{log}");
    assert!(project.last("run").state.step >= 20);
}

#[test]
fn a_batch_is_subdivided_to_fit_or_refused() {
    let project = Project::new();
    let on_1_gib = |words: &str| {
        let mut command = project.train(&format!("net.toml --device cpu --stop-after 0 {words}"));
        command.env("POCL_MEMORY_LIMIT", "1");
        command
    };
    let mut devices = crate::common::trainer(".", "devices --json");
    let devices = devices.env("POCL_MEMORY_LIMIT", "1").succeeds().json();
    let cpu = devices.as_array().unwrap().iter().find(|device| device["kind"] == "CPU");
    if cpu.is_none_or(|cpu| cpu["memory_mib"] != 1024) {
        return crate::common::skip("it needs PoCL, whose memory can be limited");
    }
    let output = on_1_gib("--out run --set train.batch=65536").succeeds();
    let mini_batch = project.last("run").state.mini_batch;
    assert!((1024..65_536).contains(&mini_batch));
    assert!(output.stderr.contains(&format!("mini-batch {mini_batch}")));
    on_1_gib("--set net.width=8192 --set net.height=8192").fails_with("even one image");
}
