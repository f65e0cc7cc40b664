//! Several devices train as one does with as many subdivisions.

use super::project;
use crate::common::{Folder, Run};

/// SGD, since Adam turns the rounding of a gradient near zero into a whole step.
const WORDS: &str = "net.toml --set train.optimizer=sgd --set train.steps=12 --device";

/// Each array has moved from where it began as in `theirs`, to a thousandth of the largest move.
#[track_caller]
fn assert_close(project: &Folder, ours: &str, theirs: &str) {
    let (ours, theirs) = (project.last(ours), project.last(theirs));
    assert_eq!((ours.state.step, ours.state.mini_batch), (12, theirs.state.mini_batch));
    let initial = trainer::format::Weights::random(&ours.model.config.network().unwrap(), 1);
    let sets = [&ours.model.weights, &theirs.model.weights, &initial];
    let [ours, theirs, initial] =
        sets.map(|set| set.layers.iter().flat_map(|layer| layer.arrays()));
    let gap =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    for ((ours, theirs), initial) in ours.zip(theirs).zip(initial) {
        assert!(gap(ours, theirs) <= 1e-3 * gap(theirs, initial), "{ours:?}\n{theirs:?}");
    }
}

fn alone(project: &Folder, subdivisions: usize) {
    let words = format!("{WORDS} auto --out alone --set train.subdivisions={subdivisions}");
    project.train(&words).succeeds();
}

#[test]
fn two_devices_match_one_with_two_subdivisions() {
    let project = project();
    alone(&project, 2);
    let mut command = project.train(WORDS);
    let mut list = crate::common::trainer(".", "devices --json");
    let list = list.env("POCL_DEVICES", "pthread pthread").succeeds().json();
    let only_pocl = list.as_array().unwrap().len() == 2 && list[0]["name"] == list[1]["name"];
    // Elsewhere, one device is opened twice.
    command.arg(if only_pocl { "0,1" } else { "auto,auto" }).env("POCL_DEVICES", "pthread pthread");
    command.args(["--out", "pair"]).succeeds();
    assert_close(&project, "pair", "alone");
}

#[test]
fn a_run_resumes_on_any_number_of_devices() {
    let project = project();
    alone(&project, 4);
    let first = "auto,auto --out run --set train.subdivisions=2 --stop-after 4";
    project.train(&format!("{WORDS} {first}")).succeeds();
    project.train("--resume run --device auto,auto,auto --stop-after 4").succeeds();
    project.train("--resume run").succeeds();
    assert_close(&project, "run", "alone");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_launcher_is_refused_without_mpi() {
    let environment = [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2")];
    project().train("net.toml").envs(environment).fails_with("--features mpi");
    crate::common::skip("the tests of MPI ranks need `--features mpi`");
}

#[cfg(all(feature = "mpi", target_os = "linux"))]
mod mpi {
    use std::process::Command;

    use super::super::{ENDLESS, Job, signal};
    use super::*;

    fn mpirun(project: &Folder, ranks: usize, words: &str) -> Command {
        let mut command = Command::new("mpirun");
        command.current_dir(&project.0).args(["-n", &ranks.to_string()]);
        command.arg(crate::common::binary()).arg("train").args(words.split_whitespace());
        // Open MPI's settings for a small machine, over loopback. MPICH needs none.
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,tcp"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ]);
        command
    }

    #[test]
    fn two_and_four_ranks_match_one_device() {
        for ranks in [2, 4] {
            let project = project();
            alone(&project, ranks);
            let output = mpirun(&project, ranks, &format!("{WORDS} auto --json")).succeeds();
            // Some MPI libraries print warnings there too.
            assert_eq!(output.stdout.matches(r#""step":12,"#).count(), 1, "{}", output.stdout);
            assert_close(&project, "runs/net", "alone");
        }
    }

    #[test]
    fn a_dead_rank_ends_the_job_and_it_resumes_with_another_number() {
        let project = project();
        let mut job = Job::start(&mut mpirun(&project, 2, ENDLESS));
        job.wait_until(|| project.rows("run") > 10);
        let (mut process, program) = (job.child.id().to_string(), "trainer\n");
        // MPICH has a proxy between the launcher and the ranks.
        while std::fs::read_to_string(format!("/proc/{process}/comm")).unwrap() != program {
            let children = Command::new("pgrep").args(["-P", &process]).succeeds().stdout;
            process = children.lines().last().unwrap().into();
        }
        signal("KILL", process);
        assert_ne!(job.exit_code(), Some(0));
        let step = project.last("run").state.step as usize;
        mpirun(&project, 3, "--resume run --stop-after 4").succeeds();
        assert!(step >= 10 && project.rows("run") == step + 4);
    }

    #[test]
    fn an_error_on_one_rank_ends_the_job() {
        let project = project();
        let mut job = Job::start(&mut mpirun(&project, 2, "net.toml --out net.toml/run"));
        assert_ne!(job.exit_code(), Some(0));
        assert!(job.log().contains("cannot create net.toml/run"), "{}", job.log());
    }
}
