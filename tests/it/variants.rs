//! Swapping, comparing, tuning and verifying kernel variants.

use std::fs;
use std::process::Command;

use serde_json::Value;
use trainer::config::{Kernels, Precision};
use trainer::opencl::test_device;
use trainer::ops::{Target, Variant, batchnorm, conv, reduce, stem};

use crate::common::{Folder, Run, list, repository, trainer};

/// A network with few operations, so that few programs are built.
const SMALL: &str = r#"
[net]
width = 8
height = 8
[train]
batch = 2
[kernels]
precision = "f32"
[[layers]]
type = "conv"
size = 1
[[layers]]
type = "region"
anchors = [[1, 1]]
"#;

/// Runs in a folder that holds `small.toml` and a cache of its own.
fn small(folder: &Folder, words: &str) -> Command {
    folder.write("small.toml", SMALL);
    let mut command = folder.run(words);
    command.env("TRAINER_CACHE", folder.path("cache"));
    command
}

fn names<P, F>(table: &[Variant<P, F>]) -> Vec<&'static str> {
    table.iter().map(|variant| variant.name).collect()
}

#[test]
fn every_variant_trains_the_toy_detector_to_the_same_losses() {
    let kernels = Kernels { precision: Some(Precision::F32), ..Kernels::default() };
    let target = Target::new(&test_device(), &kernels).unwrap();
    let runs_here = conv::VARIANTS.iter().filter(|variant| (variant.runs_on)(&target).is_ok());
    let mut convolutions: Vec<_> = runs_here.map(|variant| variant.name).collect();
    // These find no work in this network.
    convolutions.retain(|name| !["depthwise", "grouped", "neuron"].contains(name));
    let (norms, reductions) = (names(batchnorm::VARIANTS), names(reduce::VARIANTS));

    let (folder, mut first) = (Folder::new(), Vec::new());
    for run in 0..convolutions.len().max(reductions.len()) {
        // `fused` comes first, where `auto` gives it a convolution that has the sums.
        let conv = convolutions.get(run.wrapping_sub(1)).unwrap_or(&"auto");
        let (norm, reduction) = (norms[run % norms.len()], reductions[run % reductions.len()]);
        let published =
            if run == 6 { "--set kernels.tuning=filters/4 --set kernels.groups=1" } else { "" };
        let words = format!(
            "train --out {run} --stop-after 10 --set train.batch=4 --set kernels.precision=f32 \
             --set kernels.conv={conv} --set kernels.batchnorm={norm} \
             --set kernels.reduce={reduction} {published}"
        );
        folder.run(&words).arg(repository("cfg/tiny.toml")).succeeds();

        let read = |file| folder.text(format!("{run}/{file}"));
        let (config, metrics) = (read("config.toml"), read("metrics.csv"));
        let record = config.split_once("# The kernels on").unwrap().1;
        let ran =
            [reduction, if run < norms.len() { norm } else { "" }, conv.trim_start_matches("auto")];
        assert!(ran.iter().all(|name| record.contains(name)), "{words}\n{record}");
        let loss = |line: &str| line.split(',').nth(1).unwrap().parse::<f64>().unwrap();
        let losses: Vec<_> = metrics.lines().skip(1).map(loss).collect();
        assert_eq!(losses.len(), 10);
        if run == 0 {
            first = losses.clone();
        }
        let close =
            losses.iter().zip(&first).all(|(loss, first)| (loss / first - 1.0).abs() < 1e-3);
        assert!(close, "{words}\n{losses:?}\n{first:?}");
    }
}

#[test]
fn a_variant_that_is_misspelt_or_cannot_run_is_an_error() {
    let bench = |set: &str| trainer(".", &format!("bench cfg/tiny.toml --batch 1 --set {set}"));
    bench("kernels.batchnorm=welfrod").fails_with("did you mean `welford`?");
    bench("kernels.reduce=three").fails_with("serial, tree, vector");
    bench("kernels.portable=true --set kernels.conv=tensor").fails_with("cannot run on");
}

#[test]
fn bench_times_steps_launches_and_variants() {
    let folder = Folder::new();
    let bench = |words| small(&folder, &format!("bench small.toml --time 1 {words}"));
    let result =
        bench("--json --layers --batch 3").succeeds().logs("before their first use").json();
    for key in ["ms_per_step", "images_per_s", "peak_mib", "first_step_s", "loss"] {
        assert!(result[key].as_f64().unwrap() > 0.0, "{key}");
    }
    assert_eq!(result["batch"], 3);
    assert_eq!(list(&result["layers"]).last().unwrap()["kernel"], "update");
    assert!(!bench("--batch 3").succeeds().stderr.contains("first use"), "verdicts are kept");
    let forward = bench("--layers --forward-only --batch 3").succeeds().prints("TFLOP/s");
    assert!(!forward.stdout.contains("backward"));

    bench("--variants --only convv").fails_with("no variant matches `convv`");
    let result = bench("--json --variants").args(["--only", "conv forward"]).succeeds().json();
    let rows = list(&result["variants"]);
    assert!(rows.len() > 1 && rows.iter().filter(|row| row["auto"] == true).count() == 1);
    for row in rows {
        assert!(row["error"].as_f64().unwrap() < 1e-5);
        assert!(row["share_of_peak"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn auto_follows_the_tuning_cache_unless_it_is_damaged_or_stale() {
    let folder = Folder::new();
    let tuned = small(&folder, "tune small.toml --json").succeeds().json();
    let operations = list(&tuned["operations"]);
    assert!(operations.iter().all(|one| one["rejected"] == 0 && one["tried"].as_u64() > Some(1)));

    let uses_naive = || {
        let result = small(&folder, "bench small.toml --time 1 --layers --json").succeeds();
        let is_naive = |launch: &Value| launch["kernel"] == "conv_naive_forward";
        list(&result.json()["layers"]).iter().any(is_naive)
    };
    let path = tuned["cache"].as_str().unwrap();
    let mut cache: toml::Value = toml::from_str(&fs::read_to_string(path).unwrap()).unwrap();
    let forward = &mut cache["content"][operations[0]["operation"].as_str().unwrap()];
    forward["auto"] = forward["naive"].clone();
    let text = toml::to_string(&cache).unwrap();
    fs::write(path, &text).unwrap();
    assert!(uses_naive());
    for spoilt in [text.replace("driver = \"", "driver = \"old "), text.replacen('=', "\0", 1)] {
        fs::write(path, spoilt).unwrap();
        assert!(!uses_naive());
    }
}

#[test]
fn selftest_names_what_passed_and_what_was_skipped() {
    let words = "selftest kahan tensor --set kernels.portable=true";
    let report = trainer(".", words).succeeds().stdout;
    let line = |name| report.lines().find(|line| line.contains(name)).unwrap();
    assert!(line("kahan").ends_with("ok"), "{report}");
    assert!(line("tensor").contains("skipped: it needs"), "{report}");
    trainer(".", "selftest nonesuch").fails_with("no check matches `nonesuch`");
}

#[test]
fn the_manual_explains_every_variant() {
    let page = fs::read_to_string("docs/kernels.md").unwrap();
    let convolutions = [names(conv::VARIANTS), names(conv::fused::VARIANTS), names(stem::VARIANTS)];
    let others = [names(batchnorm::VARIANTS), names(reduce::VARIANTS)];
    for name in [convolutions.concat(), others.concat()].concat() {
        assert!(page.contains(&format!("`{name}`")), "docs/kernels.md lacks `{name}`");
    }
}
