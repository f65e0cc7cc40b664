//! Decodes images on all cores, and keeps them within a budget.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::{Result, anyhow};
use image::{RgbImage, imageops};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::config::Shape;
use crate::data::{self, Fit, View};
use crate::ops::sample::Tile;

/// The size that images are kept at.
#[derive(Clone, Copy)]
pub struct Shrink {
    pub input: Shape,
    pub fit: Fit,
    /// Whether crops will be taken, which want more pixels than the input has.
    pub augmented: bool,
}

impl Shrink {
    /// An image's own size, unless it has over a megapixel and over four times the input's pixels.
    pub fn size(&self, size: [u32; 2]) -> [u32; 2] {
        let most = (4 * self.input.width * self.input.height).max(1 << 20) as f64;
        let scale = (most / (f64::from(size[0]) * f64::from(size[1]))).sqrt();
        let frame = View::plain(self.fit, size, self.input).frame;
        [0, 1].map(|axis| match scale {
            1.0.. => size[axis],
            _ if self.augmented => ((f64::from(size[axis]) * scale) as u32).max(1),
            _ => size[axis].min(frame[axis] as u32),
        })
    }
}

/// What there is to know of a decoded image besides its pixels.
#[derive(Clone, Copy)]
pub struct Facts {
    /// The size in its file.
    pub original: [u32; 2],
    pub size: [u32; 2],
    pub mean: [f32; 3],
}

pub struct Decoded {
    pub facts: Facts,
    pub pixels: Vec<u8>,
    spares: SyncSender<Vec<u8>>,
}

impl Drop for Decoded {
    fn drop(&mut self) {
        _ = self.spares.try_send(std::mem::take(&mut self.pixels));
    }
}

/// Resizes as the sampling kernel does, so that a network sees the same texture either way.
fn resize(image: &RgbImage, [width, height]: [u32; 2]) -> RgbImage {
    let source = |at: u32, from: u32, to: u32| {
        (u64::from(at) * u64::from(from - 1)) as f64 / f64::from((to - 1).max(1))
    };
    RgbImage::from_fn(width, height, |x, y| {
        let (x, y) = (source(x, image.width(), width), source(y, image.height(), height));
        imageops::interpolate_bilinear(image, x as f32, y as f32).unwrap_or([0; 3].into())
    })
}

/// The mean colour of a lattice of the pixels.
fn mean(image: &RgbImage) -> [f32; 3] {
    const SIDE: u32 = 16;
    let middle =
        |at: u32, side: u32| (u64::from(2 * at + 1) * u64::from(side) / u64::from(2 * SIDE)) as u32;
    let mut sum = [0.0; 3];
    for at in 0..SIDE * SIDE {
        let pixel = image[(middle(at % SIDE, image.width()), middle(at / SIDE, image.height()))];
        sum.iter_mut().zip(pixel.0).for_each(|(sum, value)| *sum += f32::from(value));
    }
    sum.map(|sum| sum / (SIDE * SIDE) as f32)
}

/// An image that is decoded or on its way.
pub struct Ticket(OnceLock<Result<Decoded, String>>);

impl Ticket {
    pub fn wait(&self) -> Result<&Decoded> {
        self.0.wait().as_ref().map_err(|message| anyhow!("{message}"))
    }
}

struct Shared {
    paths: Vec<PathBuf>,
    shrink: Shrink,
    bytes_left: AtomicUsize,
    /// The images that fitted the budget, first come, first served. Under random access, replacing
    /// them would gain nothing.
    kept: Mutex<Vec<Arc<Ticket>>>,
    /// The memory of images that are done with, for the next ones.
    spares: (SyncSender<Vec<u8>>, Mutex<Receiver<Vec<u8>>>),
}

pub struct Store {
    shared: Arc<Shared>,
    tickets: Vec<Weak<Ticket>>,
    /// Its own threads, so that a queue of images never holds up other parallel work.
    pool: ThreadPool,
}

impl Store {
    pub fn new(paths: Vec<PathBuf>, shrink: Shrink, budget: usize) -> Result<Self> {
        // glibc returns free memory to the system beyond twice the largest block that was ever
        // freed, up to 32 MiB. Without this one, each image's pages are faulted in anew.
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
        let threads = rayon::current_num_threads().min(paths.len().max(1));
        let pool = ThreadPoolBuilder::new().num_threads(threads).build()?;
        let tickets = paths.iter().map(|_| Weak::new()).collect();
        let (sender, receiver) = sync_channel(8 * threads);
        let (bytes_left, spares) = (budget.into(), (sender, receiver.into()));
        let shared = Shared { paths, shrink, bytes_left, kept: Mutex::default(), spares };
        Ok(Self { shared: Arc::new(shared), tickets, pool })
    }

    /// How many images to ask for ahead, so that no core is idle.
    pub fn window(&self) -> usize {
        4 * self.pool.current_num_threads()
    }

    pub fn path(&self, image: usize) -> &std::path::Path {
        &self.shared.paths[image]
    }

    /// Starts to decode an image, unless it is kept or someone holds its ticket.
    pub fn request(&mut self, image: usize) -> Arc<Ticket> {
        if let Some(ticket) = self.tickets[image].upgrade() {
            return ticket;
        }
        let ticket = Arc::new(Ticket(OnceLock::new()));
        self.tickets[image] = Arc::downgrade(&ticket);
        let (wanted, shared) = (Arc::downgrade(&ticket), self.shared.clone());
        self.pool
            .spawn_fifo(move || wanted.upgrade().into_iter().for_each(|t| shared.fill(t, image)));
        ticket
    }
}

impl Shared {
    fn fill(&self, ticket: Arc<Ticket>, image: usize) {
        let spare = self.spares.1.lock().ok().and_then(|spares| spares.try_recv().ok());
        let decoded =
            data::decode_into(&self.paths[image], spare.unwrap_or_default()).map(|mut image| {
                let original = image.dimensions().into();
                let size = self.shrink.size(original);
                if size != original {
                    image = resize(&image, size);
                }
                Decoded {
                    facts: Facts { original, size, mean: mean(&image) },
                    pixels: image.into_raw(),
                    spares: self.spares.0.clone(),
                }
            });
        let spend = |left: usize| left.checked_sub(Tile::room(decoded.as_ref().ok()?.facts.size));
        if self.bytes_left.try_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok() {
            self.kept.lock().expect("no thread panics with this lock").push(ticket.clone());
        }
        _ = ticket.0.set(decoded.map_err(|error| format!("{error:#}")));
    }
}
