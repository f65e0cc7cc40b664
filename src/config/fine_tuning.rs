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
