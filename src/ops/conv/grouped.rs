//! Grouped convolution as dense ones on views of the channels.
//!
//! Narrow groups are bundled into one block-diagonal filter bank. That multiplies zeros, but in
//! kernels that are many times faster on a wide problem than on a narrow one.

use super::{Conv, ConvShape, Pass, Planner, Problem, VARIANTS};
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Plan, Slice, Target, Tiling, Variant, padded};
use crate::{args, kernel};

pub const VARIANT: Variant<Problem, Planner> =
    Variant { name: "grouped", runs_on: |_| Ok(()), tilings, preferred: |_, _| true, plan };

/// `groups` is the number in a bundle. Views start at multiples of 8 channels.
fn tilings(target: &Target, &Problem { shape, .. }: &Problem) -> Vec<Tiling> {
    if shape.groups == 1 {
        return Vec::new();
    }
    let sides = [shape.input.channels, shape.filters].map(|side| side / shape.groups);
    let widths = match (target.is_cpu(), target.is_bf16()) {
        (true, _) => [16, 32, 48],
        (_, false) => [32, 64, 16],
        // A bundle should outlast its launch.
        (_, true) => match shape.output_pixels() * shape.taps() {
            ..50_000 => [256, 128, 64],
            50_000..200_000 => [128, 64, 256],
            _ => [64, 128, 256],
        },
    };
    let tiling = |width| {
        let suits = |groups: &usize| {
            groups * sides[0].max(sides[1]) >= width
                && sides.iter().all(|side| (groups * side).is_multiple_of(8))
        };
        [("groups", (1..shape.groups).find(suits).unwrap_or(shape.groups))].into()
    };
    widths.map(tiling).into()
}

fn plan(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    in_bundles(plan, conv, tiling["groups"], |plan, spread| {
        let (mut first_weight, mut first_filter) = (0, 0);
        for mut bundle in bundles(&spread, tiling["groups"]) {
            let weights = bank(&mut bundle).part(first_weight, bundle.shape.weights_len());
            *bank(&mut bundle) = weights;
            match &mut bundle.pass {
                Pass::Forward { bias, moments, .. } => {
                    *bias = bias.map(|bias| bias.part(first_filter, padded(bundle.shape.filters)));
                    *moments = false;
                }
                Pass::InputGradient { upstream, .. } => *upstream = None,
                Pass::WeightGradient { .. } => {}
            }
            plan_dense(plan, &bundle);
            first_weight += weights.len;
            first_filter += bundle.shape.filters;
        }
        None
    })
}

/// The weights that a pass reads, or the gradient that it writes.
fn bank(conv: &mut Conv) -> &mut Slice {
    match &mut conv.pass {
        Pass::WeightGradient { gradient } => gradient,
        _ => &mut conv.weights,
    }
}

/// The shapes and tensors of the dense convolutions, each for up to `bundled` groups.
fn bundles(conv: &Conv, bundled: usize) -> Vec<Conv> {
    let shape = conv.shape;
    let (channels, filters) = (shape.input.channels / shape.groups, shape.filters / shape.groups);
    let bundle = |first: usize| {
        let groups = bundled.min(shape.groups - first);
        let x = conv.x.view(first * channels, groups * channels);
        let y = conv.y.view(first * filters, groups * filters);
        let (input, padded_channels, filters) = (x.shape(), x.padded, y.channels);
        let shape = ConvShape { input, padded_channels, filters, groups: 1, ..shape };
        Conv { shape, x, y, ..*conv }
    };
    (0..shape.groups).step_by(bundled).map(bundle).collect()
}

/// Lets `launch` do `conv` with its [`bank`] laid out as those of its [`bundles`], one after another.
pub fn in_bundles(
    plan: &mut Plan,
    conv: &Conv,
    bundled: usize,
    launch: impl FnOnce(&mut Plan, Conv) -> Option<Moments>,
) -> Option<Moments> {
    let (shape, bundles, mut spread) = (conv.shape, bundles(conv, bundled), *conv);
    let (last, width) = (bundles.len() - 1, bundles[0].x.padded);
    // The kernel's `Bundles`.
    let [channels, filters] = [shape.input.channels, shape.filters].map(|all| all / shape.groups);
    let own = [shape.taps(), channels, filters, bundled, shape.filters, shape.padded_filters()];
    let layout = Arg::joined(own.into_iter().chain([width, last, bundles[last].x.padded]));

    let len = bundles.iter().map(|bundle| bundle.shape.weights_len()).sum();
    let dense = plan.scratch(len, bank(&mut spread).element_bytes);
    let own = std::mem::replace(bank(&mut spread), dense);
    let value = if own.element_bytes == size_of::<u16>() { "ushort" } else { "uint" };
    let source = kernel!("conv/grouped.cl").define("VALUE", value);
    if matches!(conv.pass, Pass::WeightGradient { .. }) {
        plan.adding(false, |plan| launch(plan, spread));
        let (grid, args) = (plan.items(own.len), args![dense, own, layout, Arg::Clock]);
        plan.launch(&source, "conv_grouped_collect", grid, args);
        return None;
    }
    let grid = plan.items(shape.padded_filters() * shape.taps() * width);
    plan.launch(&source, "conv_grouped_spread", grid, args![own, dense, layout]);
    launch(plan, spread)
}

/// Plans a bundle with the variant that `[kernels]` names, or else `auto`'s. The plan's record
/// keeps to the layer's own choice.
fn plan_dense(plan: &mut Plan, bundle: &Conv) {
    let pick = |name| plan.target.pick("conv", VARIANTS, [None, name], &bundle.problem());
    let chosen = pick(plan.target.kernels.layers.conv.clone()).or_else(|_| pick(None));
    let (variant, tiling) = chosen.unwrap_or((&super::naive::VARIANT, Tiling::default()));
    (variant.plan)(plan, bundle, &tiling);
}
