//! Labelled boxes on images, and sheets of such images.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result};
use embedded_graphics::mono_font::{MonoTextStyleBuilder, iso_8859_1 as fonts};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::primitives::{PrimitiveStyle, Rectangle};
use embedded_graphics::text::{Baseline, Text};
use image::imageops::FilterType;
use image::{DynamicImage, Rgb, RgbImage};
use jpeg_encoder::{ColorType, Encoder};

use crate::data::Bounds;
use crate::eval::Detection;
use crate::report::printable;

/// The longer side of an image on a sheet, and the space around it.
const TILE: u32 = 320;
const GAP: u32 = 4;
/// Lines and letters double in size for each multiple of this side.
const PLAIN_SIDE: u32 = 1200;

/// A bright colour for each class. Steps of the golden angle keep neighbours' hues apart.
pub fn class_color(class: usize) -> [u8; 3] {
    let hue = (class as f64 * 0.381_966 + 0.3).fract() * 6.0;
    [5.0, 3.0, 1.0].map(|shift| {
        let sector = (hue + shift) % 6.0;
        (240.0 - 180.0 * sector.min(4.0 - sector).clamp(0.0, 1.0)) as u8
    })
}

/// An image to draw on.
pub struct Canvas {
    image: RgbImage,
    /// Image pixels along the side of one drawn pixel.
    zoom: u32,
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        Size::new(self.image.width() / self.zoom, self.image.height() / self.zoom)
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(
        &mut self,
        all: I,
    ) -> Result<(), Infallible> {
        let (frame, zoom) = (self.bounding_box(), self.zoom);
        for Pixel(at, color) in all.into_iter().filter(|pixel| frame.contains(pixel.0)) {
            for dot in 0..zoom * zoom {
                let (x, y) = (at.x as u32 * zoom + dot % zoom, at.y as u32 * zoom + dot / zoom);
                self.image.put_pixel(x, y, Rgb([color.r(), color.g(), color.b()]));
            }
        }
        Ok(())
    }
}

impl Canvas {
    pub fn new(image: RgbImage) -> Self {
        Self { zoom: image.width().min(image.height()) / PLAIN_SIDE + 1, image }
    }

    /// The image at the size that it has on a sheet.
    pub fn tile(image: RgbImage) -> Self {
        Self::new(DynamicImage::from(image).resize(TILE, TILE, FilterType::Triangle).into_rgb8())
    }

    /// Tiles in rows, about as many across as down.
    pub fn sheet(tiles: &[Self]) -> Self {
        let columns = (tiles.len() as f32).sqrt().ceil().max(1.0) as u32;
        let rows = (tiles.len() as u32).div_ceil(columns);
        let cell = tiles.iter().fold(Size::zero(), |cell, tile| cell.component_max(tile.size()));
        let (width, height) = (cell.width + GAP, cell.height + GAP);
        let mut sheet = RgbImage::new(columns * width + GAP, rows * height + GAP);
        for (tile, at) in tiles.iter().zip(0..) {
            let (x, y) = (at % columns * width + GAP, at / columns * height + GAP);
            image::imageops::replace(&mut sheet, &tile.image, x.into(), y.into());
        }
        Self::new(sheet)
    }

    /// The part of a box that is in the image.
    fn place(&self, bounds: Bounds) -> Rectangle {
        let last = self.size().saturating_sub(Size::new(1, 1));
        let corners = bounds.corners().map(|edge| edge.clamp(0.0, 1.0));
        let along = |edge: usize, last: u32| (corners[edge] * last as f32).round() as i32;
        let point = |edge| Point::new(along(edge, last.width), along(edge + 1, last.height));
        Rectangle::with_corners(point(0), point(2))
    }

    pub fn outline(&mut self, bounds: Bounds, [r, g, b]: [u8; 3], width: u32) {
        let style = PrimitiveStyle::with_stroke(Rgb888::new(r, g, b), width);
        let Ok(()) = self.place(bounds).into_styled(style).draw(self);
    }

    /// Writes on the top edge of a box, or as near to it as fits in the image.
    pub fn label(&mut self, bounds: Bounds, text: &str, [r, g, b]: [u8; 3]) {
        let font = if self.size().width > TILE { &fonts::FONT_7X13 } else { &fonts::FONT_6X10 };
        let is_dark = 3 * u32::from(r) + 6 * u32::from(g) + u32::from(b) < 1250;
        let style = (MonoTextStyleBuilder::new().font(font))
            .text_color(if is_dark { Rgb888::WHITE } else { Rgb888::BLACK })
            .background_color(Rgb888::new(r, g, b));
        let text = printable(text);
        let mut text = Text::with_baseline(&text, Point::zero(), style.build(), Baseline::Top);
        let size = text.bounding_box().size;
        let above = self.place(bounds).top_left - size.y_axis();
        text.position = above.component_min(Point::zero() + self.size().saturating_sub(size));
        text.position = text.position.component_max(Point::zero());
        let Ok(_) = text.draw(self);
    }

    /// Draws boxes in their classes' colours with `text`, the first on top.
    pub fn boxes(&mut self, boxes: &[Detection], text: impl Fn(&Detection) -> String) {
        for found in boxes.iter().rev() {
            self.outline(found.bounds, class_color(found.class), 2);
        }
        for found in boxes.iter().rev() {
            self.label(found.bounds, &text(found), class_color(found.class));
        }
    }

    pub fn detections(&mut self, detections: &[Detection], names: &[String]) {
        self.boxes(detections, |found| format!("{} {:.2}", names[found.class], found.score));
    }

    /// Saves as a JPEG. The encoder in `image` takes several times as long.
    pub fn save(&self, path: &Path) -> Result<()> {
        let save = || -> Result<()> {
            let (mut bytes, (width, height)) = (Vec::new(), self.image.dimensions());
            let (width, height) = (width.try_into()?, height.try_into()?);
            let mut encoder = Encoder::new(&mut bytes, 85);
            encoder.add_app_segment(15, crate::data::DRAWN.into())?;
            encoder.encode(&self.image, width, height, ColorType::Rgb)?;
            Ok(std::fs::write(path, bytes)?)
        };
        save().with_context(|| format!("cannot write {}", path.display()))
    }
}
