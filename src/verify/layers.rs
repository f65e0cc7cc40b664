//! The layers without weights. Near any input each is a linear map, so one list of links gives both
//! its output and its gradient. Values are in batch, row, column, channel order, without padding.

use anyhow::Result;

use super::array::scramble;
use super::{Case, Expected, Extent, Noise, Rig, activate, notes};
use crate::config::{Activation, MaxPool, Shape};
use crate::ops::dropout::Dropout;
use crate::ops::resample::Resample;
use crate::ops::{Clock, activation, channels, padded, pool, shortcut};

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    MaxPool(MaxPool),
    Resample(Resample),
    /// The `from` term of a shortcut.
    Shortcut,
    Copy {
        from: usize,
        to: usize,
        count: usize,
    },
    Dropout(Dropout, Clock),
    Activation(Activation),
}

/// An output takes `weight` times an input.
pub struct Link {
    pub output: usize,
    pub input: usize,
    pub weight: f64,
}

/// The image, row, column and channel of an index.
pub fn place(Shape { width, height, channels }: Shape, index: usize) -> [usize; 4] {
    let pixel = index / channels;
    [pixel / width / height, pixel / width % height, pixel % width, index % channels]
}

pub fn index(shape: Shape, [image, row, column, channel]: [usize; 4]) -> usize {
    ((image * shape.height + row) * shape.width + column) * shape.channels + channel
}

/// The draw that `dropout.cl` makes for one value.
fn draw(clock: Clock, layer: usize, image: usize, place: usize) -> u32 {
    const ODD: u32 = 0x9e37_79b9;
    let words = [clock.seed, clock.step, layer as u32, clock.first_sample + image as u32];
    let absorb =
        |key: u32, word: u32| scramble(key.wrapping_add(ODD.wrapping_mul(word.wrapping_add(1))));
    scramble(words.into_iter().fold(0, absorb) ^ ODD.wrapping_mul(place as u32))
}

impl Operation {
    /// The derivative of the output, of shape `to`, at the input `x`, of shape `from`.
    pub fn links(self, x: &[f64], from: Shape, to: Shape) -> Vec<Link> {
        let (mut links, area) = (Vec::new(), from.height * from.width);
        for output in 0..x.len() / (area * from.channels) * to.values() as usize {
            let [image, row, column, channel] = place(to, output);
            let at = |row, column, channel| index(from, [image, row, column, channel]);
            let mut link = |input, weight| links.push(Link { output, input, weight });
            match self {
                Self::MaxPool(MaxPool { size, stride, padding }) => {
                    let window = |place: usize, side: usize| {
                        let end = place * stride + size - padding / 2;
                        end.saturating_sub(size)..end.min(side)
                    };
                    let cells = window(row, from.height)
                        .flat_map(|y| window(column, from.width).map(move |x| at(y, x, channel)));
                    let winner =
                        cells.reduce(|best, cell| if x[cell] > x[best] { cell } else { best });
                    link(winner.expect("a window touches the input"), 1.0);
                }
                Self::Resample(Resample::AvgPool) => (0..area).for_each(|p| {
                    link(at(p / from.width, p % from.width, channel), 1.0 / area as f64)
                }),
                Self::Resample(Resample::Upsample { stride, scale }) => {
                    link(at(row / stride, column / stride, channel), scale.into());
                }
                Self::Resample(Resample::Reorg { stride: s }) => {
                    // Darknet's formula, over one image in CHW order.
                    let (flat, planes) =
                        ((channel * to.height + row) * to.width + column, from.channels / (s * s));
                    let (i, j, k) = (flat % from.width, flat % area / from.width, flat / area);
                    let (q, plane) = (k / planes, k % planes);
                    let source =
                        i * s + q % s + from.width * s * (j * s + q / s + from.height * s * plane);
                    link(at(source % area / from.width, source % from.width, source / area), 1.0);
                }
                Self::Shortcut if channel < from.channels => {
                    let (row, column) = (row * from.width, column * from.width);
                    if row % to.width + column % to.width == 0 {
                        link(at(row / to.width, column / to.width, channel), 1.0);
                    }
                }
                Self::Copy { from, to, count } if (to..to + count).contains(&channel) => {
                    link(at(row, column, channel - to + from), 1.0);
                }
                Self::Shortcut | Self::Copy { .. } => {}
                Self::Dropout(Dropout { layer, probability }, clock) => {
                    let place = (row * to.width + column) * padded(to.channels) + channel;
                    let share = f64::from(draw(clock, layer, image, place)) / 2f64.powi(32);
                    if share >= probability.into() {
                        link(output, 1.0 / (1.0 - f64::from(probability)));
                    }
                }
                Self::Activation(activation) => link(output, activate(activation, x[output]).1),
            }
        }
        links
    }
}

/// One operation, forward and then backward.
#[derive(Clone, Copy, Debug)]
struct LayerCase {
    operation: Operation,
    input: Shape,
    output: Shape,
    accumulate: bool,
}

const BATCH: usize = 3;

pub(super) fn cases() -> impl Iterator<Item = impl Case> {
    let pool = |size, stride, padding| Operation::MaxPool(MaxPool { size, stride, padding });
    let upsample = |stride, scale| Operation::Resample(Resample::Upsample { stride, scale });
    let reorg = |stride| Operation::Resample(Resample::Reorg { stride });
    let copy = |from, to, count| Operation::Copy { from, to, count };
    let clock = Clock { seed: 5, step: 9, first_sample: 6, ..Clock::default() };
    let shapes = [
        (pool(2, 2, 1), [10, 6, 20], [5, 3, 20]),
        (pool(2, 2, 1), [7, 5, 3], [4, 3, 3]),
        (pool(2, 1, 1), [5, 7, 24], [5, 7, 24]),
        (pool(3, 2, 2), [9, 8, 9], [5, 4, 9]),
        (pool(2, 3, 0), [10, 7, 8], [3, 2, 8]),
        (pool(5, 2, 8), [6, 3, 5], [5, 4, 5]),
        (pool(13, 1, 12), [15, 4, 11], [15, 4, 11]),
        (Operation::Resample(Resample::AvgPool), [7, 5, 27], [1, 1, 27]),
        (Operation::Resample(Resample::AvgPool), [19, 17, 5], [1, 1, 5]),
        (upsample(2, 1.0), [5, 3, 19], [10, 6, 19]),
        (upsample(3, 0.3), [1, 2, 8], [3, 6, 8]),
        (reorg(2), [6, 10, 12], [3, 5, 48]),
        (reorg(3), [6, 3, 9], [2, 1, 81]),
        (Operation::Shortcut, [5, 7, 21], [5, 7, 21]),
        (Operation::Shortcut, [6, 4, 5], [3, 2, 19]),
        (Operation::Shortcut, [3, 2, 23], [6, 4, 12]),
        (copy(8, 16, 21), [5, 3, 29], [5, 3, 37]),
        (copy(3, 5, 18), [4, 3, 25], [4, 3, 30]),
        (copy(1, 8, 11), [1, 1, 13], [1, 1, 19]),
        (Operation::Dropout(Dropout { layer: 4, probability: 0.3 }, clock), [7, 3, 13], [7, 3, 13]),
        (Operation::Activation(Activation::Logistic), [3, 5, 11], [3, 5, 11]),
        (Operation::Activation(Activation::Swish), [2, 3, 16], [2, 3, 16]),
    ];
    let shape = |[width, height, channels]: [usize; 3]| Shape { width, height, channels };
    let both = move |(operation, input, output)| {
        let (input, output) = (shape(input), shape(output));
        [false, true].map(|accumulate| LayerCase { operation, input, output, accumulate })
    };
    let cases = shapes.into_iter().flat_map(both);
    cases.filter(|case| !(case.accumulate && matches!(case.operation, Operation::Activation(_))))
}

impl Case for LayerCase {
    fn name(&self) -> String {
        let name = match self.operation {
            Operation::MaxPool(pool) => &format!("maxpool {}/{}", pool.size, pool.stride),
            Operation::Resample(Resample::AvgPool) => "avgpool",
            Operation::Resample(Resample::Upsample { .. }) => "upsample",
            Operation::Resample(Resample::Reorg { .. }) => "reorg",
            Operation::Shortcut => "shortcut",
            Operation::Copy { .. } => "route",
            Operation::Dropout(..) => "dropout",
            Operation::Activation(activation) => &format!("activation {}", activation.name()),
        };
        format!("{name} {} to {}{}", self.input, self.output, notes([(self.accumulate, "adding")]))
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let ([x, y, dy, dx], accumulate) = ([1, 2, 3, 4].map(|n| rig.stored(n)), self.accumulate);
        // x is coarse, so that a pool's contests have ties.
        let x = Noise { bits: 5, spread: 4.0, ..x };
        let (y, dx) = match self.operation {
            Operation::Dropout(..) => (x, dx.or_poison(accumulate)),
            Operation::Copy { .. } => (y, dx),
            _ => (y.or_poison(false), dx.or_poison(accumulate)),
        };
        let [from, to] = [self.input, self.output].map(|shape| Extent::view(BATCH, shape));
        let (x, dx) = (rig.input("x", from, x).tensor(), rig.output("dx", from, dx).tensor());
        let (dy, y) = (rig.input("dy", to, dy).tensor(), rig.output("y", to, y).tensor());
        if let Operation::Dropout(_, clock) = self.operation {
            rig.clock = clock;
        }
        rig.plain(|plan| {
            match self.operation {
                Operation::MaxPool(window) => {
                    let winners = pool::forward(plan, window, x, y, true).expect("it is training");
                    pool::backward(plan, window, winners, dy, dx, accumulate);
                }
                Operation::Resample(resample) => {
                    resample.forward(plan, x, y);
                    resample.backward(plan, dy, dx, accumulate);
                }
                Operation::Shortcut => {
                    shortcut::forward(plan, dy, x, y); // dy stands in for the other term
                    shortcut::backward(plan, dy, dx, accumulate);
                }
                Operation::Copy { from, to, count } => {
                    channels::copy(plan, (x, from), (y, to), count, false);
                    channels::copy(plan, (dy, to), (dx, from), count, accumulate);
                }
                Operation::Dropout(dropout, _) => {
                    dropout.apply(plan, y, None, y);
                    dropout.apply(plan, dy, accumulate.then_some(dx), dx);
                }
                Operation::Activation(kind) => {
                    activation::forward(plan, kind, x, y);
                    activation::backward(plan, kind, x, dy, dx);
                }
            }
            Ok(())
        })
    }

    fn expected(&self, rig: &Rig, _: usize) -> Vec<Expected> {
        let [x, mut y, dy, mut dx] = ["x", "y", "dy", "dx"].map(|name| rig[name].values());
        let links = self.operation.links(&x, self.input, self.output);
        if let Operation::Copy { .. } = self.operation {
            for link in &links {
                y[link.output] = 0.0;
                dx[link.input] *= f64::from(self.accumulate);
            }
        } else {
            y.fill(0.0);
            dx.iter_mut().filter(|_| !self.accumulate).for_each(|value| *value = 0.0);
        }
        for Link { output, input, weight } in links {
            y[output] += weight * x[input];
            dx[input] += weight * dy[output];
        }
        match self.operation {
            Operation::Shortcut => y.iter_mut().zip(dy).for_each(|(sum, term)| *sum += term),
            Operation::Activation(kind) => y = x.iter().map(|&x| activate(kind, x).0).collect(),
            _ => {}
        }
        let tolerance = rig.tolerances().1;
        vec![
            Expected::whole("y", self.output.channels, y, tolerance),
            Expected::whole("dx", self.input.channels, dx, tolerance),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropout_masks_are_fair_and_unrelated() {
        let (clock, count) = (Clock::default(), 20_000);
        let mask = |clock, layer, image, shift| -> Vec<_> {
            (0..count).map(|place| draw(clock, layer, image, place + shift) < 1 << 31).collect()
        };
        let others = [
            vec![true; count],
            mask(Clock { seed: 1, ..clock }, 0, 0, 0),
            mask(Clock { step: 1, ..clock }, 0, 0, 0),
            mask(clock, 1, 0, 0),
            mask(clock, 0, 1, 0),
            mask(clock, 0, 0, 1),
        ];
        for other in others {
            let alike = mask(clock, 0, 0, 0).into_iter().zip(other).filter(|(a, b)| a == b).count();
            assert!(alike.abs_diff(count / 2) < 283, "{alike} is over four deviations from half");
        }
    }
}
