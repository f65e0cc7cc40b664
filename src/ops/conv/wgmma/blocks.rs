//! Cuts a batch of images into boxes of 64 pixels, the rows of one `wgmma`.

use crate::ops::Arg;

/// Pixels along a side of an 8x8 block with its border.
pub const HALO_SIDE: usize = 10;

/// Each array is a width, a height and a number of images.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    whole: [usize; 3],
    /// Powers of two.
    pub size: [usize; 3],
}

/// What the shape of a block is chosen for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// 8x8, to be loaded with a border.
    Halo,
    /// The fewest blocks, and of those the widest.
    Wide,
    /// The fewest, and of those the ones across most images, whose taps can be all padding.
    Deep,
    /// The fewest that give each warp whole 2x2 windows.
    Windows,
}

impl Blocks {
    pub fn new(whole: [usize; 3], cut: Cut) -> Self {
        let bits = (0..=6)
            .rev()
            .flat_map(|width| (0..=6 - width).rev().map(move |height| (width, height)));
        let all = bits.map(|(width, height)| Self {
            whole,
            size: [1 << width, 1 << height, 64 >> (width + height)],
        });
        let rank = |blocks: &Self| {
            let [width, height, images] = blocks.size;
            match cut {
                Cut::Halo => (blocks.size != [8, 8, 1], 0, 0),
                Cut::Wide => (false, blocks.count(), 0),
                Cut::Deep => (false, blocks.count(), 64 / images),
                Cut::Windows => (!(2..=8).contains(&width) || height < 2, blocks.count(), 0),
            }
        };
        all.min_by_key(rank).expect("there are 28 shapes")
    }

    pub fn counts(&self) -> [usize; 3] {
        std::array::from_fn(|axis| self.whole[axis].div_ceil(self.size[axis]))
    }

    pub fn count(&self) -> usize {
        self.counts().iter().product()
    }

    /// The box that a block loads.
    pub fn loaded(&self, halo: bool) -> [usize; 3] {
        if halo { [HALO_SIDE, HALO_SIDE, 1] } else { self.size }
    }

    /// The box of the 16 consecutive pixels that one warp has.
    pub fn quarter(&self) -> [usize; 3] {
        let width = self.size[0].min(16);
        let height = self.size[1].min(16 / width);
        [width, height, 16 / width / height]
    }
}

/// The `Blocks` of `blocks.cl`.
impl From<Blocks> for Arg {
    fn from(blocks: Blocks) -> Self {
        let ([across, down, _], [width, height, _]) = (blocks.counts(), blocks.size);
        crate::fields![width.ilog2(), height.ilog2(), across, down, blocks.count()]
    }
}
