//! Tells whether a data set's objects all face one way, which flipping them would hide.

use image::RgbImage;
use itertools::Itertools;
use rayon::prelude::*;

use super::{Bounds, Sample, decode};

const MOST_IMAGES: usize = 300;
/// An object is seen as so many cells a side.
const CELLS: usize = 8;
/// Fewer objects of a class than this say nothing.
const FEWEST_OBJECTS: usize = 10;

type Patch = [f32; CELLS * CELLS];

/// How strongly each part of a box and its rim differs from their mean, in any colour.
fn patch(image: &RgbImage, bounds: Bounds) -> Patch {
    const RIM: f32 = 1.25;
    let colours: [[f32; 3]; CELLS * CELLS] = std::array::from_fn(|cell| {
        let along = |index: usize, centre: f32, size: f32, side: u32| {
            let at = centre + RIM * size * ((index as f32 + 0.5) / CELLS as f32 - 0.5);
            ((at * side as f32) as u32).min(side - 1)
        };
        let x = along(cell % CELLS, bounds.x, bounds.w, image.width());
        image[(x, along(cell / CELLS, bounds.y, bounds.h, image.height()))].0.map(f32::from)
    });
    let mean = [0, 1, 2]
        .map(|c| colours.iter().map(|colour| colour[c]).sum::<f32>() / colours.len() as f32);
    colours.map(|colour| (0..3).map(|c| (colour[c] - mean[c]).abs()).sum())
}

/// The mean cosine, over pairs of patches, between what a flip changes in each. It is near 0 when
/// they face either way as often, and 1 when they are all alike.
fn agreement(patches: &[Patch], axis: usize) -> f32 {
    let mirror = (CELLS - 1) * if axis == 0 { 1 } else { CELLS };
    let square = |patch: &Patch| patch.iter().map(|value| value * value).sum::<f32>();
    let (mut sum, mut own) = ([0.0; CELLS * CELLS], 0.0);
    for patch in patches {
        let change: Patch = std::array::from_fn(|cell| patch[cell] - patch[cell ^ mirror]);
        // A symmetric object has no direction, so its noise must not count as one.
        let length = (square(&change) + 0.1 * square(patch)).sqrt().max(1.0);
        sum.iter_mut().zip(change).for_each(|(sum, value)| *sum += value / length);
        own += square(&change) / (length * length);
    }
    (square(&sum) - own) / (patches.len() * (patches.len() - 1)) as f32
}

/// Whether horizontal and vertical flips leave every class looking as it does in the data. With
/// too few objects to tell, this allows the horizontal one alone.
pub fn harmless_flips(samples: &[Sample]) -> [bool; 2] {
    let patches = |sample: &Sample| {
        let image = decode(&sample.image).ok()?;
        Some(Vec::from_iter(sample.objects.iter().map(|o| (o.class, patch(&image, o.bounds)))))
    };
    let chosen = samples.par_iter().step_by(samples.len().div_ceil(MOST_IMAGES).max(1));
    let found: Vec<_> = chosen.filter_map(patches).flatten_iter().collect();
    let mut classes = found.into_iter().into_group_map();
    classes.retain(|_, patches| patches.len() >= FEWEST_OBJECTS);
    // The second term is what chance gives a few objects.
    let bar = |patches: &[Patch]| 0.05 + 1.0 / patches.len() as f32;
    let faces_one_way = |axis| classes.values().any(|class| agreement(class, axis) > bar(class));
    [!faces_one_way(0), !classes.is_empty() && !faces_one_way(1)]
}
