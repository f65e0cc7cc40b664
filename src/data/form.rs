//! How a decoded image's bytes lie.

#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub size: [u32; 2],
    /// With this, they are planes of Y, Cb and Cr, and the last two are halved so often across and
    /// down. Without it, they are rows of RGB.
    pub halvings: Option<[u32; 2]>,
}

impl Form {
    /// Each channel's width, and its number of values.
    pub(super) fn planes(self) -> [(usize, usize); 3] {
        let halved = self.halvings.unwrap_or_default();
        [[0; 2], halved, halved].map(|halved| {
            let [width, height] = [0, 1].map(|at| self.size[at].div_ceil(1 << halved[at]) as usize);
            (width, width * height)
        })
    }

    pub fn bytes(self) -> usize {
        self.planes().iter().map(|(_, values)| values).sum()
    }

    /// Where the three values of a pixel are.
    pub fn places(self, x: usize, y: usize) -> [usize; 3] {
        let [(width, luma), (narrow, chroma), _] = self.planes();
        let Some([across, down]) = self.halvings else {
            return [0, 1, 2].map(|channel| 3 * (y * width + x) + channel);
        };
        let cb = luma + (y >> down) * narrow + (x >> across);
        [y * width + x, cb, cb + chroma]
    }
}
