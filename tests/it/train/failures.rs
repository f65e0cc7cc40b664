//! What goes wrong is named, and leaves the last checkpoint whole.

use std::fs;

use super::{ENDLESS, Job, project};
use crate::common::{Run, list};

#[test]
fn divergence_stops_the_run_and_keeps_the_last_good_checkpoint() {
    let project = project();
    project.train("net.toml --out run --set train.optimizer=sgd --stop-after 5").succeeds();
    let good = project.last("run");
    let output = project.train("--resume run --set train.learning_rate=1e30").exits(1);
    let output = output.logs("since 7").logs("output of layer 0 (conv)");
    output.logs("learning rate").logs("last good checkpoint");
    assert_eq!(project.last("run"), good);
    project.train("--resume run").succeeds();
    assert!(project.losses("run").iter().all(|loss| loss.is_finite()));
}

#[test]
fn a_run_that_cannot_start_says_why_and_leaves_no_folder() {
    let project = project();
    for (words, message) in [
        ("net.toml --out net.toml/run", "cannot create net.toml"),
        ("net.toml --data nowhere", "nowhere"),
        ("net.toml --device 99", "no device matches"),
        ("net.toml --set train.steps=0", "no steps"),
        ("net.toml --set kernels.conv=tield", "naive"),
        ("net.toml --device auto,auto --set train.batch=1", "cannot be shared by 2"),
        ("net.cfg --resume before.weights --data x.data --set train.steps=100", "--weights"),
        ("--resume images", "no images"),
        ("--resume nothing", "no run or checkpoint"),
    ] {
        project.train(words).fails_with(message);
        assert_eq!(fs::read_dir(project.path("runs")).into_iter().flatten().count(), 0, "{words}");
    }
}

#[test]
#[cfg(unix)]
fn an_interrupted_start_does_not_use_up_the_runs_name() {
    let project = project();
    std::process::Command::new("mkfifo").arg(project.path("slow.data")).succeeds();
    let mut job = Job::start(&mut project.train("net.toml --data slow.data"));
    // This opens once the run has begun to read its data, and keeps it waiting.
    let pipe = project.path("slow.data");
    let writer = std::thread::spawn(|| fs::File::create(pipe).unwrap());
    job.wait_until(|| writer.is_finished());
    super::signal("INT", job.child.id());
    assert_eq!(job.exit_code(), None);
    project.train("net.toml --stop-after 1 --json").succeeds().prints(r#""run":"runs/net""#);
}

#[test]
fn an_image_that_vanishes_is_named_and_the_run_resumes() {
    let project = project();
    // More images than are ever on their way to the device at once.
    let mut list = project.text("all.list");
    for copy in 4..400 {
        for kind in ["png", "txt"] {
            project.copy(format!("images/0.{kind}"), format!("images/{copy}.{kind}"));
        }
        list += &format!("\nimages/{copy}.png");
    }
    project.write("all.list", list);
    let sets = ["--set", "data.cache_mib=0", "--set", "train.eval_every=0"];
    let mut job = Job::start(project.train(ENDLESS).args(sets));
    job.wait_until(|| project.rows("run") > 10);
    fs::rename(project.path("images/1.png"), project.path("away")).unwrap();
    job.ends(1, "1.png");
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
    let (project, mut shell) = (project(), Command::new("sh"));
    let script = format!("trap '' XFSZ; exec \"$0\" train {ENDLESS}");
    shell.current_dir(&project.0).args(["-c", &script]);
    let mut job = Job::start(shell.arg(crate::common::binary()));
    job.wait_until(|| project.rows("run") > 20);
    let process = job.child.id().to_string();
    Command::new("prlimit").args(["--fsize=20000", "--pid", &process]).succeeds();
    job.ends(1, "cannot write run/");
    assert!(project.last("run").state.step >= 20);
}

#[test]
fn a_batch_is_subdivided_to_fit_or_refused() {
    let project = project();
    let on_1_gib = |words: &str, code| project.run(words).env("POCL_MEMORY_LIMIT", "1").exits(code);
    let devices = on_1_gib("devices --json", 0).json();
    let cpu = list(&devices).iter().find(|device| device["kind"] == "CPU");
    if cpu.is_none_or(|cpu| cpu["memory_mib"] != 1024) {
        return crate::common::skip("it needs PoCL, whose memory can be limited");
    }
    let train = "train net.toml --device cpu --stop-after 0";
    let output = on_1_gib(&format!("{train} --out run --set train.batch=65536"), 0);
    let mini_batch = project.last("run").state.mini_batch;
    assert!((1024..65_536).contains(&mini_batch));
    output.logs(&format!("mini-batch {mini_batch}"));
    on_1_gib(&format!("{train} --set net.width=8192 --set net.height=8192"), 1)
        .logs("even one image");
}
