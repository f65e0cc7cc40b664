//! Defaults for fine-tuning, whose schedules are far shorter than Darknet's were chosen for.

use super::{Config, LayerKind};

impl Config {
    /// Changes three defaults, and logs the changes. Without a long burn-in a fresh yolo head
    /// diverges if it sees an object in half of its cells, or if its box gradient has no bound.
    /// And rolling statistics that average over much of the run describe weights long gone.
    pub fn suit_fine_tuning(&mut self) {
        const OBJECTNESS: f32 = 0.01;
        const MAX_DELTA: f32 = 5.0;
        /// The statistics average over at most the schedule divided by this.
        const WINDOWS: f32 = 20.0;
        let mut changes = Vec::new();
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let LayerKind::Yolo(yolo) = &mut layer.kind else { continue };
            let objectness = ("initial_objectness", &mut yolo.initial_objectness, OBJECTNESS);
            for (key, field, value) in [objectness, ("max_delta", &mut yolo.max_delta, MAX_DELTA)] {
                let key = format!("layers.{index}.{key}");
                if *field != value && !self.source.states(&key) {
                    *field = value;
                    changes.push(format!("{key}={value}"));
                }
            }
        }
        let rate = (WINDOWS / self.train.steps as f32).min(0.1);
        if rate > self.train.rolling_rate && !self.source.states("train.rolling_rate") {
            self.train.rolling_rate = rate;
            changes.push(format!("train.rolling_rate={rate}"));
        }
        if !changes.is_empty() {
            log::info!("to suit fine-tuning, {}; `--set` overrides", changes.join(", "));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_user_left_unsaid_changes() {
        let text = "[net]\nwidth=32\nheight=32\nchannels=3\nburn_in=9\nmax_batches=400\n\
                    [conv]\nfilters=6\n[yolo]\nclasses=1\nanchors=4,4";
        let suited = |settings: &[&str]| {
            let settings: Vec<_> = settings.iter().map(|&setting| setting.into()).collect();
            let mut config = Config::parse(text, "x.cfg", &settings).unwrap();
            config.suit_fine_tuning();
            let LayerKind::Yolo(yolo) = &config.layers[1].kind else { panic!() };
            assert_eq!(yolo.max_delta, 5.0);
            (yolo.initial_objectness, config.train.rolling_rate)
        };
        assert_eq!(suited(&[]), (0.01, 0.05));
        assert_eq!(suited(&["train.steps=9000"]), (0.01, 0.01));
        let stated = ["train.rolling_rate=0.01", "layers.1.initial_objectness=0.5"];
        assert_eq!(suited(&stated), (0.5, 0.01));
    }
}
