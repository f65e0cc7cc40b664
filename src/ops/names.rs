//! Checks the variants that a config names, which needs no device.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::{Variant, batchnorm, conv, reduce};
use crate::config::{Config, expected_one_of};

fn names<Problem, Planner>(table: &[Variant<Problem, Planner>]) -> Vec<[&'static str; 2]> {
    table.iter().map(|variant| [variant.family(), variant.name]).collect()
}

/// Refuses a name that no table has, with the place where it was written.
pub fn check_names(config: &Config) -> Result<()> {
    let check = |key: String, name: &Option<String>, known: &[[&str; 2]]| match name.as_deref() {
        Some(name) if !known.as_flattened().contains(&name) => {
            let families: BTreeSet<_> = known.iter().map(|&[family, _]| family).collect();
            let hint = expected_one_of(name, &Vec::from_iter(["auto"].into_iter().chain(families)));
            bail!("{}: unknown variant `{name}`; {hint}", config.locate(&key))
        }
        _ => Ok(()),
    };
    check("kernels.reduce".into(), &config.kernels.reduce, &names(reduce::VARIANTS))?;
    let convolutions = names(conv::VARIANTS);
    let layers = config.layers.iter().enumerate();
    let layers = layers.map(|(index, layer)| (format!("layers.{index}."), &layer.kernels));
    for (place, kernels) in [(String::new(), &config.kernels.layers)].into_iter().chain(layers) {
        let key = |name| format!("{place}kernels.{name}");
        check(key("conv"), &kernels.conv, &convolutions)?;
        check(key("connected"), &kernels.connected, &convolutions)?;
        check(key("batchnorm"), &kernels.batchnorm, &names(batchnorm::VARIANTS))?;
    }
    Ok(())
}
