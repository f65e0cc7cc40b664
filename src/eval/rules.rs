//! The settings of an evaluation, which are also the options of `trainer eval`.

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Rules {
    /// Score the detections over this
    #[arg(long, default_value_t = Rules::DARKNET.threshold, value_parser = fraction)]
    pub threshold: f32,
    /// Suppress a box that overlaps a better one by more than this
    #[arg(long, default_value_t = Rules::DARKNET.nms, value_parser = fraction)]
    pub nms: f32,
    /// The score over which a detection counts for precision, recall, F1 and the pictures
    #[arg(long, default_value_t = Rules::DARKNET.confidence, value_parser = fraction)]
    pub confidence: f32,
    /// Darknet's protocol: the IoU over which a detection hits
    #[arg(long, default_value_t = Rules::DARKNET.iou, value_parser = fraction)]
    pub iou: f32,
    /// Darknet's protocol: average precision at this many recalls; 0 takes the area
    #[arg(long, default_value_t = Rules::DARKNET.points, value_parser = points)]
    pub points: usize,
}

impl Rules {
    pub const DARKNET: Self =
        Self { threshold: 0.005, nms: 0.45, confidence: 0.25, iou: 0.5, points: 0 };
}

pub fn fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|x| (0.0..=1.0).contains(x)).ok_or("expected a number from 0 to 1")
}

pub fn points(text: &str) -> Result<usize, &'static str> {
    let points = text.parse().ok().filter(|points| matches!(points, 0 | 2..=10_001));
    points.ok_or("expected 0, or a number from 2 to 10001")
}
