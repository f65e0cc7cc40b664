//! `trainer bench --layers`

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::{micros, millis, rates};
use crate::config::Network;
use crate::ops::Launch;
use crate::report::table;

fn phase(launch: &Launch) -> String {
    format!("{:?}", launch.phase).to_lowercase()
}

pub fn to_json(profile: &[(Launch, Duration)]) -> Value {
    let row = |(launch, time): &(Launch, Duration)| {
        json!({
            "layer": launch.layer,
            "phase": phase(launch),
            "kernel": launch.kernel,
            "ms": millis(*time),
            "bytes": launch.bytes,
            "flops": launch.flops,
        })
    };
    profile.iter().map(row).collect()
}

/// Each launch in order, and then the totals by kernel, the largest first.
pub fn tables(network: &Network, profile: &[(Launch, Duration)]) -> String {
    let total: Duration = profile.iter().map(|(_, time)| *time).sum();
    let figures = |bytes, flops, time: Duration| {
        let share = format!("{:.1}%", 100.0 * time.div_duration_f64(total));
        [micros(time), share].into_iter().chain(rates(bytes, flops, time))
    };
    let header =
        |names: &'static [&'static str]| names.iter().chain(&["µs", "share", "GB/s", "TFLOP/s"]);
    let launches = profile.iter().map(|(launch, time)| {
        let node = launch.layer.map(|layer| (layer, &network.nodes[layer]));
        let [layer, shapes] = node.map_or_else(Default::default, |(layer, node)| {
            let kind = node.layer.kind.name();
            [layer.to_string(), format!("{kind} {} to {}", node.input, node.output)]
        });
        let names = [layer, shapes, phase(launch), launch.kernel.into()];
        names.into_iter().chain(figures(launch.bytes, launch.flops, *time))
    });

    let mut kernels: BTreeMap<_, (usize, u64, u64, Duration)> = BTreeMap::new();
    for (launch, time) in profile {
        let sum = kernels.entry((launch.kernel, phase(launch))).or_default();
        *sum = (sum.0 + 1, sum.1 + launch.bytes, sum.2 + launch.flops, sum.3 + *time);
    }
    let mut kernels = Vec::from_iter(kernels);
    kernels.sort_by_key(|(_, (.., time))| std::cmp::Reverse(*time));
    let totals = kernels.into_iter().map(|((kernel, phase), (count, bytes, flops, time))| {
        [kernel.into(), phase, count.to_string()].into_iter().chain(figures(bytes, flops, time))
    });
    format!(
        "{}\n\n{}\n\nThe launches take {} µs on the device.",
        table(header(&["layer", "", "pass", "kernel"]), launches),
        table(header(&["kernel", "pass", "launches"]), totals),
        micros(total)
    )
}
