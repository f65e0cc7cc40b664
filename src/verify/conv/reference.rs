//! A convolution's three passes in float64, one value at a time.

use crate::config::Shape;
use crate::ops::conv::ConvShape;

pub struct Reference<'a> {
    pub shape: ConvShape,
    /// Of x, the weights and δy, by their index without padding.
    pub values: [&'a (dyn Fn(usize) -> f64 + Sync); 3],
}

impl Reference<'_> {
    /// The input pixel that a tap of an output pixel reads, unless that is padding.
    fn tapped(&self, output: Shape, pixel: usize, tap: usize) -> Option<usize> {
        let ConvShape { input, size, stride, padding, dilation, .. } = self.shape;
        let along = |at: usize, tap: usize, len: usize| {
            (at * stride + tap * dilation).checked_sub(padding).filter(|at| *at < len)
        };
        let row = along(pixel / output.width % output.height, tap / size, input.height)?;
        let column = along(pixel % output.width, tap % size, input.width)?;
        Some((pixel / output.width / output.height * input.height + row) * input.width + column)
    }

    /// The channels and the filters of a group.
    fn group(&self) -> (usize, usize) {
        (self.shape.input.channels / self.shape.groups, self.shape.filters / self.shape.groups)
    }

    fn x(&self, pixel: usize, filter: usize, channel: usize) -> f64 {
        let (channels, filters) = self.group();
        self.values[0](pixel * self.shape.input.channels + filter / filters * channels + channel)
    }

    fn weight(&self, filter: usize, tap: usize, channel: usize) -> f64 {
        self.values[1](match self.shape.groups {
            1 => (filter * self.shape.taps() + tap) * self.group().0 + channel,
            _ => (tap * self.group().0 + channel) * self.shape.filters + filter,
        })
    }

    fn dy(&self, pixel: usize, filter: usize) -> f64 {
        self.values[2](pixel * self.shape.filters + filter)
    }

    pub fn forward(&self, pixel: usize, filter: usize) -> f64 {
        let mut sum = 0.0;
        for tap in 0..self.shape.taps() {
            let Some(source) = self.tapped(self.shape.output(), pixel, tap) else { continue };
            for channel in 0..self.group().0 {
                sum += self.x(source, filter, channel) * self.weight(filter, tap, channel);
            }
        }
        sum
    }

    pub fn input_gradient(&self, pixel: usize, channel: usize) -> f64 {
        let ConvShape { input, size, stride, padding, dilation, .. } = self.shape;
        let ((channels, filters), output) = (self.group(), self.shape.output());
        let along = |at: usize, tap: usize, len: usize| {
            let reach = (at + padding).checked_sub(tap * dilation)?;
            (reach.is_multiple_of(stride) && reach / stride < len).then_some(reach / stride)
        };
        let (image, mut sum) = (pixel / input.width / input.height, 0.0);
        for tap in 0..self.shape.taps() {
            let row = along(pixel / input.width % input.height, tap / size, output.height);
            let column = along(pixel % input.width, tap % size, output.width);
            let Some((row, column)) = row.zip(column) else { continue };
            let reader = (image * output.height + row) * output.width + column;
            for filter in (channel / channels * filters..).take(filters) {
                sum += self.dy(reader, filter) * self.weight(filter, tap, channel % channels);
            }
        }
        sum
    }

    /// Of the weight at this row and column of the device's layout.
    pub fn weight_gradient(&self, row: usize, column: usize) -> f64 {
        let (taps, channels, output) = (self.shape.taps(), self.group().0, self.shape.output());
        let (filter, tap, channel) = match self.shape.groups {
            1 => (row / taps, row % taps, column),
            _ => (column, row / channels, row % channels),
        };
        let term = |pixel| {
            Some(self.x(self.tapped(output, pixel, tap)?, filter, channel) * self.dy(pixel, filter))
        };
        (0..self.shape.output_pixels()).filter_map(term).sum()
    }
}
