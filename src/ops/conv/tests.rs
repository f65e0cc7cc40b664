//! The portable families against float64.

use super::{ConvShape, Direction, winograd};
use crate::config::{Activation, Precision};
use crate::verify::tests::target;
use crate::verify::{ConvCase, Trials, suite};

/// Checks each pass as it is before batch norm, and with a bias, views and adding.
fn check(name: &str, every_tiling: bool, shapes: impl IntoIterator<Item = ConvShape>) {
    let target = target(Precision::F32);
    if name.starts_with("simd") && !target.is_cpu() {
        return eprintln!("SKIPPED: {name} needs a CPU");
    }
    let trials = Trials { every_tiling, effort: 1 << 16, ..Trials::default() };
    for plain in shapes.into_iter().flat_map(suite::passes) {
        let is_forward = plain.problem.direction == Direction::Forward;
        // This activation is not zero at zero, as the padding must be.
        let activation = is_forward.then_some(Activation::Logistic);
        for case in
            [plain, ConvCase { activation, accumulate: !is_forward, strided: true, ..plain }]
        {
            assert!(trials.check(&target, &case, name).unwrap() > 0, "{name} skipped {case:?}");
        }
    }
}

/// Windows that skip pixels, lie wholly in the padding, or give phases with no taps.
fn windows() -> impl Iterator<Item = ConvShape> {
    let windows = [
        (1, 1, 1, 1),
        (1, 3, 0, 1),
        (2, 2, 0, 1),
        (3, 2, 2, 2),
        (4, 3, 4, 2),
        (3, 4, 1, 6),
        (7, 2, 3, 1),
    ];
    windows.into_iter().map(|(size, stride, padding, dilation)| ConvShape {
        padding,
        dilation,
        ..ConvCase::shape([2, 13, 11, 20], 27, size, stride)
    })
}

#[test]
fn simd_takes_any_window() {
    check("simd/direct", true, windows());
}

#[test]
fn simd_takes_any_channels() {
    let sizes =
        [([2, 21, 14, 3], 5), ([7, 1, 1, 136], 100), ([3, 40, 9, 64], 48), ([1, 2, 3, 264], 520)];
    check("simd/direct", true, sizes.map(|(size, filters)| ConvCase::shape(size, filters, 3, 1)));
}

#[test]
fn simd_winograd_takes_sheets_and_chunks() {
    let sizes =
        [([6, 13, 9, 20], 27), ([1, 1, 1, 16], 16), ([7, 5, 2, 32], 80), ([2, 50, 51, 64], 64)];
    let shapes = sizes.map(|(size, filters)| ConvCase::shape(size, filters, 3, 1));
    check("simd/winograd", true, shapes);
    check("simd/winograd-cached", false, [shapes[0]]);
}

/// A CPU compiles these kernels slowly, so it checks their default tilings only.
fn check_tiled(name: &str, shapes: impl IntoIterator<Item = ConvShape>) {
    check(name, !target(Precision::F32).is_cpu(), shapes);
}

#[test]
fn tiled_takes_any_window() {
    check_tiled("tiled/direct", windows());
}

#[test]
fn tiled_winograd_takes_sheets() {
    // The second has enough tiles for a GPU to split its weight gradient many ways.
    let sizes = [[6, 13, 9, 52], [3, 78, 62, 52]];
    check_tiled("tiled/winograd", sizes.map(|size| ConvCase::shape(size, 60, 3, 1)));
}

#[test]
fn tiled_moments_keep_a_small_variance_under_a_large_mean() {
    let forward = ConvCase::new(Direction::Forward, ConvCase::shape([6, 41, 9, 56], 60, 1, 1));
    let case = ConvCase { centre: 1000.0, ..forward };
    assert_eq!(Trials::default().check(&target(Precision::F32), &case, "tiled").unwrap(), 1);
}

#[test]
fn sheets_waste_fewer_tiles_than_single_images() {
    let tiles = |batch, side| winograd::tiles(&ConvCase::shape([batch, side, side, 8], 8, 3, 1));
    assert_eq!([tiles(1, 13), tiles(4, 13), tiles(7, 13), tiles(4, 16)], [16, 49, 100, 64]);
}
