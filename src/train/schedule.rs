//! What changes from step to step: the learning rate, the averages' rates and the images seen.

use std::f64::consts::PI;

use crate::config::{Policy, Train};
use crate::ops::Clock;

/// The learning rate of update number `step`, counted from 1.
pub fn learning_rate(train: &Train, step: u64) -> f32 {
    let (base, t) = (f64::from(train.learning_rate), step as f64);
    if step < train.warmup {
        return (base * (t / train.warmup as f64).powf(train.warmup_power.into())) as f32;
    }
    let descend =
        |floor: f64, share: f64| floor + (base - floor) * (1.0 + (PI * share).cos()) / 2.0;
    let rate = match train.policy {
        Policy::Constant => base,
        Policy::Cosine { final_share } => {
            let length = train.steps.saturating_sub(train.warmup).max(1);
            descend(base * f64::from(final_share), (step - train.warmup) as f64 / length as f64)
        }
        Policy::Steps { ref steps, ref scales } => {
            let passed = steps.iter().zip(scales).take_while(|(at, _)| **at <= step as i64);
            passed.fold(base, |rate, (_, &scale)| rate * f64::from(scale))
        }
        Policy::Step { step: period, scale } => {
            base * f64::from(scale).powf((step / period) as f64)
        }
        Policy::Poly { power } => base * (1.0 - t / train.steps as f64).max(0.0).powf(power.into()),
        Policy::Exp { gamma } => base * f64::from(gamma).powf(t),
        Policy::Sigmoid { gamma, step: middle } => {
            base / (1.0 + (f64::from(gamma) * (t - middle as f64)).exp())
        }
        Policy::Sgdr { min, mut cycle, mult } => {
            let mut into = if mult == 1 { step.saturating_sub(1) % cycle + 1 } else { step };
            while into > cycle {
                (into, cycle) = (into - cycle, cycle * mult);
            }
            descend(min.into(), into as f64 / cycle as f64)
        }
    };
    rate as f32
}

/// The step after which Darknet replaces the weights with their average.
pub fn swap_step(train: &Train) -> Option<u64> {
    let step = train.steps.checked_sub(1000)?;
    (train.ema_swap && train.ema > 0.0 && step > train.steps / 2).then_some(step)
}

/// The share of the weight average that a step keeps. At 0 the average is the weights.
fn average_keep(train: &Train, step: u64) -> f32 {
    if !train.ema_swap {
        // Ramps up, so that the average soon forgets the weights that it began with.
        return train.ema.min((1 + step) as f32 / (10 + step) as f32);
    }
    let averaging = step > train.steps / 2 && swap_step(train).is_some_and(|swap| step <= swap);
    if averaging { train.ema } else { 0.0 }
}

/// A clock for each mini-batch of the whole batch, after `seen` images. Any serves the update.
/// `accumulate` is left to the device that runs the mini-batch. Fresh layers began their rolling
/// statistics after the step `fresh_since`.
pub fn clocks(
    train: &Train,
    mini_batch: usize,
    fresh_since: u64,
    step: u64,
    seen: u64,
) -> Vec<Clock> {
    let mut clocks = vec![Clock::default(); train.batch / mini_batch];
    let correction = |beta: f32| (1.0 / (1.0 - f64::from(beta).powf(step as f64))) as f32;
    let common = Clock {
        step: step as u32,
        seed: (train.seed ^ (train.seed >> 32)) as u32,
        rate: learning_rate(train, step),
        ema: average_keep(train, step),
        adam_correction: [train.beta1, train.beta2].map(correction),
        ..Clock::default()
    };
    let earlier = step.saturating_sub(fresh_since + 1) * clocks.len() as u64;
    // Later mini-batches dilute earlier ones, so the weights are found from the last back.
    let mut keep = [1.0; 2];
    for (index, clock) in clocks.iter_mut().enumerate().rev() {
        let first = index * mini_batch;
        let count = (earlier + index as u64 + 1) as f64;
        let rate = f64::from(train.rolling_rate);
        let rates = [rate, rate.max(1.0 / count)];
        let seen = seen.saturating_add((first + mini_batch) as u64);
        *clock = Clock {
            seen: seen.try_into().unwrap_or(u32::MAX),
            first_sample: first as u32,
            rolling_weight: [0, 1].map(|kind| (keep[kind] * rates[kind]) as f32),
            ..common
        };
        keep = [0, 1].map(|kind| keep[kind] * (1.0 - rates[kind]));
    }
    clocks.iter_mut().for_each(|clock| clock.rolling_keep = keep.map(|keep| keep as f32));
    clocks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn train(policy: Policy) -> Train {
        let (learning_rate, rolling_rate) = (2.0, 0.01);
        Train { steps: 100, batch: 4, learning_rate, rolling_rate, policy, ..Train::default() }
    }

    #[test]
    fn each_policy_follows_its_formula() {
        let sgdr = |mult| Policy::Sgdr { min: 1.0, cycle: 10, mult };
        let steps = Policy::Steps { steps: vec![-1, 10, 20], scales: vec![0.5, 10.0, 0.1] };
        let cases = [
            (Policy::Constant, vec![(1, 2.0), (100, 2.0)]),
            (Policy::Cosine { final_share: 0.1 }, vec![(50, 1.1), (100, 0.2)]),
            (steps, vec![(1, 1.0), (9, 1.0), (10, 10.0), (20, 1.0)]),
            (Policy::Step { step: 10, scale: 0.5 }, vec![(9, 2.0), (10, 1.0), (25, 0.5)]),
            (Policy::Poly { power: 2.0 }, vec![(50, 0.5), (100, 0.0)]),
            (Policy::Exp { gamma: 0.5 }, vec![(1, 1.0), (3, 0.25)]),
            (Policy::Sigmoid { gamma: 3f32.ln(), step: 10 }, vec![(10, 1.0), (11, 0.5)]),
            (sgdr(2), vec![(5, 1.5), (10, 1.0), (20, 1.5), (30, 1.0), (50, 1.5)]),
            (sgdr(1), vec![(5, 1.5), (10, 1.0), (15, 1.5), (90, 1.0)]),
        ];
        for (policy, points) in cases {
            for (step, expected) in points {
                let rate = learning_rate(&train(policy.clone()), step);
                assert!((rate - expected).abs() < 1e-6, "{policy:?} at {step}: {rate}");
            }
        }
        let warming = Train { warmup: 10, warmup_power: 2.0, ..train(Policy::Constant) };
        assert_eq!([5, 10].map(|step| learning_rate(&warming, step)), [0.5, 2.0]);
    }

    #[test]
    fn rolling_weights_equal_one_update_after_each_mini_batch() {
        let train = train(Policy::Constant);
        let (mut ours, mut plain, mut count) = ([5.0f32; 2], [5.0f32; 2], 0.0);
        for step in 8..50 {
            let clocks = clocks(&train, 1, 7, step, 0);
            ours = [0, 1].map(|kind| ours[kind] * clocks[0].rolling_keep[kind]);
            for clock in clocks {
                count += 1.0;
                let statistic = f32::sin(count);
                for (kind, rate) in [0.01, f32::max(0.01, 1.0 / count)].into_iter().enumerate() {
                    ours[kind] += clock.rolling_weight[kind] * statistic;
                    plain[kind] += rate * (statistic - plain[kind]);
                }
            }
            assert!((0..2).all(|kind| (ours[kind] - plain[kind]).abs() < 1e-5), "step {step}");
        }
    }

    #[test]
    fn darknets_average_runs_from_half_way_to_its_swap() {
        let darknet = Train { steps: 6000, ema: 0.9, ema_swap: true, ..Train::default() };
        assert_eq!(swap_step(&darknet), Some(5000));
        let keeps = [3000, 3001, 5000, 5001].map(|step| average_keep(&darknet, step));
        assert_eq!(keeps, [0.0, 0.9, 0.9, 0.0]);
        assert_eq!(swap_step(&Train { steps: 1500, ..darknet }), None);
    }
}
