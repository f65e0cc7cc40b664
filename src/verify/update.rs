//! The optimisers, and the guard against values that are not finite.

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::{Case, Expected, Extent, Noise, Rig};
use crate::config::{Optimizer, Train};
use crate::ops::Clock;
use crate::ops::update::{self, Arenas, Record, Role, Segment};

const LEN: usize = 17_024;
const NAMES: [&str; 5] = ["values", "first moment", "second moment", "average", "shadow"];

const fn segment(offset: usize, len: usize, role: Role, rate: f32) -> Segment {
    Segment { layer: 0, offset, len, role, rate, first_step: CLOCK.step }
}

/// With gaps between them, which no update may touch.
const SEGMENTS: [Segment; 5] = [
    segment(64, 64, Role::Vector, 1.0),
    segment(128, 128, Role::Rolling { fresh: false }, 1.0),
    segment(320, 64, Role::Rolling { fresh: true }, 3.0),
    segment(384, 16_448, Role::Weights, 1.0),
    segment(16_896, 64, Role::Weights, 0.25),
];

const CLOCK: Clock = Clock {
    step: 7,
    seen: 0,
    seed: 0,
    first_sample: 0,
    accumulate: 0,
    rate: 0.5,
    ema: 0.75,
    adam_correction: [1.5, 3.0],
    rolling_weight: [0.0; 2],
    rolling_keep: [0.9, 0.4],
};

struct UpdateCase {
    train: Train,
    /// A place in the gradient arena, and the value that spoils it.
    fault: Option<(usize, f32)>,
}

pub(super) fn cases() -> [impl Case; 6] {
    let sgd = Train { batch: 6, momentum: 0.9, decay: 0.05, ..Train::default() };
    let train =
        |optimizer| Train { optimizer, beta1: 0.8, beta2: 0.7, epsilon: 0.01, ..sgd.clone() };
    let case = |optimizer, fault| UpdateCase { train: train(optimizer), fault };
    [
        case(Optimizer::Sgd, None),
        case(Optimizer::Adam, None),
        case(Optimizer::AdamW, None),
        case(Optimizer::Sgd, Some((0, f32::INFINITY))),
        case(Optimizer::Sgd, Some((16_831, f32::NAN))),
        case(Optimizer::AdamW, Some((131, -1e30))),
    ]
}

impl UpdateCase {
    fn gradients(&self) -> Vec<f32> {
        let mut gradients: Vec<_> = (0..LEN).map(|at| Noise::new(6).at(at) as f32).collect();
        self.fault.into_iter().for_each(|(at, value)| gradients[at] = value);
        gradients
    }

    /// The new value and moments of one parameter.
    fn step(&self, segment: &Segment, gradient: f64, [w, m, v]: [f64; 3]) -> [f64; 3] {
        let Train { optimizer, momentum, decay, beta1, beta2, epsilon, .. } = self.train;
        let [momentum, decay, beta1, beta2, epsilon, rate] =
            [momentum, decay, beta1, beta2, epsilon, CLOCK.rate * segment.rate].map(f64::from);
        let (batch, shrink) =
            (self.train.batch as f64, decay * w * f64::from(segment.role == Role::Weights));
        let adam = |w: f64, g: f64| {
            let (m, v) = (beta1 * m + (1.0 - beta1) * g, beta2 * v + (1.0 - beta2) * g * g);
            let [first, second] = CLOCK.adam_correction.map(f64::from);
            [w + rate * m * first / ((v * second).sqrt() + epsilon), m, v]
        };
        match (segment.role, optimizer) {
            (Role::Rolling { fresh }, _) => {
                [f64::from(CLOCK.rolling_keep[usize::from(fresh)]) * w + gradient, m, v]
            }
            (_, Optimizer::Sgd) => {
                let u = m + gradient - batch * shrink;
                [w + rate / batch * u, momentum * u, v]
            }
            (_, Optimizer::Adam) => adam(w, gradient - decay * batch * w),
            (_, Optimizer::AdamW) => adam(w - rate * shrink, gradient / batch),
        }
    }
}

impl Case for UpdateCase {
    fn name(&self) -> String {
        let fault = self.fault.map(|(at, value)| format!(" with {value:e} at {at}"));
        format!("update {:?}", self.train.optimizer).to_lowercase() + &fault.unwrap_or_default()
    }

    fn stage(&self, rig: &mut Rig) -> Result<()> {
        let (positive, gradients) = (Noise { centre: 1.0, ..Noise::new(3) }, self.gradients());
        let noises = [Noise::new(1), Noise::new(2), positive, Noise::new(4), rig.stored(5)];
        let [values, first, second, average, shadow] = std::array::from_fn(|at| {
            rig.output(NAMES[at], Extent::row(LEN, LEN), noises[at]).slice()
        });
        let is_sgd = self.train.optimizer == Optimizer::Sgd;
        let arenas = Arenas {
            values,
            shadow: Some(shadow),
            gradients: rig.plan.constant(&gradients),
            moments: if is_sgd { vec![first] } else { vec![first, second] },
            average: Some(average),
        };
        let ring = rig.plan.constant(&[Record::zeroed(); 5]);
        let fault = self.fault.map_or(u32::MAX, |(at, _)| at as u32);
        let loss = gradients[3] / self.train.batch as f32;
        rig.clock = CLOCK;
        rig.plain(|plan| update::update(plan, &self.train, &arenas, &SEGMENTS, ring))?;
        rig.require(move |replay| {
            let record = replay.read::<Record>(ring)?[CLOCK.step as usize % ring.len];
            let is_right = (record.step, record.fault) == (CLOCK.step, fault);
            ensure!(is_right && (record.loss[3] - loss).abs() < 1e-6, "it recorded {record:?}");
            Ok(0.0)
        });
        Ok(())
    }

    fn expected(&self, rig: &Rig, _: usize) -> Vec<Expected> {
        let (mut arenas, gradients) = (NAMES.map(|name| rig[name].values()), self.gradients());
        let ([values, first, second, average, shadow], keep) = (&mut arenas, f64::from(CLOCK.ema));
        for segment in SEGMENTS.iter().filter(|_| self.fault.is_none()) {
            for at in segment.offset..segment.offset + segment.len {
                [values[at], first[at], second[at]] =
                    self.step(segment, gradients[at].into(), [values[at], first[at], second[at]]);
                (average[at], shadow[at]) =
                    (keep * average[at] + (1.0 - keep) * values[at], values[at]);
            }
        }
        let tolerance = |name| if name == "shadow" { rig.tolerances().1 } else { 1e-5 };
        let each = NAMES.into_iter().zip(arenas);
        each.map(|(name, values)| Expected::whole(name, LEN, values, tolerance(name))).collect()
    }
}
