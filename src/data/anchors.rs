//! Fits anchors to a data set's boxes: k-means with 1 − IoU as the distance.

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::Sample;
use crate::config::Net;

/// A random sample of this many boxes fits as well as all of them.
const MOST_BOXES: usize = 5_000;
const RESTARTS: u64 = 4;
const MOST_ROUNDS: usize = 50;

type Size = [f32; 2];

#[derive(Clone, Debug, PartialEq)]
pub struct Anchors {
    /// Width and height in input pixels, smallest area first.
    pub sizes: Vec<Size>,
    /// The mean IoU of a box with its best anchor.
    pub mean_iou: f32,
}

/// The size of each box once its image is resized to the network's input.
pub fn box_sizes(samples: &[Sample], net: &Net) -> Vec<Size> {
    let sizes = samples.iter().flat_map(|sample| {
        let image = [sample.width as f32, sample.height as f32];
        let mut placed = [net.width as f32, net.height as f32];
        if net.letterbox {
            let scale = (placed[0] / image[0]).min(placed[1] / image[1]);
            placed = image.map(|side| side * scale);
        }
        let objects = sample.objects.iter().filter(|object| !object.crowd);
        objects.map(move |object| [object.bounds.w * placed[0], object.bounds.h * placed[1]])
    });
    sizes.collect()
}

pub fn fit(samples: &[Sample], net: &Net, count: usize, seed: u64) -> Result<Anchors> {
    ensure!((1..=256).contains(&count), "cannot fit {count} anchors; expected 1 to 256");
    let all = box_sizes(samples, net);
    ensure!(!all.is_empty(), "there are no boxes to fit anchors to");
    let rng = |stream: u64| {
        ChaCha8Rng::seed_from_u64(seed.wrapping_mul(RESTARTS + 1).wrapping_add(stream))
    };
    let boxes: Vec<_> = all.sample(&mut rng(RESTARTS), MOST_BOXES).copied().collect();
    let fits: Vec<_> =
        (0..RESTARTS).into_par_iter().map(|at| k_means(&boxes, count, rng(at))).collect();
    let better = |a: Anchors, b: Anchors| if b.mean_iou > a.mean_iou { b } else { a };
    Ok(fits.into_iter().fold(Anchors { sizes: Vec::new(), mean_iou: -1.0 }, better))
}

/// The anchor that overlaps `size` best when both are centred alike, and their IoU.
fn nearest(anchors: &[Size], [w, h]: Size) -> (usize, f32) {
    let mut best = (0, 0.0);
    for (at, &[width, height]) in anchors.iter().enumerate() {
        let shared = w.min(width) * h.min(height);
        let iou = shared / (w * h + width * height - shared);
        if iou > best.1 {
            best = (at, iou);
        }
    }
    best
}

fn k_means(boxes: &[Size], count: usize, mut rng: ChaCha8Rng) -> Anchors {
    // k-means++: each start is a box, likelier the further it is from the starts before it.
    let mut sizes = Vec::new();
    while sizes.len() < count {
        let far = boxes.choose_weighted(&mut rng, |size| (1.0 - nearest(&sizes, *size).1).powi(2));
        sizes.push(*far.unwrap_or(&boxes[0]));
    }
    for _ in 0..MOST_ROUNDS {
        let mut sums = vec![[0.0; 3]; count];
        for &size @ [w, h] in boxes {
            let sum = &mut sums[nearest(&sizes, size).0];
            *sum = [sum[0] + w, sum[1] + h, sum[2] + 1.0];
        }
        let mean =
            |(&[w, h, n], old): (&[f32; 3], &Size)| if n > 0.0 { [w / n, h / n] } else { *old };
        let means: Vec<_> = sums.iter().zip(&sizes).map(mean).collect();
        if std::mem::replace(&mut sizes, means) == sizes {
            break;
        }
    }
    sizes.sort_by(|a, b| (a[0] * a[1]).total_cmp(&(b[0] * b[1])));
    let total: f32 = boxes.iter().map(|size| nearest(&sizes, *size).1).sum();
    Anchors { sizes, mean_iou: total / boxes.len() as f32 }
}
