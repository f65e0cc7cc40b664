//! The one image decoder, so that training, evaluation and detection see the same pixels.

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

/// The most pixels that an image may have.
pub const MAX_PIXELS: u64 = 1 << 27;
/// What the largest image takes uncompressed, with four channels of 16 bits.
const MAX_BYTES: u64 = 8 * MAX_PIXELS;

/// Decodes an image to 8-bit RGB, turned as its EXIF data says. Its content tells the format.
pub fn decode(path: &Path) -> Result<RgbImage> {
    decode_into(path, Vec::new())
}

/// As [`decode`], into `spare` if that is the right size: fresh pages add a tenth to the time.
pub fn decode_into(path: &Path, spare: Vec<u8>) -> Result<RgbImage> {
    let image = read(path).and_then(|bytes| from_bytes(&bytes, spare));
    image.with_context(|| path.display().to_string())
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).context("cannot open the image")?;
    let length = file.metadata()?.len();
    ensure!(length <= MAX_BYTES, "the image has {length} bytes; the limit is {MAX_BYTES}");
    let mut bytes = Vec::with_capacity(length as usize);
    file.take(MAX_BYTES).read_to_end(&mut bytes).context("cannot read the image")?;
    Ok(bytes)
}

pub(super) fn from_bytes(bytes: &[u8], mut spare: Vec<u8>) -> Result<RgbImage> {
    let pixels = || {
        ensure!(!bytes.is_empty(), "the file is empty");
        let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
        ensure!(reader.format() != Some(ImageFormat::Jpeg) || jpeg_ends(bytes), "it is cut short");
        let mut limits = Limits::default();
        limits.max_alloc = Some(MAX_BYTES);
        reader.limits(limits);
        let mut decoder = reader.into_decoder()?;
        let (width, height) = decoder.dimensions();
        ensure!(
            (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
            "it has {width}×{height} pixels; the limit is {MAX_PIXELS}"
        );
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = if decoder.color_type() == ColorType::Rgb8 {
            match decoder.total_bytes() as usize {
                bytes if bytes == spare.len() => spare.fill(0),
                bytes => spare = vec![0; bytes],
            }
            decoder.read_image(&mut spare)?;
            RgbImage::from_raw(width, height, spare).context("its size is inconsistent")?.into()
        } else {
            DynamicImage::from_decoder(decoder)?
        };
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    };
    pixels().context("cannot decode the image")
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
