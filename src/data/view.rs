//! Where an image lands in a network's input.

use super::{Bounds, Task};
use crate::config::Shape;

/// Shows a window of an image in a frame of the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    /// The window's centre and size, in fractions of the image. It may reach outside.
    pub centre: [f64; 2],
    pub window: [f64; 2],
    /// The window's turn about its centre, in radians.
    pub angle: f64,
    pub flip: [bool; 2],
    /// The frame's top left corner and size, in pixels of the input. It may reach outside.
    pub corner: [f64; 2],
    pub frame: [f64; 2],
}

/// How a whole image is brought to the input's size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Stretch,
    /// All of the image, centred on grey.
    Letterbox,
    /// The centre of the image, filling the input.
    Crop,
}

impl Fit {
    pub fn new(task: Task, letterbox: bool) -> Self {
        match task {
            _ if letterbox => Self::Letterbox,
            Task::Detect => Self::Stretch,
            Task::Classify => Self::Crop,
        }
    }
}

impl View {
    /// The view of an image of `size` without augmentation. Sizes round down, as Darknet's do.
    pub fn plain(fit: Fit, size: [u32; 2], input: Shape) -> Self {
        let [width, height] = size.map(i64::from);
        let whole @ [across, down] = [input.width as i64, input.height as i64];
        let frame = match fit {
            Fit::Stretch => whole,
            _ if (across * height < down * width) == (fit == Fit::Letterbox) => {
                [across, (height * across / width).max(1)]
            }
            _ => [(width * down / height).max(1), down],
        };
        let corner = [0, 1].map(|axis| ((whole[axis] - frame[axis]) / 2) as f64);
        let frame = frame.map(|side| side as f64);
        Self { centre: [0.5; 2], window: [1.0; 2], angle: 0.0, flip: [false; 2], corner, frame }
    }

    fn sign(&self, axis: usize) -> f64 {
        if self.flip[axis] { -1.0 } else { 1.0 }
    }

    /// The rows that take a pixel `[x, y, 1]` of the input to one of an image of `size`. The
    /// corner pixels of the frame and of the window are aligned.
    pub fn pixel_map(&self, size: [u32; 2]) -> [[f64; 3]; 2] {
        let size = size.map(f64::from);
        let step = [0, 1].map(|axis| {
            let span = (self.window[axis] * size[axis] - 1.0).max(1e-3);
            self.sign(axis) * span / (self.frame[axis] - 1.0).max(1.0)
        });
        let middle = [0, 1].map(|axis| self.corner[axis] + (self.frame[axis] - 1.0) / 2.0);
        let (sin, cos) = self.angle.sin_cos();
        [(0, cos, -sin), (1, sin, cos)].map(|(axis, a, b)| {
            let (x, y) = (a * step[0], b * step[1]);
            [x, y, self.centre[axis] * size[axis] - 0.5 - x * middle[0] - y * middle[1]]
        })
    }

    /// Takes boxes of an image of `size` to left, top, right and bottom in pixels of the input.
    /// A turned box bounds the ellipse inside the original, which fits most objects better than
    /// its corners do.
    pub fn box_map(&self, size: [u32; 2]) -> impl Fn(Bounds) -> [f64; 4] {
        let (size, (sin, cos)) = (size.map(f64::from), self.angle.sin_cos());
        move |Bounds { x, y, w, h }| {
            let [x, y] =
                [(0, x), (1, y)].map(|(axis, at)| (f64::from(at) - self.centre[axis]) * size[axis]);
            let [w, h] = [f64::from(w) * size[0], f64::from(h) * size[1]];
            let [[left, right], [top, bottom]] =
                [(0, cos, sin), (1, -sin, cos)].map(|(axis, a, b)| {
                    let scale = self.frame[axis] / (self.window[axis] * size[axis]);
                    let middle = self.corner[axis] + self.frame[axis] / 2.0;
                    let centre = middle + self.sign(axis) * scale * (a * x + b * y);
                    let half = scale * ((a * w).powi(2) + (b * h).powi(2)).sqrt() / 2.0;
                    [centre - half, centre + half]
                });
            [left, top, right, bottom]
        }
    }

    /// The frame of a [`Self::plain`] view, in fractions of the input.
    pub fn frame_in(&self, input: Shape) -> Bounds {
        let whole = [input.width as f64, input.height as f64];
        let [x, y] = [0, 1].map(|a| ((self.corner[a] + self.frame[a] / 2.0) / whole[a]) as f32);
        let [w, h] = [0, 1].map(|axis| (self.frame[axis] / whole[axis]) as f32);
        Bounds { x, y, w, h }
    }
}
