//! Generates the toy data set: circles, squares and triangles of any colour, among clutter.

use std::f32::consts::TAU;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use image::{ExtendedColorType::Rgb8, codecs::jpeg::JpegEncoder};
use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

const SIDE: usize = 64;
const SPLITS: [(&str, std::ops::Range<u64>); 2] = [("train", 0..1600), ("val", 1600..1800)];
const CLASSES: [&str; 3] = ["circle", "square", "triangle"];

type Rgb = [f32; 3];

/// Generates the set if `path` is a `data/shapes` that does not exist. It appears all at once.
pub(super) fn generate_if_missing(path: &Path) -> Result<()> {
    if !path.ends_with("data/shapes") || path.exists() {
        return Ok(());
    }
    log::info!("generating the toy data set in {}", path.display());
    let generate = || {
        let parent = super::files::parent(path);
        fs::create_dir_all(parent)?;
        let staging = tempfile::tempdir_in(parent)?;
        let root = staging.path().join("shapes");
        write(&root)?;
        // Another process may have got there first, with the same files.
        fs::rename(&root, path).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
        anyhow::Ok(())
    };
    generate().with_context(|| format!("cannot generate the toy data set in {}", path.display()))
}

fn write(root: &Path) -> Result<()> {
    let [images, annotations, lists] =
        ["JPEGImages", "Annotations", "ImageSets/Main"].map(|folder| root.join(folder));
    [&images, &annotations, &lists].into_iter().try_for_each(fs::create_dir_all)?;
    for (split, ids) in SPLITS {
        let list: String = ids.clone().map(|id| format!("{id:04}\n")).collect();
        fs::write(lists.join(format!("{split}.txt")), list)?;
        ids.into_par_iter().try_for_each(|id| {
            let (pixels, objects) = picture(id);
            let (mut jpeg, side) = (Vec::new(), SIDE as u32);
            JpegEncoder::new_with_quality(&mut jpeg, 92).encode(&pixels, side, side, Rgb8)?;
            fs::write(images.join(format!("{id:04}.jpg")), jpeg)?;
            let size = format!("<size><width>{SIDE}</width><height>{SIDE}</height></size>");
            let xml = format!("<annotation>\n  {size}\n{objects}</annotation>\n");
            anyhow::Ok(fs::write(annotations.join(format!("{id:04}.xml")), xml)?)
        })?;
    }
    Ok(())
}

/// Paints where `edge`, the distance from the shape's, is negative, within `reach` of the centre.
fn paint(rgb: &mut [u8], [x, y]: [f32; 2], reach: f32, ink: Rgb, edge: impl Fn(f32, f32) -> f32) {
    let span = |at: f32| (at - reach - 1.0) as usize..SIDE.min((at + reach + 2.0) as usize);
    for (row, column) in span(y).cartesian_product(span(x)) {
        let cover = 0.5 - edge(column as f32 + 0.5 - x, row as f32 + 0.5 - y);
        if cover > 0.0 {
            for (old, new) in rgb[3 * (row * SIDE + column)..].iter_mut().zip(ink) {
                *old = (f32::from(*old) + cover.min(1.0) * (new - f32::from(*old))) as u8;
            }
        }
    }
}

/// One image's RGB pixels and its `<object>` elements.
pub(super) fn picture(id: u64) -> (Vec<u8>, String) {
    let (rng, side) = (&mut ChaCha8Rng::seed_from_u64(id), SIDE as f32);
    let colour = |rng: &mut ChaCha8Rng| -> Rgb { [(); 3].map(|()| rng.random_range(0.0..255.0)) };
    let point = |rng: &mut ChaCha8Rng, margin: f32| {
        [(); 2].map(|()| rng.random_range(margin..side - margin))
    };

    // The clutter: faint patches, then strokes and specks in the colours that shapes have.
    let ground = colour(rng).map(|value| 50.0 + 0.6 * value);
    let mut canvas = ground.map(|value| value as u8).repeat(SIDE * SIDE);
    for _ in 0..4 {
        let (tint, radius) =
            (ground.map(|v| v + rng.random_range(-45.0..45.0)), rng.random_range(10.0..20.0));
        paint(&mut canvas, point(rng, 0.0), radius, tint, |x, y| {
            0.5 + ((x * x + y * y).sqrt() - radius) / radius
        });
    }
    for stroke in 0..12 {
        let reach =
            if stroke < 4 { rng.random_range(5.0..14.0) } else { rng.random_range(0.5..2.0) };
        let (sin, cos) = rng.random_range(0.0..TAU).sin_cos();
        let distance = |x: f32, y: f32| {
            ((x * cos + y * sin).abs() - reach).max((y * cos - x * sin).abs() - 0.5)
        };
        paint(&mut canvas, point(rng, 0.0), reach, colour(rng), distance);
    }

    let (mut placed, mut objects) = (Vec::<([f32; 2], f32)>::new(), String::new());
    let wanted = rng.random_range(2..=4);
    for _ in 0..200 {
        let radius = rng.random_range(6.5..13.0);
        let (centre @ [x, y], ink) = (point(rng, radius), colour(rng));
        let apart = |&([u, v], r): &([f32; 2], f32)| (x - u).abs().max((y - v).abs()) > radius + r;
        let contrast: f32 = ink.iter().zip(ground).map(|(a, b)| (a - b).abs()).sum();
        if placed.len() == wanted || contrast < 200.0 || !placed.iter().all(apart) {
            continue;
        }
        // Every shape fills the same kind of box, and its class is drawn after its colour.
        let class = rng.random_range(0..CLASSES.len() as u32) as usize;
        paint(&mut canvas, centre, radius, ink, |x, y| match class {
            0 => (x * x + y * y).sqrt() - radius,
            1 => x.abs().max(y.abs()) - radius,
            _ => (y - radius).max((2.0 * x.abs() - y - radius) / 5f32.sqrt()),
        });
        placed.push((centre, radius));
        let (name, [left, top, right, bottom]) =
            (CLASSES[class], [x - radius, y - radius, x + radius, y + radius]);
        objects += &format!(
            "  <object><name>{name}</name><bndbox><xmin>{left:.1}</xmin><ymin>{top:.1}</ymin>\
             <xmax>{right:.1}</xmax><ymax>{bottom:.1}</ymax></bndbox></object>\n"
        );
    }
    (canvas, objects)
}
