//! The table of layer types: each one's fields, its keys with their defaults, its `.cfg` spelling
//! and its shape. What it does is in `net::layers`.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use strum::{EnumIter, IntoStaticStr};

use super::darknet::{Key, Type::*};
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
        filters: Option<usize> = key(None, Auto(CHANNELS));
        size: usize = key(if for_head.is_some() { 1 } else { 3 }, WINDOW);
        stride: usize = key(1, WINDOW);
        /// Zeros on each side, counted in taps: `padding * dilation` pixels.
        padding: usize = key(*size / 2, PADDING);
        groups: usize = key(1, CHANNELS);
        dilation: usize = key(1, WINDOW);
        batch_norm: bool = key(for_head.is_none(), Flag);
        activation: Activation = key(for_head.unwrap_or(Activation::Leaky), Named);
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
        outputs: Option<usize> = key(None, Auto(CHANNELS));
        batch_norm: bool = key(false, Flag);
        activation: Activation = key(for_head.unwrap_or(Activation::Leaky), Named);
    }
}

keys! {
    #[derive(Copy)]
    struct MaxPool(k) {
        stride: usize = key(2, WINDOW);
        size: usize = key(*stride, WINDOW);
        /// The total over both sides.
        padding: usize = key(*size - 1, 0..=2 * (*size - 1));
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
            Self::Dropout { probability } => k.key("probability", probability, 0.2, BELOW_ONE),
            Self::Route { layers, groups, group_id } => {
                k.required("layers", layers, List(INDEX));
                k.ensure((1..=limits::ROUTED).contains(&layers.len()), "layers", || {
                    format!("a route takes 1 to {} layers", limits::ROUTED)
                });
                k.key("groups", groups, 1, CHANNELS);
                k.key("group_id", group_id, 0, 0..=*groups - 1);
            }
            Self::Shortcut { from, activation } => {
                k.required("from", from, INDEX);
                k.key("activation", activation, Activation::Linear, Named);
            }
            Self::Upsample { stride, scale } => {
                k.key("stride", stride, 2, WINDOW);
                k.key("scale", scale, 1.0, -1e6..=1e6);
            }
            Self::Reorg { stride } => k.key("stride", stride, 2, WINDOW),
            Self::Softmax(softmax) => softmax.keys(k),
            Self::Region(region) => region.keys(k),
            Self::Yolo(yolo) => yolo.keys(k, anchors),
        }
    }

    /// Darknet's names for the layer's section, and its keys there.
    pub(super) fn darknet(&self) -> (&'static [&'static str], &'static [Key]) {
        match self {
            Self::Conv(_) => (
                &["convolutional", "conv"],
                &[
                    ("batch_normalize", "batch_norm", Int, "0"),
                    ("filters", "filters", Int, "1"),
                    ("size", "size", Int, "1"),
                    ("stride", "stride", Int, ""),
                    ("pad", "", Int, ""),
                    ("padding", "padding", Int, "0"),
                    ("groups", "groups", Int, ""),
                    ("dilation", "dilation", Int, ""),
                    ("activation", "activation", Word, "logistic"),
                ],
            ),
            Self::Connected(_) => (
                &["connected", "conn"],
                &[
                    ("batch_normalize", "batch_norm", Int, ""),
                    ("output", "outputs", Int, "1"),
                    ("activation", "activation", Word, "logistic"),
                ],
            ),
            Self::MaxPool(_) => (
                &["maxpool", "max"],
                &[
                    ("size", "size", Int, ""),
                    ("stride", "stride", Int, "1"),
                    ("padding", "padding", Int, ""),
                ],
            ),
            Self::AvgPool => (&["avgpool", "avg"], &[]),
            Self::Dropout { .. } => (&["dropout"], &[("probability", "probability", Float, "")]),
            Self::Route { .. } => (
                &["route"],
                &[
                    ("layers", "layers", Ints, ""),
                    ("groups", "groups", Int, ""),
                    ("group_id", "group_id", Int, ""),
                ],
            ),
            Self::Shortcut { .. } => (
                &["shortcut"],
                &[("from", "from", Int, ""), ("activation", "activation", Word, "")],
            ),
            Self::Upsample { .. } => {
                (&["upsample"], &[("stride", "stride", Int, ""), ("scale", "scale", Float, "")])
            }
            Self::Reorg { .. } => (&["reorg"], &[("stride", "stride", Int, "1")]),
            Self::Softmax(_) => (
                &["softmax", "soft"],
                &[("groups", "groups", Int, ""), ("temperature", "temperature", Float, "")],
            ),
            Self::Region(_) => (&["region"], Region::DARKNET),
            Self::Yolo(_) => (&["yolo"], Yolo::DARKNET),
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
