use super::*;
use crate::config::Precision;
use crate::verify::tests::target;
use crate::verify::{Rig, StemCase, Trials, suite};

/// Each variant that runs here, with a target in its precision.
fn variants() -> Vec<(&'static str, Target)> {
    let runnable = |variant: &Variant<_, _>| {
        let mut targets = [Precision::F32, Precision::Bf16].map(target).into_iter();
        let found = targets.find(|target| (variant.runs_on)(target).is_ok());
        if found.is_none() {
            eprintln!("SKIPPED: {} does not run here", variant.name);
        }
        Some((variant.name, found?))
    };
    VARIANTS.iter().filter_map(runnable).collect()
}

#[test]
fn every_variant_matches_float64() {
    for (name, target) in variants() {
        // Each shape of cell in training, and one layer in inference. The self-test has the rest.
        for case in &[0, 1, 3, 6].map(|at| suite::stems()[at]) {
            assert_eq!(Trials::default().check(&target, case, name).unwrap(), 1, "{name}");
        }
    }
}

#[test]
fn faint_images_keep_their_variance() {
    let case = StemCase { faint: true, ..StemCase::new([2, 96, 96, 3], 16, 1, true) };
    for (name, target) in variants() {
        assert_eq!(Trials::default().check(&target, &case, name).unwrap(), 1, "{name}");
    }
}

#[test]
fn no_launch_moves_as_much_as_the_convolutions_output() {
    let case = StemCase::new([8, 416, 416, 3], 16, 1, true);
    let rig = Rig::staged(&target(Precision::F32), &case).unwrap();
    let z_bytes = 4 * 16 * case.problem.shape.output_pixels() as u64;
    assert!(rig.plan.launches().all(|launch| launch.bytes < z_bytes));
}

#[test]
fn a_named_kernel_or_an_odd_shape_keeps_the_layer_unfused() {
    let is_wanted = |conv: Option<&str>, batchnorm: Option<&str>, width| {
        let mut plan = Plan::new(&target(Precision::F32));
        plan.layer_kernels.conv = conv.map(String::from);
        plan.target.kernels.layers.batchnorm = batchnorm.map(String::from);
        StemCase::new([1, width, 8, 3], 16, 1, false).problem.is_wanted(&plan)
    };
    assert!(is_wanted(None, None, 8) && is_wanted(Some("tiled"), Some("fused"), 8));
    assert!(!is_wanted(Some("naive"), None, 8) && !is_wanted(Some("tiled/direct"), None, 8));
    assert!(!is_wanted(None, Some("fast"), 8) && !is_wanted(None, None, 9));
}
