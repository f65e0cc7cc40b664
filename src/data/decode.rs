//! The one image decoder, so that training, evaluation and detection see the same pixels.

use std::cell::RefCell;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Pixel, RgbImage,
};
use itertools::Itertools;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use super::Form;

/// The most pixels that an image may have.
const MAX_PIXELS: u64 = 1 << 27;
/// What the largest image takes uncompressed, with four channels of 16 bits.
const MAX_BYTES: u64 = 8 * MAX_PIXELS;

const UNDECODABLE: &str = "cannot decode the image";

thread_local! {
    /// For pixels that are only passing through. Fresh pages would add a tenth to the time.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Decodes an image to 8-bit RGB, turned as its EXIF data says. Its content tells the format.
pub fn decode(path: &Path) -> Result<RgbImage> {
    Encoded::with_file(path, |encoded| {
        let size @ [width, height] = encoded.size();
        let mut image = RgbImage::new(width, height);
        encoded.decode(size, false, &mut image).map(|_| image)
    })
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    crate::config::read_bytes(path, MAX_BYTES >> 20).context("cannot open the image")
}

/// An image of which only the header has been decoded.
pub struct Encoded<'a> {
    bytes: &'a [u8],
    decoder: Decoder<'a>,
    /// Its size before it is turned.
    stored: [u32; 2],
    orientation: Orientation,
}

enum Decoder<'a> {
    /// `image` has the same decoder, but copies the file and parses its header three times.
    Jpeg(Box<JpegDecoder<ZCursor<&'a [u8]>>>),
    Other(Box<dyn ImageDecoder + 'a>),
}

impl<'a> Encoded<'a> {
    /// Reads a file for `work`, and names it in any error.
    pub fn with_file<T>(path: &Path, work: impl FnOnce(Encoded) -> Result<T>) -> Result<T> {
        let done = read(path).and_then(|bytes| work(Encoded::new(&bytes)?));
        done.with_context(|| path.display().to_string())
    }

    pub(super) fn new(bytes: &'a [u8]) -> Result<Self> {
        Self::parse(bytes).context(UNDECODABLE)
    }

    fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(!bytes.is_empty(), "the file is empty");
        let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
        let (stored, orientation, decoder);
        if reader.format() == Some(ImageFormat::Jpeg) {
            ensure!(jpeg_ends(bytes), "it is cut short");
            let options = DecoderOptions::default().set_strict_mode(false);
            let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
            let mut jpeg = Box::new(JpegDecoder::new_with_options(ZCursor::new(bytes), options));
            jpeg.decode_headers()?;
            stored = <[_; 2]>::from(jpeg.dimensions().unwrap_or_default()).map(|side| side as u32);
            orientation = jpeg.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
            decoder = Decoder::Jpeg(jpeg);
        } else {
            let mut limits = Limits::default();
            limits.max_alloc = Some(MAX_BYTES);
            reader.limits(limits);
            let mut other = Box::new(reader.into_decoder()?);
            (stored, orientation) = (other.dimensions().into(), other.orientation().ok());
            decoder = Decoder::Other(other);
        }
        let [width, height] = stored;
        ensure!(
            (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
            "it has {width}×{height} pixels; the limit is {MAX_PIXELS}"
        );
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        Ok(Self { bytes, decoder, stored, orientation })
    }

    /// Its width and height once it is turned.
    pub fn size(&self) -> [u32; 2] {
        self.turned(self.stored)
    }

    fn turned(&self, [width, height]: [u32; 2]) -> [u32; 2] {
        use Orientation::*;
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        }
    }

    /// Writes the turned image at `size` to `pixels`, which has three bytes for each. With `partly`,
    /// a JPEG stays in its planes where it can.
    pub fn decode(mut self, size: [u32; 2], partly: bool, pixels: &mut [u8]) -> Result<Form> {
        let (unturned, stored, orientation) = (self.turned(size), self.stored, self.orientation);
        if let Decoder::Jpeg(jpeg) = &mut self.decoder
            && partly
            && (size, orientation) == (stored, Orientation::NoTransforms)
            && let Some(form) = planar_form(jpeg, size)
        {
            let [(wide, luma), (narrow, chroma), _] = form.planes();
            let (y, rest) = pixels.split_at_mut(luma);
            let (cb, cr) = rest.split_at_mut(chroma);
            let (planes, strides) = (&mut [y, cb, cr], [wide, narrow, narrow]);
            if jpeg.raw_output().decode_into_planes_strided(planes, &strides).is_ok() {
                return Ok(form);
            }
            // Only the way to RGB passes over damage.
            self = Self::new(self.bytes)?;
        }
        if unturned == stored {
            self.decoder.read(pixels)?;
        } else {
            self.lend(|whole| resize(whole, stored, pixels, unturned))?;
        }
        // Turning is slow, so it comes after shrinking.
        if orientation != Orientation::NoTransforms {
            let image = RgbImage::from_raw(unturned[0], unturned[1], pixels.to_vec());
            let mut image = DynamicImage::from(image.expect("the pixels are of this size"));
            image.apply_orientation(orientation);
            pixels.copy_from_slice(image.as_bytes());
        }
        Ok(Form { size, halvings: None })
    }

    /// Fails unless the pixels decode. Says whether they have over 8 bits, and use so little of
    /// their range that few levels are left.
    pub fn verify(self) -> Result<bool> {
        const FEWEST_LEVELS: usize = 32;
        let is_deep = matches!(&self.decoder, Decoder::Other(other)
            if other.color_type().bytes_per_pixel() > other.color_type().channel_count());
        let levels = |pixels: &[u8]| {
            let mut used = [false; 256];
            pixels.iter().for_each(|&level| used[usize::from(level)] = true);
            used.into_iter().filter(|&used| used).count()
        };
        self.lend(|pixels| is_deep && levels(pixels) < FEWEST_LEVELS)
    }

    /// Lends `work` the pixels as they are stored.
    fn lend<T>(self, work: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let bytes = 3 * self.stored[0] as usize * self.stored[1] as usize;
        SCRATCH.with_borrow_mut(|scratch| {
            if scratch.len() < bytes {
                *scratch = vec![0; bytes];
            }
            self.decoder.read(&mut scratch[..bytes]).map(|()| work(&scratch[..bytes]))
        })
    }
}

impl Decoder<'_> {
    fn read(self, pixels: &mut [u8]) -> Result<()> {
        match self {
            Self::Jpeg(mut jpeg) => jpeg.decode_into(pixels).context(UNDECODABLE),
            Self::Other(other) if other.color_type() == ColorType::Rgb8 => {
                // A damaged file may leave some pixels as they were.
                pixels.fill(0);
                other.read_image(pixels).context(UNDECODABLE)
            }
            Self::Other(other) => {
                let image = DynamicImage::from_decoder(other).context(UNDECODABLE)?;
                pixels.copy_from_slice(&opaque(image));
                Ok(())
            }
        }
    }
}

/// Drops alpha, unless the whole picture lies in it, as ink of one colour on nothing.
fn opaque(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let Ok(ink) = image.pixels().map(|pixel| pixel.to_rgb()).all_equal_value() else {
        return DynamicImage::from(image).into_rgb8();
    };
    let paper = if ink.to_luma()[0] < 128 { 255 } else { 0 };
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let alpha = u32::from(image[(x, y)][3]);
        ink.map(|value| ((u32::from(value) * alpha + paper * (255 - alpha)) / 255) as u8)
    })
}

/// The planes of a JPEG, if they are of the usual kinds and have at least two values each way.
fn planar_form(jpeg: &mut JpegDecoder<ZCursor<&[u8]>>, size: [u32; 2]) -> Option<Form> {
    jpeg.input_colorspace()
        .filter(|&space| space == ColorSpace::YCbCr && size[0].min(size[1]) > 2)?;
    let planes = jpeg.raw_output().layout()?;
    match planes.map(|plane| [plane.horizontal_sampling_factor, plane.vertical_sampling_factor]) {
        [luma @ [1..=2, 1..=2], [1, 1], [1, 1], [0, 0]] => {
            Some(Form { size, halvings: Some(luma.map(usize::ilog2)) })
        }
        _ => None,
    }
}

/// Resizes as the sampling kernel does, so that a network sees the same texture either way:
/// bilinearly, with the corner pixels aligned and no antialiasing.
fn resize(source: &[u8], from: [u32; 2], pixels: &mut [u8], to: [u32; 2]) {
    // Shares are in fixed point, as conversions to and from floats are slow.
    const WHOLE: u64 = 1 << 24;
    // For each column, and each row: the two that it lies between, and the share of the second.
    let [columns, rows] = [0, 1].map(|axis| {
        let (last, steps) = (u64::from(from[axis] - 1), u64::from(to[axis] - 1).max(1));
        let places = (0..u64::from(to[axis])).map(|at| at * last);
        let pair = |at: u64| [at / steps, at.div_ceil(steps)].map(|at| at as usize);
        Vec::from_iter(places.map(|at| (pair(at), at % steps * WHOLE / steps)))
    });
    let (source, pixels) = (source.as_chunks::<3>().0, pixels.as_chunks_mut::<3>().0);
    let mix = |a: u64, b: u64, share: u64| a * (WHOLE - share) + b * share;
    for (line, (pair, down)) in pixels.chunks_mut(to[0] as usize).zip(rows) {
        let [upper, lower] = pair.map(|row| &source[row * from[0] as usize..][..from[0] as usize]);
        for (pixel, &([left, right], across)) in line.iter_mut().zip(&columns) {
            let [a, b, c, d] = [&upper[left], &upper[right], &lower[left], &lower[right]];
            for (at, value) in pixel.iter_mut().enumerate() {
                let top = mix(a[at].into(), b[at].into(), across);
                let mixed = mix(top, mix(c[at].into(), d[at].into(), across), down);
                *value = ((mixed + WHOLE * WHOLE / 2) / (WHOLE * WHOLE)) as u8;
            }
        }
    }
}

/// Whether an end marker follows the first scan. The decoder fills a missing end with grey.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    // Step over the header segments, which may hold a thumbnail with an end of its own.
    let mut rest = &bytes[2..];
    while let [0xff, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        let length = if marker == 0xff { 1 } else { 2 + u16::from_be_bytes([high, low]) as usize };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == END)
}
