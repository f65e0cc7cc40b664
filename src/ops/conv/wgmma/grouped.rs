//! A grouped convolution in one launch, as a few wide groups that are bundles of its own.

use super::{MOST_STRIDE, cheapest, costed};
use crate::ops::conv::grouped::in_bundles;
use crate::ops::conv::{Conv, ConvShape, Planner, Problem};
use crate::ops::{Target, Tiling, Variant};

pub const VARIANT: Variant<Problem, Planner> = Variant {
    name: "tensor/grouped",
    runs_on: super::runs_on,
    tilings,
    // Plain `grouped` lets the variant that the settings name do the bundles.
    preferred: |target, _| target.kernels.layers.conv.is_none(),
    plan: |plan, conv, tiling| {
        in_bundles(plan, conv, tiling["groups"], |plan, conv| {
            let shape = bundled(conv.shape, tiling["groups"]);
            super::plan(plan, &Conv { shape, ..conv }, tiling)
        })
    },
};

/// The channels of a bundle. Narrower ones load slowly, and wider ones only multiply more zeros.
const NARROWEST: usize = 32;
const WIDEST: usize = 128;

fn bundled(shape: ConvShape, groups: usize) -> ConvShape {
    ConvShape { groups: shape.groups / groups, ..shape }
}

/// `groups` is the number in a bundle. All bundles are alike, and fill whole tiles.
fn tilings(target: &Target, &problem @ Problem { shape, .. }: &Problem) -> Vec<Tiling> {
    let sides = [shape.input.channels, shape.filters].map(|side| side / shape.groups);
    if shape.groups == 1 || sides == [1, 1] || shape.stride > MOST_STRIDE {
        return Vec::new();
    }
    let sizes = (1..=(WIDEST / sides[0].min(sides[1])).max(1)).filter(|&groups| {
        shape.groups.is_multiple_of(groups)
            && sides.iter().all(|side| groups * side % NARROWEST == 0)
    });
    let all = sizes.flat_map(|groups| {
        let costed = costed(target, &Problem { shape: bundled(shape, groups), ..problem });
        costed.into_iter().map(move |(cycles, tiling)| (cycles, tiling.with("groups", groups)))
    });
    cheapest(all.collect())
}
