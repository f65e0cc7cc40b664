//! Layers that only move or average pixels.

use super::walk::{divisor, extent, program};
use super::{Plan, Tensor};
use crate::args;
use crate::config::Shape;

/// The most pixels that one work-item of a GPU should sum.
const LONGEST_SUM: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Resample {
    AvgPool,
    Upsample { stride: usize, scale: f32 },
    Reorg { stride: usize },
}

impl Resample {
    pub fn forward(self, plan: &mut Plan, x: Tensor, y: Tensor) {
        match self {
            Self::AvgPool if x.height * x.width > LONGEST_SUM => {
                let columns = plan.tensor(x.batch, Shape { height: 1, ..x.shape() });
                sum(plan, x, columns, 1.0 / x.height as f32, false);
                sum(plan, columns, y, 1.0 / x.width as f32, false);
            }
            Self::AvgPool => sum(plan, x, y, 1.0 / (x.height * x.width) as f32, false),
            Self::Upsample { scale, .. } => spread(plan, x, y, scale, false),
            Self::Reorg { stride } => permute(plan, x, y, reorg(x, stride), false),
        }
    }

    pub fn backward(self, plan: &mut Plan, dy: Tensor, dx: Tensor, accumulate: bool) {
        match self {
            Self::AvgPool => spread(plan, dy, dx, 1.0 / (dx.height * dx.width) as f32, accumulate),
            Self::Upsample { scale, .. } => sum(plan, dy, dx, scale, accumulate),
            Self::Reorg { stride } => {
                let inverse = reorg(dx, stride).map(|(input, output)| (output, input));
                permute(plan, dy, dx, inverse, accumulate);
            }
        }
    }
}

fn spread(plan: &mut Plan, from: Tensor, to: Tensor, scale: f32, accumulate: bool) {
    let [rows, columns] = [to.height / from.height, to.width / from.width].map(divisor);
    let args = args![from, to, rows, columns, scale, accumulate, extent(from)];
    plan.walk(&program(), "spread_blocks", to, args);
}

fn sum(plan: &mut Plan, from: Tensor, to: Tensor, scale: f32, accumulate: bool) {
    let (rows, columns) = (from.height / to.height, from.width / to.width);
    let args = args![from, to, rows, columns, scale, accumulate, extent(from)];
    plan.walk(&program(), "sum_blocks", to, args);
}

/// Where Darknet's reorg moves each value of `input`, as indices into one image in CHW order.
fn reorg(input: Tensor, stride: usize) -> impl Iterator<Item = (usize, usize)> {
    let Shape { width, height, channels } = input.shape();
    let planes = channels / (stride * stride);
    (0..channels * height * width).map(move |to| {
        let (column, row, channel) = (to % width, to / width % height, to / width / height);
        let (plane, phase) = (channel % planes, channel / planes);
        let line = row * stride + phase / stride + height * stride * plane;
        (column * stride + phase % stride + width * stride * line, to)
    })
}

/// `moves` pairs each index of `from` with one of `to`, in the CHW order of one image.
fn permute(
    plan: &mut Plan,
    from: Tensor,
    to: Tensor,
    moves: impl Iterator<Item = (usize, usize)>,
    accumulate: bool,
) {
    let (from_area, to_area) = (from.height * from.width, to.height * to.width);
    let mut places = vec![-1; to_area * to.padded];
    for (source, target) in moves {
        places[target % to_area * to.padded + target / to_area] =
            (source % from_area * from.stride + source / from_area) as i32;
    }
    let args = args![from, to, plan.constant(&places), accumulate, extent(from)];
    plan.walk(&program(), "permute", to, args);
}
