//! The table of layer types: each one's fields, its keys with their defaults, its `.cfg` spelling
//! and its shape. What it does is in `net::layers`.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use strum::{EnumIter, IntoStaticStr};

use super::{keys::*, rule::*, shapes::Place, *};

const CHANNELS: RangeInclusive<usize> = 1..=limits::CHANNELS;
const WINDOW: RangeInclusive<usize> = 1..=1024;
const PADDING: RangeInclusive<usize> = 0..=1024;
const INDEX: RangeInclusive<isize> = -(limits::LAYERS as isize)..=limits::LAYERS as isize;

#[derive(Clone, Debug, Default, PartialEq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum LayerKind {
    Conv(Conv),
    Connected(Connected),
    MaxPool(MaxPool),
    /// The mean of each channel over the whole image.
    #[default]
    AvgPool,
    Dropout {
        probability: f32,
    },
    /// Concatenates the `group_id`-th of `groups` equal slices of each source.
    Route {
        layers: Vec<isize>,
        groups: usize,
        group_id: usize,
    },
    Shortcut {
        from: isize,
        activation: Activation,
    },
    Upsample {
        stride: usize,
        scale: f32,
    },
    Reorg {
        stride: usize,
    },
    Softmax(Softmax),
    Region(Region),
    Yolo(Yolo),
}

keys! {
    struct Conv(k, for_head: Option<Activation>) {
        /// `None` before a head, which determines it.
        filters: Option<usize> = key(None, auto(CHANNELS)).cfg("filters=1");
        size: usize = key(if for_head.is_some() { 1 } else { 3 }, WINDOW).cfg("size=1");
        stride: usize = key(1, WINDOW).cfg("stride");
        /// Zeros on each side, counted in taps: `padding * dilation` pixels.
        padding: usize = key(*size / 2, PADDING).cfg("padding=0");
        groups: usize = key(1, CHANNELS).cfg("groups");
        dilation: usize = key(1, WINDOW).cfg("dilation");
        batch_norm: bool = key(for_head.is_none(), flag()).cfg("batch_normalize=0");
        activation: Activation = key(for_head.unwrap_or(Activation::Leaky), named())
            .cfg("activation=logistic");
    } then {
        if *size == 1 {
            *dilation = 1;
        }
        k.ensure(*dilation == 1 || 2 * *padding + 1 == *size, "dilation", || {
            "dilation needs an odd size and a padding of size / 2".into()
        });
    }
}

keys! {
    struct Connected(k, for_head: Option<Activation>) {
        /// `None` before a head, which determines it.
        outputs: Option<usize> = key(None, auto(CHANNELS)).cfg("output=1");
        batch_norm: bool = key(false, flag()).cfg("batch_normalize");
        activation: Activation = key(for_head.unwrap_or(Activation::Leaky), named())
            .cfg("activation=logistic");
    }
}

keys! {
    #[derive(Copy)]
    struct MaxPool(k) {
        stride: usize = key(2, WINDOW).cfg("stride=1");
        size: usize = key(*stride, WINDOW).cfg("size");
        /// The total over both sides.
        padding: usize = key(*size - 1, 0..=2 * (*size - 1)).cfg("padding");
    }
}

impl LayerKind {
    /// The layer's `type`.
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// `for_head` is the activation that a head wants, if this layer makes its input. `anchors` are
    /// those of the yolo head before.
    pub(super) fn keys(
        &mut self,
        k: &mut Keys,
        for_head: Option<Activation>,
        anchors: Option<&[[f32; 2]]>,
    ) {
        match self {
            Self::Conv(conv) => conv.keys(k, for_head),
            Self::Connected(connected) => connected.keys(k, for_head),
            Self::MaxPool(pool) => pool.keys(k),
            Self::AvgPool => {}
            Self::Dropout { probability } => {
                k.key("probability", probability, 0.2, BELOW_ONE).cfg("probability")
            }
            Self::Route { layers, groups, group_id } => {
                k.required("layers", layers, list(INDEX)).cfg("layers");
                k.ensure((1..=limits::ROUTED).contains(&layers.len()), "layers", || {
                    format!("a route takes 1 to {} layers", limits::ROUTED)
                });
                k.key("groups", groups, 1, CHANNELS).cfg("groups");
                k.key("group_id", group_id, 0, 0..=*groups - 1).cfg("group_id");
            }
            Self::Shortcut { from, activation } => {
                k.required("from", from, INDEX).cfg("from");
                k.key("activation", activation, Activation::Linear, named()).cfg("activation");
            }
            Self::Upsample { stride, scale } => {
                k.key("stride", stride, 2, WINDOW).cfg("stride");
                k.key("scale", scale, 1.0, -1e6..=1e6).cfg("scale");
            }
            Self::Reorg { stride } => k.key("stride", stride, 2, WINDOW).cfg("stride=1"),
            Self::Softmax(softmax) => softmax.keys(k),
            Self::Region(region) => region.keys(k),
            Self::Yolo(yolo) => yolo.keys(k, anchors),
        }
    }

    /// If the layer reads others than the one before it: the key that names them, and all it reads.
    pub(super) fn sources(&self) -> Option<(&'static str, Vec<isize>)> {
        match self {
            Self::Route { layers, .. } => Some(("layers", layers.clone())),
            Self::Shortcut { from, .. } => Some(("from", vec![-1, *from])),
            _ => None,
        }
    }

    /// `sources` are the layers read, and `input` is the first one's shape or the image's.
    pub(super) fn output(
        &self,
        place: &Place,
        input: Shape,
        sources: &[(usize, Shape)],
    ) -> Result<Shape> {
        let Shape { width, height, channels } = input;
        Ok(match self {
            Self::Conv(conv) => {
                let filters = place.stated(conv.filters, "filters")?;
                place.share(conv.groups, channels, "input channels")?;
                place.share(conv.groups, filters, "filters")?;
                place.slide(input, conv.size, conv.stride, 2 * conv.padding, filters)?
            }
            Self::Connected(connected) => {
                Shape { width: 1, height: 1, channels: place.stated(connected.outputs, "outputs")? }
            }
            Self::MaxPool(pool) => {
                place.slide(input, pool.size, pool.stride, pool.padding, channels)?
            }
            Self::AvgPool => Shape { width: 1, height: 1, channels },
            &Self::Route { groups, .. } => {
                sources.array_windows().try_for_each(|&pair| place.join("layers", pair, 1))?;
                let shares = sources.iter().map(|(source, shape)| {
                    place.share(groups, shape.channels, &format!("channels from layer {source}"))
                });
                Shape { channels: shares.sum::<Result<_>>()?, ..input }
            }
            // `from` may be a whole number of times larger, as in a ResNet.
            Self::Shortcut { .. } => {
                let factor = (sources[1].1.width / width).max(1);
                place.join("from", [sources[0], sources[1]], factor).map(|()| input)?
            }
            &Self::Upsample { stride, .. } => {
                Shape { width: width * stride, height: height * stride, channels }
            }
            &Self::Reorg { stride } => {
                let area = stride * stride;
                ensure!(
                    width % stride + height % stride + channels % area == 0,
                    "{} reads {input}; expected sides that {stride} divides and channels that \
                     {area} divides",
                    place.at("stride")
                );
                Shape { width: width / stride, height: height / stride, channels: channels * area }
            }
            Self::Softmax(softmax) => {
                place.share(softmax.groups, channels, "classes").map(|_| input)?
            }
            Self::Dropout { .. } | Self::Region(_) | Self::Yolo(_) => input,
        })
    }
}
