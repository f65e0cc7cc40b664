//! Decodes images, and keeps them within a budget.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

use crate::config::Shape;
use crate::data::{Encoded, Fit, Form, View};
use crate::ops::Target;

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
    pub form: Form,
    /// In the form's own channels.
    pub mean: [f32; 3],
}

/// The mean colour of a lattice of the pixels.
fn mean(pixels: &[u8], form: Form) -> [f32; 3] {
    const SIDE: usize = 16;
    let [width, height] = form.size.map(|side| side as usize);
    let middle = |at: usize, side: usize| (2 * at + 1) * side / (2 * SIDE);
    let mut sum = [0.0; 3];
    for at in 0..SIDE * SIDE {
        let places = form.places(middle(at % SIDE, width), middle(at / SIDE, height));
        sum.iter_mut().zip(places).for_each(|(sum, place)| *sum += f32::from(pixels[place]));
    }
    sum.map(|sum| sum / (SIDE * SIDE) as f32)
}

type Decoded = (Facts, Vec<u8>);

pub struct Store {
    pub shrink: Shrink,
    /// Whether the device finishes the decoding of JPEGs, which is too slow on a CPU.
    partly: bool,
    pub paths: Vec<PathBuf>,
    /// The images that fitted the budget, first come, first served. Under random access, replacing
    /// them would gain nothing.
    kept: Vec<Mutex<Option<Decoded>>>,
    bytes_left: AtomicUsize,
}

impl Store {
    pub fn new(target: &Target, paths: Vec<PathBuf>, shrink: Shrink, budget: usize) -> Self {
        // glibc returns free memory to the system beyond twice the largest block that was ever
        // freed, up to 32 MiB. Without this one, the decoders' pages are faulted in for each image.
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
        let kept = paths.iter().map(|_| Mutex::default()).collect();
        Self { shrink, partly: !target.is_cpu(), paths, kept, bytes_left: budget.into() }
    }

    /// Writes an image to the memory that `claim` gives for its size, decoding it unless it is kept.
    pub fn fetch<'a>(
        &self,
        image: usize,
        claim: impl FnOnce([u32; 2]) -> &'a mut [u8],
    ) -> Result<Facts> {
        let mut kept = self.kept[image].lock().expect("no thread panics with this lock");
        if let Some((facts, pixels)) = &*kept {
            claim(facts.form.size)[..pixels.len()].copy_from_slice(pixels);
            return Ok(*facts);
        }
        Encoded::with_file(&self.paths[image], |encoded| {
            let original = encoded.size();
            let size @ [width, height] = self.shrink.size(original);
            let pixels = &mut claim(size)[..3 * width as usize * height as usize];
            let form = encoded.decode(size, self.partly, pixels)?;
            let facts = Facts { original, form, mean: mean(pixels, form) };
            let spend = |left: usize| left.checked_sub(form.bytes());
            if self.bytes_left.try_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok() {
                *kept = Some((facts, pixels[..form.bytes()].to_vec()));
            }
            Ok(facts)
        })
    }
}
