use std::iter::zip;

use image::Rgb;
use jpeg_encoder::SamplingFactor::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use super::*;
use crate::data::Object;
use crate::opencl::{DeviceKind, test_device};

/// Spare bytes with which the images stay on the device.
const ROOMY: u64 = u64::MAX;
const DETECTOR: &str = "[[layers]]\ntype = 'conv'\n[[layers]]\ntype = 'region'\nanchors = [[1, 1]]";
const CLASSIFIER: &str = "[[layers]]\ntype = 'connected'\n[[layers]]\ntype = 'softmax'";

struct Rig {
    config: Config,
    target: Target,
    folder: TempDir,
    samples: Vec<Sample>,
}

impl Rig {
    fn new(layers: &str, settings: &str) -> Self {
        let usual = "net.width=40 net.height=24 train.batch=6 kernels.precision=f32";
        let settings: Vec<_> =
            usual.split(' ').chain(settings.split_whitespace()).map(String::from).collect();
        let config = Config::parse(layers, "x.toml", &settings).unwrap();
        let target = Target::new(&test_device(), &config.kernels).unwrap();
        Self { config, target, folder: TempDir::new().unwrap(), samples: Vec::new() }
    }

    fn add(&mut self, image: &RgbImage, boxes: &[Bounds]) {
        let path = self.folder.path().join(format!("{}.bmp", self.samples.len()));
        image.save(&path).unwrap();
        let class = self.samples.len();
        let objects =
            boxes.iter().map(|&bounds| Object { class, bounds, ..Object::default() }).collect();
        let (width, height) = image.dimensions();
        self.samples.push(Sample { image: path, width, height, id: None, objects });
    }

    fn batch(&self, size: usize) -> Batch {
        let largest = sizes(&self.config).pop().unwrap();
        Batch::new(&self.target, size, largest, max_boxes(&self.config, &self.samples)).unwrap()
    }

    fn feeder(&self, batch: &Batch, first_step: u64, firsts: &[usize], spare_bytes: u64) -> Feeder {
        let share = Share { first_step, firsts: firsts.into(), spare_bytes };
        Feeder::new(&self.target, batch, &self.config, &self.samples, share).unwrap()
    }

    /// The images of `count` mini-batches, from `step` on.
    fn feed(&self, size: usize, step: u64, firsts: &[usize], spare: u64, count: usize) -> Vec<Fed> {
        let batch = self.batch(size);
        let mut feeder = self.feeder(&batch, step, firsts, spare);
        let next = |_| read_back(&self.target, &batch, feeder.advance().unwrap(), size).unwrap();
        (0..count).flat_map(next).collect()
    }

    /// What inference sees of the first image.
    fn infer(&self) -> (Vec<f32>, Placed) {
        let (batch, paths) = (self.batch(1), vec![self.samples[0].image.clone()]);
        let mut images = Images::new(&self.target, &batch, &self.config, paths, false).unwrap();
        let placed = images.advance().unwrap().unwrap().remove(0).unwrap();
        (read_input(&self.target, &batch, shrink(&self.config, false).input, 1).unwrap(), placed)
    }
}

fn noise(width: u32, height: u32, seed: u64) -> RgbImage {
    let mut bytes = vec![0; (3 * width * height) as usize];
    ChaCha8Rng::seed_from_u64(seed).fill(&mut bytes[..]);
    RgbImage::from_raw(width, height, bytes).unwrap()
}

/// A pixel of `image` resized to `size` with aligned corners, from 0 to 1.
fn resized(image: &RgbImage, size: [i32; 2], at: [i32; 2], channel: usize) -> f64 {
    let last = [image.width() - 1, image.height() - 1];
    let [u, v] = [0, 1].map(|a| f64::from(at[a]) * f64::from(last[a]) / f64::from(size[a] - 1));
    let value = |x: u32, y: u32| f64::from(image[(x.min(last[0]), y.min(last[1]))][channel]);
    let row = |y| value(u as u32, y) * (1.0 - u.fract()) + value(u as u32 + 1, y) * u.fract();
    (row(v as u32) * (1.0 - v.fract()) + row(v as u32 + 1) * v.fract()) / 255.0
}

#[test]
fn without_augmentation_images_and_boxes_arrive_exactly_and_in_order() {
    let mut rig = Rig::new(DETECTOR, "augment.enabled=false train.shuffle=false");
    let bounds @ Bounds { x, y, w, h } = Bounds { x: 0.123_456, y: 0.7, w: 0.01, h: 0.3 };
    let images: Vec<_> = (0..4).map(|seed| noise(40, 24, seed)).collect();
    // More boxes than the launch has work-items.
    zip(&images, [2, 0, 700, 1]).for_each(|(image, count)| rig.add(image, &vec![bounds; count]));
    let batch = rig.batch(3);
    let mut feeder = rig.feeder(&batch, 1, &[0, 3], ROOMY);
    for expected in [[0, 1, 2], [3, 0, 1], [2, 3, 0]] {
        let shape = feeder.advance().unwrap();
        let pixels = expected.iter().flat_map(|&image| images[image].pixels());
        let exact: Vec<_> =
            pixels.flat_map(|&Rgb([r, g, b])| [r, g, b, 0].map(|v| f32::from(v) / 255.0)).collect();
        assert_eq!(read_input(&rig.target, &batch, shape, 3).unwrap(), exact);
        for ((_, truths), image) in zip(read_back(&rig.target, &batch, shape, 3).unwrap(), expected)
        {
            let truth = Truth { x, y, w, h, class: image as u32 };
            assert_eq!(truths, vec![truth; rig.samples[image].objects.len()]);
        }
    }
}

#[test]
fn inference_stretches_letterboxes_and_crops_as_darknet_does() {
    let cases = [
        (DETECTOR, "", [67, 13], [40, 24], [0, 0], 1e-4),
        (DETECTOR, "", [1, 1], [40, 24], [0, 0], 1e-4),
        (DETECTOR, "net.letterbox=true", [67, 13], [40, 7], [0, 8], 1e-4),
        (DETECTOR, "net.letterbox=true", [5, 7], [17, 24], [11, 0], 1e-4),
        (CLASSIFIER, "", [67, 13], [123, 24], [-41, 0], 1e-4),
        // So large that the host shrinks it, to 8 bits.
        (DETECTOR, "net.letterbox=true", [1500, 701], [40, 18], [0, 3], 0.51 / 255.0),
        (DETECTOR, "kernels.precision=bf16", [67, 13], [40, 24], [0, 0], 1.0 / 500.0),
    ];
    for (layers, settings, [width, height], frame, corner, tolerance) in cases {
        let (mut rig, image) = (Rig::new(layers, settings), noise(width, height, 1));
        rig.add(&image, &[]);
        let (values, placed) = rig.infer();
        for (at, value) in values.iter().enumerate() {
            let pixel = [at as i32 / 4 % 40 - corner[0], at as i32 / 160 - corner[1]];
            let expected = match at % 4 {
                3 => 0.0,
                channel if (0..2).all(|a| (0..frame[a]).contains(&pixel[a])) => {
                    resized(&image, frame, pixel, channel)
                }
                _ => 0.5,
            };
            let gap = (f64::from(*value) - expected).abs();
            assert!(gap < tolerance, "{settings} {pixel:?}: {value} {expected}");
        }
        let edges = [corner[0], corner[1], corner[0] + frame[0], corner[1] + frame[1]];
        let whole =
            Bounds::from_corners([0, 1, 2, 3].map(|at| edges[at] as f32 / [40.0, 24.0][at % 2]));
        let back = whole.relative_to(placed.frame).corners();
        assert!(zip(back, Bounds::WHOLE.corners()).all(|(a, b)| (a - b).abs() < 1e-5), "{back:?}");
        assert_eq!([placed.width, placed.height], [width, height]);
    }
}

#[test]
fn a_gpu_finishes_jpegs_as_the_decoder_would() {
    let gpu = crate::verify::tests::disguised(|info| info.kind = DeviceKind::DiscreteGpu);
    let wave = |x: u32, y: u32, turns: f32| 128.0 + 90.0 * (turns * (x + 2 * y) as f32).sin();
    let image =
        RgbImage::from_fn(39, 23, |x, y| Rgb([0.05, 0.11, 0.2].map(|t| wave(x, y, t) as u8)));
    let kinds = [(R_4_4_4, Some([0, 0])), (R_4_2_2, Some([1, 0])), (R_4_4_0, Some([0, 1]))];
    for (sampling, halvings) in kinds.into_iter().chain([(R_4_2_0, Some([1, 1])), (R_4_1_1, None)])
    {
        let mut rig = Rig::new(DETECTOR, "net.width=39 net.height=27 net.letterbox=true");
        rig.target = Target::new(&gpu, &rig.config.kernels).unwrap();
        rig.add(&image, &[]);
        let (path, mut jpeg) = (rig.samples[0].image.clone(), Vec::new());
        let mut encoder = jpeg_encoder::Encoder::new(&mut jpeg, 90);
        encoder.set_sampling_factor(sampling);
        encoder.encode(&image, 39, 23, jpeg_encoder::ColorType::Rgb).unwrap();
        std::fs::write(&path, jpeg).unwrap();
        let form = Encoded::with_file(&path, |it| it.decode([39, 23], true, &mut [0; 3 * 39 * 23]));
        assert_eq!(form.unwrap().halvings, halvings);

        // Augmented ones lie between the pixels, on grey in a letterbox and else on the mean colour.
        let seen = |rig: &mut Rig| {
            let augmented = [false, true].map(|letterbox| {
                rig.config.net.letterbox = letterbox;
                rig.feed(6, 1, &[0], 0, 1)
            });
            (rig.infer().0, augmented.concat())
        };
        let (plain, augmented) = seen(&mut rig);
        crate::data::decode(&path).unwrap().save(&path).unwrap();
        let (expected, expected_augmented) = seen(&mut rig);
        let worst = plain.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst < 3.0 / 255.0, "{halvings:?}: {}", worst * 255.0);
        for ((found, _), (expected, _)) in augmented.iter().zip(expected_augmented) {
            let apart: usize =
                zip(&**found, &*expected).map(|(a, b)| a.abs_diff(*b) as usize).sum();
            assert!(apart < 2 * found.len(), "{halvings:?} {apart}");
        }
    }
}

#[test]
fn one_channel_is_luma() {
    let mut rig = Rig::new(DETECTOR, "net.channels=1");
    rig.add(&RgbImage::from_pixel(3, 3, Rgb([255, 0, 51])), &[]);
    let values = rig.infer().0;
    assert!((values[0] - (0.299 + 0.114 * 0.2)).abs() < 1e-6 && values[1..4] == [0.0; 3]);
}

#[test]
fn batches_do_not_depend_on_resuming_subdivisions_or_the_cache() {
    let settings =
        "augment.mosaic=0.5 augment.angle=20 augment.multi_scale=1.4 augment.resize_step=8";
    let mut rig = Rig::new(DETECTOR, settings);
    (0..7).for_each(|seed| rig.add(&noise(30 + seed, 41 - seed, seed.into()), &[Bounds::WHOLE]));
    let whole = rig.feed(6, 1, &[0], ROOMY, 42);
    let widths = whole.iter().map(|(image, _)| image.width() as usize).unique().collect_vec();
    assert!(widths.len() > 1);
    assert!(widths.iter().all(|&width| sizes(&rig.config).iter().any(|size| size.width == width)));
    assert!(whole[6 * 19..6 * 22] == rig.feed(2, 20, &[0, 2, 4], ROOMY, 9), "resumed, subdivided");
    assert!(whole[3..6] == rig.feed(3, 1, &[3], ROOMY, 1), "a second device");
    assert!(whole == rig.feed(6, 1, &[0], 0, 42), "from host memory");
    rig.config.data.cache_mib = Some(0);
    assert!(whole == rig.feed(6, 1, &[0], 0, 42), "streamed");
    rig.config.train.seed += 1;
    assert!(whole[..6] != rig.feed(6, 1, &[0], 0, 1), "another seed");
}

#[test]
fn each_epoch_has_every_image_once() {
    let mut rig = Rig::new(CLASSIFIER, "");
    (0..9).for_each(|seed| rig.add(&noise(8, 8, seed), &[Bounds::WHOLE]));
    let classes: Vec<_> = rig.feed(6, 1, &[0], ROOMY, 3).iter().map(|fed| fed.1[0].class).collect();
    assert_ne!(classes[..9], classes[9..]);
    assert!(classes.chunks(9).all(|epoch| (0..9).all(|class| epoch.contains(&class))));
}

#[test]
fn boxes_follow_their_objects() {
    let plain = "net.width=96 net.height=64 augment.exposure=1 augment.flip_vertical=true";
    for settings in [
        "augment.resize=1.5",
        "augment.mosaic=1",
        "augment.angle=180",
        "net.letterbox=true augment.mosaic=0.5",
    ] {
        let mut rig = Rig::new(DETECTOR, &format!("{plain} {settings}"));
        let bounds = Bounds { x: 0.4, y: 0.6, w: 0.3, h: 0.2 };
        let ellipse = RgbImage::from_fn(150, 200, |x, y| {
            let [u, v] = [(x as f32 + 0.5 - 60.0) / 22.5, (y as f32 + 0.5 - 120.0) / 20.0];
            Rgb([255 * u8::from(u * u + v * v < 1.0); 3])
        });
        rig.add(&ellipse, &[bounds]);
        let (mut whole_boxes, margin) = (0, 2.0);
        for (image, truths) in rig.feed(6, 1, &[0], ROOMY, 4) {
            let edges = |t: &Truth| {
                Bounds { x: t.x * 96.0, y: t.y * 64.0, w: t.w * 96.0, h: t.h * 64.0 }.corners()
            };
            let bright = image.enumerate_pixels().filter(|(_, _, pixel)| pixel[0] > 128);
            let bright: Vec<_> = bright.map(|(x, y, _)| [x as f32 + 0.5, y as f32 + 0.5]).collect();
            let holds = |e: [f32; 4], p: &[f32; 2]| {
                (0..2).all(|a| p[a] > e[a] - margin && p[a] < e[a + 2] + margin)
            };
            let strays =
                bright.iter().filter(|p| !truths.iter().any(|t| holds(edges(t), p))).count();
            // The sliver of an object may be too thin to keep its box.
            assert!(strays <= 8, "{settings}: {strays} pixels lie outside the boxes");
            for e in truths.iter().map(edges) {
                let touches = |at: usize| {
                    bright.iter().any(|p| holds(e, p) && (p[at % 2] - e[at]).abs() < margin)
                };
                whole_boxes += usize::from((0..4).all(touches));
            }
        }
        assert!(whole_boxes >= 18, "{settings}: only {whole_boxes} boxes are tight");
    }
}

#[test]
fn colours_change_in_hsv() {
    let mut rig = Rig::new(DETECTOR, "augment.hue=0.5 augment.jitter=0 augment.flip=false");
    let image = noise(40, 24, 3);
    rig.add(&image, &[]);
    let (batch, mut draw) = (rig.batch(6), Draw::new(&rig.config, &rig.samples));
    let shape = rig.feeder(&batch, 1, &[0], ROOMY).advance().unwrap();
    let input = read_input(&rig.target, &batch, shape, 6).unwrap();
    for (index, values) in input.chunks(4 * 40 * 24).enumerate() {
        let [shift, saturation, exposure] =
            draw.scene(1, index, shape).pieces[0].colour.map(f64::from);
        for (pixel, found) in image.pixels().zip(values.chunks(4)) {
            let [r, g, b] = pixel.0.map(|value| f64::from(value) / 255.0);
            let (v, range) = (r.max(g).max(b), r.max(g).max(b) - r.min(g).min(b));
            let sectors = [(r, 0.0, g - b), (g, 2.0, b - r), (b, 4.0, r - g)];
            let (_, middle, lean) = sectors.into_iter().find(|sector| sector.0 == v).unwrap();
            let hue = middle + lean / range;
            let (h, s) = ((hue + 6.0 * shift).rem_euclid(6.0), (range / v * saturation).min(1.0));
            let v = (v * exposure).min(1.0);
            let [p, q, t] = [1.0, h.fract(), 1.0 - h.fract()].map(|share| v * (1.0 - s * share));
            let expected =
                [[v, t, p], [q, v, p], [p, v, t], [p, q, v], [t, p, v], [v, p, q]][h as usize];
            let is_close = zip(found, expected).all(|(a, b)| (f64::from(*a) - b).abs() < 1e-4);
            assert!(is_close, "{pixel:?}");
        }
    }
}

#[test]
fn a_bad_file_spares_the_others_and_passes_repeat_without_the_files() {
    let mut rig = Rig::new(DETECTOR, "");
    let pictures: Vec<_> = (0..5).map(|seed| noise(40, 24, seed)).collect();
    pictures.iter().for_each(|image| rig.add(image, &[]));
    std::fs::write(&rig.samples[1].image, "not an image").unwrap();
    let (batch, shape) = (rig.batch(2), shrink(&rig.config, false).input);
    let paths = rig.samples.iter().map(|sample| sample.image.clone()).collect();
    let mut images = Images::new(&rig.target, &batch, &rig.config, paths, true).unwrap();
    for pass in 0..20 {
        let mut seen = Vec::new();
        while let Some(placed) = images.advance().unwrap() {
            let read = read_back(&rig.target, &batch, shape, 2).unwrap();
            seen.extend(placed.into_iter().zip(read).map(|(placed, read)| placed.map(|_| read.0)));
        }
        assert_eq!(seen.len(), 5);
        assert!(seen[1].as_ref().unwrap_err().to_string().contains("1.bmp"));
        assert!([0, 2, 3, 4].iter().all(|&at| *seen[at].as_ref().unwrap() == pictures[at]));
        if pass == 0 {
            std::fs::remove_dir_all(rig.folder.path()).unwrap();
        }
    }
}

#[test]
fn an_image_that_vanishes_is_named() {
    let mut rig = Rig::new(DETECTOR, "");
    rig.add(&noise(8, 8, 0), &[]);
    rig.samples[0].image = "gone.png".into();
    for spare_bytes in [0, ROOMY] {
        let error = rig.feeder(&rig.batch(6), 1, &[0], spare_bytes).advance().unwrap_err();
        assert!(format!("{error:#}").starts_with("gone.png: cannot open the image"), "{error}");
    }
}
