//! Decodes images, and keeps them within a budget.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use image::{RgbImage, imageops};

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

thread_local! {
    /// The memory of this thread's last image, which is still in its core's cache.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub struct Store {
    pub shrink: Shrink,
    paths: Vec<PathBuf>,
    /// The images that fitted the budget, first come, first served. Under random access, replacing
    /// them would gain nothing.
    kept: Vec<Mutex<Option<Decoded>>>,
    bytes_left: AtomicUsize,
}

impl Store {
    pub fn new(paths: Vec<PathBuf>, shrink: Shrink, budget: usize) -> Self {
        // glibc returns free memory to the system beyond twice the largest block that was ever
        // freed, up to 32 MiB. Without this one, each image's pages are faulted in anew.
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
        let kept = paths.iter().map(|_| Mutex::default()).collect();
        Self { shrink, paths, kept, bytes_left: budget.into() }
    }

    pub fn count(&self) -> usize {
        self.paths.len()
    }

    /// Lends an image to `work`, after decoding it unless it is kept.
    pub fn with<T>(&self, image: usize, work: impl FnOnce(&Decoded) -> T) -> Result<T> {
        let mut kept = self.kept[image].lock().expect("no thread panics with this lock");
        if let Some(decoded) = &*kept {
            return Ok(work(decoded));
        }
        let mut image = data::decode_into(&self.paths[image], SPARE.take())?;
        let original = image.dimensions().into();
        let size = self.shrink.size(original);
        if size != original {
            image = resize(&image, size);
        }
        let decoded = Decoded {
            facts: Facts { original, size, mean: mean(&image) },
            pixels: image.into_raw(),
        };
        let done = work(&decoded);
        let spend = |left: usize| left.checked_sub(Tile::room(size));
        match self.bytes_left.try_update(Ordering::Relaxed, Ordering::Relaxed, spend) {
            Ok(_) => *kept = Some(decoded),
            Err(_) => SPARE.set(decoded.pixels),
        }
        Ok(done)
    }
}
