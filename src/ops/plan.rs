//! A list of launches over buffers that have no memory yet.

use bytemuck::Pod;

use super::aside::{Lane, Postponed};
use super::conv::Chain;
use super::memory::ALIGNMENT;
use super::{BufferId, Chosen, Clock, Slice, Target, Tensor, padded};
use crate::config::{LayerKernels, Shape};
use crate::opencl::{Buffer, Grid, PACKED, Source};

/// A kernel's arguments, from tensors, slices, sizes (`uint`), `i32`, `f32`, `bool` and [`Arg`]s.
#[macro_export]
macro_rules! args {
    ($($arg:expr),* $(,)?) => { vec![$($crate::ops::Arg::from($arg)),*] };
}

/// One argument that is a struct of such values, all with fields of four bytes.
#[macro_export]
macro_rules! fields {
    ($($field:expr),* $(,)?) => { $crate::ops::Arg::joined($crate::args![$($field),*]) };
}

#[derive(Clone, Debug)]
pub enum Arg {
    Tensor(Tensor),
    Slice(Slice),
    /// Memory that the kernel reaches by an address stored earlier, as in a tensor map.
    /// It takes no parameter, and only tells the plan that the memory is in use.
    Indirect(Slice),
    Value(Vec<u8>),
    /// A constant by value, as it is when the plan is bound and earlier launches have run once.
    Contents(Slice),
    /// The [`Clock`] of the replay.
    Clock,
}

impl Arg {
    /// A struct or vector passed by value.
    pub fn value<T: Pod>(value: T) -> Self {
        Self::Value(bytemuck::bytes_of(&value).to_vec())
    }

    /// A struct or vector of values; see [`fields`].
    pub fn joined(fields: impl IntoIterator<Item: Into<Self>>) -> Self {
        let bytes = |field: Self| match field {
            Self::Value(bytes) => bytes,
            _ => panic!("only values can be fields"),
        };
        Self::Value(fields.into_iter().map(Into::into).flat_map(bytes).collect())
    }

    /// The memory that the argument covers.
    pub(super) fn slice(&self, target: &Target) -> Option<Slice> {
        match self {
            Self::Tensor(tensor) => Some(tensor.span(target.precision.bytes())),
            Self::Slice(slice) | Self::Indirect(slice) => Some(*slice),
            Self::Value(_) | Self::Contents(_) | Self::Clock => None,
        }
    }
}

macro_rules! arg_from {
    ($($type:ty => $convert:expr),*) => {
        $(impl From<$type> for Arg {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        })*
    };
}

arg_from!(
    Tensor => Self::Tensor,
    Slice => Self::Slice,
    u32 => Self::value,
    i32 => Self::value,
    f32 => Self::value,
    usize => |size| Self::value(size as u32),
    bool => |flag| Self::value(u32::from(flag))
);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Forward,
    Loss,
    Backward,
    Update,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub source: Source,
    pub kernel: &'static str,
    pub grid: Grid,
    pub args: Vec<Arg>,
    pub layer: Option<usize>,
    pub phase: Phase,
    /// Runs when the plan is bound, and not in replays.
    pub once: bool,
    pub(super) lane: Lane,
    /// Useful arithmetic, for reports.
    pub flops: u64,
    /// The least memory traffic, for reports. Starts as one pass over each argument.
    pub bytes: u64,
}

#[derive(Clone)]
pub enum Step {
    Launch(Launch),
    /// Sums each of `output.len` equal rows of `input`. It waits for the device, as a baseline.
    Host {
        input: Slice,
        output: Slice,
    },
}

impl Step {
    pub(super) fn slices(&self, target: &Target) -> Vec<Slice> {
        match self {
            Self::Launch(launch) => launch.args.iter().filter_map(|a| a.slice(target)).collect(),
            Self::Host { input, output } => vec![*input, *output],
        }
    }
}

#[derive(Clone)]
pub(super) enum Storage {
    /// Holds its contents from its first use to its last within one replay.
    Temporary(usize),
    /// Has a buffer of its own, which starts as zeros.
    Kept(usize),
    /// Starts as these bytes, and keeps its contents.
    Constant(Vec<u8>),
    /// Lies in a temporary, from this byte on.
    Within(BufferId, usize),
    External(Buffer),
}

#[derive(Clone)]
pub struct Plan {
    pub target: Target,
    pub steps: Vec<Step>,
    pub chosen: Vec<Chosen>,
    /// The layer being planned, and its own kernel settings.
    pub layer: Option<usize>,
    pub layer_kernels: LayerKernels,
    pub phase: Phase,
    pub(super) storage: Vec<Storage>,
    pub(super) chain: Option<Chain>,
    pub(super) postponed: Option<Postponed>,
}

impl Plan {
    pub fn new(target: &Target) -> Self {
        Self {
            target: target.clone(),
            steps: Vec::new(),
            chosen: Vec::new(),
            layer: None,
            layer_kernels: LayerKernels::default(),
            phase: Phase::default(),
            storage: Vec::new(),
            chain: None,
            postponed: None,
        }
    }

    fn add(&mut self, storage: Storage, len: usize, element_bytes: usize) -> Slice {
        self.storage.push(storage);
        Slice { buffer: BufferId(self.storage.len() - 1), offset: 0, len, element_bytes }
    }

    /// Memory that holds garbage before its first use in a replay, and is reused after its last.
    pub fn scratch(&mut self, len: usize, element_bytes: usize) -> Slice {
        self.add(Storage::Temporary(len * element_bytes), len, element_bytes)
    }

    /// [`Self::scratch`] for `f32` or `u32` values.
    pub fn floats(&mut self, len: usize) -> Slice {
        self.scratch(len, size_of::<f32>())
    }

    /// [`Self::scratch`] as a dense tensor.
    pub fn tensor(&mut self, batch: usize, shape: Shape) -> Tensor {
        let padded = padded(shape.channels);
        let len = batch * shape.height * shape.width * padded;
        Tensor::dense(self.scratch(len, self.target.precision.bytes()), batch, shape, padded)
    }

    /// Moves slices of [`Self::floats`] into one, and says where in it each starts.
    pub(super) fn adjoin(&mut self, slices: &[Slice]) -> (Slice, Vec<usize>) {
        let (owner, mut bytes) = (BufferId(self.storage.len()), 0);
        let mut place = |slice: &Slice| {
            let within = Storage::Within(owner, bytes);
            let Storage::Temporary(own) =
                std::mem::replace(&mut self.storage[slice.buffer.0], within)
            else {
                panic!("only separate temporaries can be moved");
            };
            let start = bytes / size_of::<f32>() + slice.offset;
            bytes += own.next_multiple_of(ALIGNMENT);
            start
        };
        let starts = slices.iter().map(&mut place).collect();
        (self.floats(bytes / size_of::<f32>()), starts)
    }

    /// Memory that starts as `values` and keeps its contents between replays.
    pub fn constant<T: Pod>(&mut self, values: &[T]) -> Slice {
        let bytes = bytemuck::cast_slice(values).to_vec();
        self.add(Storage::Constant(bytes), values.len(), size_of::<T>())
    }

    /// Gives scratch memory a buffer of its own, zeroed at first, for the host to write or read.
    pub fn keep(&mut self, buffer: BufferId) {
        if let Storage::Temporary(bytes) = self.storage[buffer.0] {
            self.storage[buffer.0] = Storage::Kept(bytes);
        }
    }

    /// All the scratch memory so far, as 16-bit elements.
    pub fn temporaries(&self) -> Vec<Slice> {
        let whole = |(id, storage): (usize, &Storage)| match storage {
            Storage::Temporary(bytes) => {
                Some(Slice { buffer: BufferId(id), offset: 0, len: bytes / 2, element_bytes: 2 })
            }
            _ => None,
        };
        self.storage.iter().enumerate().filter_map(whole).collect()
    }

    /// The whole of a buffer that outlives the plan.
    pub fn external(&mut self, buffer: &Buffer, element_bytes: usize) -> Slice {
        self.add(Storage::External(buffer.clone()), buffer.bytes() / element_bytes, element_bytes)
    }

    /// A row of at least `items` work-items. The kernel must ignore those past the end.
    pub fn items(&self, items: usize) -> Grid {
        let size = self.target.group_size();
        Grid::linear(items.div_ceil(size).max(1), size)
    }

    pub fn launch(
        &mut self,
        source: &Source,
        kernel: &'static str,
        grid: Grid,
        args: Vec<Arg>,
    ) -> &mut Launch {
        let mut source = self.target.specialise(source.clone());
        if self.target.has_addresses() {
            source = source.flag(PACKED, true);
        }
        let size = |arg: &Arg| match arg {
            Arg::Tensor(tensor) => self.bytes_of(*tensor),
            Arg::Slice(slice) | Arg::Indirect(slice) => (slice.len * slice.element_bytes) as u64,
            Arg::Value(_) | Arg::Contents(_) | Arg::Clock => 0,
        };
        let (bytes, layer, phase) = (args.iter().map(size).sum(), self.layer, self.phase);
        let (once, lane, flops) = (false, Lane::Main, 0);
        let launch = Launch { source, kernel, grid, args, layer, phase, once, lane, flops, bytes };
        self.steps.push(Step::Launch(launch));
        match self.steps.last_mut() {
            Some(Step::Launch(launch)) => launch,
            _ => unreachable!(),
        }
    }

    /// Makes the launches of `body` add to their results, or not, whatever the clock says.
    pub(super) fn adding<T>(&mut self, accumulate: bool, body: impl FnOnce(&mut Self) -> T) -> T {
        let (start, result) = (self.steps.len(), body(self));
        let fixed = Arg::value(Clock { accumulate: accumulate.into(), ..Clock::default() });
        for step in &mut self.steps[start..] {
            if let Step::Launch(launch) = step {
                let clocks = launch.args.iter_mut().filter(|arg| matches!(arg, Arg::Clock));
                clocks.for_each(|clock| *clock = fixed.clone());
            }
        }
        result
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch(launch) => Some(launch),
            Step::Host { .. } => None,
        })
    }
}
