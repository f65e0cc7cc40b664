//! Dense `f32` convolution as matrix products, which a family of kernels then multiplies.

use bytemuck::{Pod, Zeroable};

use super::{Conv, ConvShape, Direction, Pass, Problem, in_parts};
use crate::config::{Activation, Shape};
use crate::ops::batchnorm::Moments;
use crate::ops::{Arg, Launch, Plan, Slice, Target, Tensor, Tiling};
use crate::{args, kernel};

/// The left matrix of a product. `kernels/conv/gather.cl` explains the fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Gather {
    batch: u32,
    grid: [u32; 2],
    from_size: [u32; 2],
    from_first: [i32; 2],
    from_step: u32,
    tap_step: u32,
    taps: [u32; 2],
    from_channels: u32,
    from_padded: u32,
    to_size: [u32; 2],
    to_first: [u32; 2],
    to_step: u32,
    to_channels: u32,
    to_padded: u32,
}

impl Gather {
    /// From the input to the output.
    pub fn forward(shape: &ConvShape) -> Self {
        let (input, output) = (shape.input, shape.output());
        let grid = [output.height as u32, output.width as u32];
        Self {
            batch: shape.batch as u32,
            grid,
            from_size: [input.height as u32, input.width as u32],
            from_first: [-(shape.padding as i32); 2],
            from_step: shape.stride as u32,
            tap_step: shape.dilation as u32,
            taps: [shape.size as u32; 2],
            from_channels: input.channels as u32,
            from_padded: shape.padded_channels as u32,
            to_size: grid,
            to_first: [0; 2],
            to_step: 1,
            to_channels: shape.filters as u32,
            to_padded: shape.padded_filters() as u32,
        }
    }

    /// A plain matrix of `cells` rows and `depth` columns, times `width` columns, a multiple of 8.
    pub fn matrix(cells: usize, depth: usize, width: usize) -> Self {
        let input = Shape { width: cells, height: 1, channels: depth };
        Self::forward(&ConvShape::pointwise(1, input, depth, width))
    }

    /// The rows of the matrix.
    pub fn cells(&self) -> usize {
        self.batch as usize * self.grid[0] as usize * self.grid[1] as usize
    }

    /// The columns of the matrix.
    pub fn depth(&self) -> usize {
        (self.taps[0] * self.taps[1] * self.from_padded) as usize
    }

    /// The columns of the product.
    pub fn width(&self) -> usize {
        self.to_padded as usize
    }

    /// Whether cell `i` reads pixel `i` alone, and stands for pixel `i`.
    pub fn is_matrix(&self) -> bool {
        (self.taps, self.from_first, self.from_step, self.to_step) == ([1; 2], [0; 2], 1, 1)
            && self.grid == self.from_size
    }

    pub fn flops(&self) -> u64 {
        let depth = self.taps[0] * self.taps[1] * self.from_channels;
        2 * self.cells() as u64 * u64::from(depth) * u64::from(self.to_channels)
    }
}

impl From<Gather> for Arg {
    fn from(gather: Gather) -> Self {
        Self::value(gather)
    }
}

/// One dense product of a pass, and which of the convolution's taps it uses.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub gather: Gather,
    first_tap: usize,
    /// The steps through the convolution's taps, down and across.
    tap_steps: [i32; 2],
}

impl Phase {
    /// The products of a pass. An input gradient has one for each remainder of the input's row and
    /// column by the stride, as those decide which taps reach a pixel.
    pub fn all(Problem { direction, shape, .. }: &Problem) -> Vec<Self> {
        let (forward, size) = (Gather::forward(shape), shape.size as i32);
        if *direction != Direction::InputGradient {
            return vec![Self { gather: forward, first_tap: 0, tap_steps: [size, 1] }];
        }
        let ConvShape { stride, padding, dilation, .. } = *shape;
        let period = (1..stride).find(|n| (n * dilation).is_multiple_of(stride)).unwrap_or(stride);
        // Along one axis: the number of taps, the last of them, and the output that it reaches.
        let along = |first: u32| {
            let distance = |tap| (first as usize + padding) as i32 - (tap * dilation) as i32;
            let taps = (0..shape.size).filter(|&tap| distance(tap) % stride as i32 == 0);
            let last = taps.clone().next_back().unwrap_or(0);
            (taps.count() as u32, last, distance(last) / stride as i32)
        };
        let [rows, columns] = forward.from_size.map(|size| 0..size.min(stride as u32));
        let firsts = rows.flat_map(|row| columns.clone().map(move |column| [row, column]));
        let phase = |to_first: [u32; 2]| {
            let [down, across] = to_first.map(along);
            let gather = Gather {
                batch: forward.batch,
                grid: [0, 1].map(|i| (forward.from_size[i] - to_first[i]).div_ceil(stride as u32)),
                from_size: forward.to_size,
                from_first: [down.2, across.2],
                from_step: 1,
                tap_step: (period * dilation / stride) as u32,
                taps: [down.0, across.0],
                from_channels: forward.to_channels,
                from_padded: forward.to_padded,
                to_size: forward.from_size,
                to_first,
                to_step: stride as u32,
                to_channels: forward.from_channels,
                to_padded: forward.from_padded,
            };
            let back = -(period as i32);
            Self {
                gather,
                first_tap: down.1 * shape.size + across.1,
                tap_steps: [back * size, back],
            }
        };
        firsts.map(phase).collect()
    }

    /// Copies this phase's weights into `panels`.
    pub fn pack(&self, plan: &mut Plan, conv: &Conv, panels: Panels) -> Slice {
        let (Self { gather, first_tap, tap_steps: [down, across] }, packed) =
            (*self, plan.floats(panels.len()));
        let mut args = args![conv.weights, packed, gather, conv.is_forward(), conv.shape.taps()];
        args.extend(args![first_tap, down, across, panels.count, panels.depth, panels.width]);
        let source = kernel!("conv/gather.cl", "conv/pack.cl");
        plan.launch(&source, "conv_pack", plan.items(panels.len() / 16), args);
        packed
    }
}

/// The layout of a right matrix: `[count][depth][width]`, padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub count: usize,
    pub depth: usize,
    pub width: usize,
}

impl Panels {
    /// Panels of `width` columns, whose rows are a multiple of `step`. Both are multiples of four.
    pub fn new(gather: &Gather, width: usize, step: usize) -> Self {
        let depth = gather.depth().max(1).next_multiple_of(step);
        Self { count: gather.width().div_ceil(width), depth, width }
    }

    pub fn len(&self) -> usize {
        self.count * self.depth * self.width
    }

    /// Values from the panels of one plane to those of the next.
    pub fn plane_step(&self) -> usize {
        staggered(self.len())
    }
}

/// A step of at least `len` values that puts the same place of each plane in another cache set.
pub fn staggered(len: usize) -> usize {
    len.next_multiple_of(64) + 32
}

/// The two tensors of a product, or of `planes` products of one shape.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    pub gather: Gather,
    pub from: Tensor,
    pub to: Tensor,
    pub planes: usize,
    /// Values from one plane to the next.
    pub from_plane: usize,
    pub to_plane: usize,
}

impl Operands {
    fn single(gather: Gather, from: Tensor, to: Tensor) -> Self {
        Self { gather, from, to, planes: 1, from_plane: 0, to_plane: 0 }
    }

    /// Gives the launch of these products the arithmetic and traffic of every plane.
    pub fn count(&self, launch: &mut Launch) {
        launch.flops = self.planes as u64 * self.gather.flops();
        let tensors = self.from.pixels() * self.from.padded + self.to.pixels() * self.to.padded;
        launch.bytes += ((self.planes - 1) * tensors * size_of::<f32>()) as u64;
    }
}

/// What happens to a product on its way to memory.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub bias: Option<Slice>,
    pub activation: Activation,
    pub accumulate: bool,
    pub moments: bool,
}

impl Epilogue {
    pub const NONE: Self =
        Self { bias: None, activation: Activation::Linear, accumulate: false, moments: false };

    /// The kernel arguments, and the moments of `to` in `parts` parts if they are wanted.
    /// `unused` stands in for a slice that is absent.
    pub fn args(&self, plan: &mut Plan, to: Tensor, parts: usize, unused: Slice) -> Output {
        let Self { bias, accumulate, .. } = *self;
        let moments = self.moments.then(|| Moments::new(plan, to, parts));
        let [biases, values] =
            [bias, moments.map(|it| it.values)].map(|slice| slice.unwrap_or(unused.part(0, 0)));
        (args![biases, bias.is_some(), accumulate, values, self.moments], moments)
    }
}

/// Some arguments of a kernel, and the moments that it then writes.
pub type Output = (Vec<Arg>, Option<Moments>);

/// Writes `to` as the gathered `from` times `packed`, which holds the panels of each plane.
pub struct Product {
    pub operands: Operands,
    pub packed: Slice,
    pub epilogue: Epilogue,
}

impl Product {
    /// The arguments that every product kernel starts with.
    pub fn args(&self, plan: &mut Plan, panels: Panels, parts: usize) -> Output {
        let Operands { gather, from, to, from_plane, to_plane, .. } = self.operands;
        let args = args![from, self.packed, to, gather, from_plane, panels.plane_step(), to_plane];
        let (rest, moments) = self.epilogue.args(plan, to, parts, self.packed);
        ([args, rest].concat(), moments)
    }
}

/// Writes `out[parts][planes][width][depth]` as `to`, transposed, times the gathered `from`.
pub struct Correlation {
    pub operands: Operands,
    pub out: Slice,
    pub parts: usize,
    pub update: Update,
}

impl Correlation {
    /// The arguments that every correlation kernel starts with.
    pub fn args(&self) -> Vec<Arg> {
        let Operands { gather, from, to, from_plane, to_plane, .. } = self.operands;
        args![from, to, self.out, gather, from_plane, to_plane, self.update as u32, Arg::Clock]
    }
}

/// A pass, in the terms of its products.
pub enum Job {
    Product { from: Tensor, to: Tensor, epilogue: Epilogue },
    Correlation { gradient: Slice },
}

impl From<&Conv> for Job {
    fn from(&Conv { x, y, pass, .. }: &Conv) -> Self {
        match pass {
            Pass::Forward { bias, activation, moments } => {
                let epilogue = Epilogue { bias, activation, moments, accumulate: false };
                Self::Product { from: x, to: y, epilogue }
            }
            Pass::InputGradient { accumulate, .. } => Self::Product {
                from: y,
                to: x,
                epilogue: Epilogue { accumulate, ..Epilogue::NONE },
            },
            Pass::WeightGradient { gradient } => Self::Correlation { gradient },
        }
    }
}

/// How a correlation treats what its output holds. Mirrors `adds` in `kernels/conv/gather.cl`.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    Overwrite,
    Add,
    AsTheClockSays,
}

/// A family's matrix kernels.
pub trait Multiplier {
    fn new(target: &Target, tiling: &Tiling) -> Self;

    /// The layout that [`Self::multiply`] wants for its right matrix.
    fn panels(&self, gather: &Gather) -> Panels;

    fn multiply(&self, plan: &mut Plan, product: &Product) -> Option<Moments>;

    /// Into how many parts [`Self::correlate`] should split its sum over cells.
    fn parts(&self, gather: &Gather, planes: usize) -> usize;

    fn correlate(&self, plan: &mut Plan, correlation: &Correlation);
}

pub fn needs_f32(target: &Target) -> Result<(), &'static str> {
    if target.is_bf16() { Err("needs kernels.precision = \"f32\"") } else { Ok(()) }
}

/// Whether a [`Multiplier`] can do this problem. They write whole groups of 8 channels.
pub fn is_dense(Problem { direction, shape, .. }: &Problem) -> bool {
    shape.groups == 1 && (*direction != Direction::InputGradient || shape.padded_channels >= 8)
}

/// Plans a pass as implicit matrix products, with no copy of the gathered matrix.
pub fn direct<M: Multiplier>(plan: &mut Plan, conv: &Conv, tiling: &Tiling) -> Option<Moments> {
    let multiplier = M::new(&plan.target, tiling);
    match Job::from(conv) {
        Job::Product { from, to, epilogue } => {
            let mut moments = None;
            for phase in Phase::all(&conv.problem()) {
                let packed = phase.pack(plan, conv, multiplier.panels(&phase.gather));
                let operands = Operands::single(phase.gather, from, to);
                moments = multiplier.multiply(plan, &Product { operands, packed, epilogue });
            }
            moments
        }
        Job::Correlation { gradient } => {
            let operands = Operands::single(Gather::forward(&conv.shape), conv.x, conv.y);
            let parts = multiplier.parts(&operands.gather, 1);
            let update = if parts == 1 { Update::AsTheClockSays } else { Update::Overwrite };
            in_parts(plan, parts, gradient, |plan, out| {
                multiplier.correlate(plan, &Correlation { operands, out, parts, update });
            });
            None
        }
    }
}
