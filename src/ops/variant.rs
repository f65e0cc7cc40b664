//! Tables of kernel variants, and the rule that picks from one.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::{Plan, Target};
use crate::opencl::Source;

/// One way to do an operation, whose shape is a `Problem` and whose launches `Planner` adds.
pub struct Variant<Problem, Planner> {
    /// `family` or `family/member`. A config may give either; a family stands for its best member.
    pub name: &'static str,
    /// Says why not, if the variant cannot run on the target at all.
    pub runs_on: fn(&Target) -> Result<(), &'static str>,
    /// The candidates for the tuner, the default first. None if the variant cannot do this problem.
    pub tilings: fn(&Target, &Problem) -> Vec<Tiling>,
    /// The built-in rule: `auto` takes the first variant in the table that this holds for.
    pub preferred: fn(&Target, &Problem) -> bool,
    pub plan: Planner,
}

impl<Problem, Planner> Variant<Problem, Planner> {
    pub fn family(&self) -> &'static str {
        self.name.split_once('/').map_or(self.name, |(family, _)| family)
    }
}

/// Named sizes that give both a program's defines and its launch size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiling(pub BTreeMap<String, usize>);

impl<const N: usize> From<[(&str, usize); N]> for Tiling {
    fn from(sizes: [(&str, usize); N]) -> Self {
        Self(sizes.map(|(name, size)| (name.to_owned(), size)).into())
    }
}

impl std::ops::Index<&str> for Tiling {
    type Output = usize;

    fn index(&self, name: &str) -> &usize {
        &self.0[name]
    }
}

impl Display for Tiling {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let sizes: Vec<_> = self.0.iter().map(|(name, size)| format!("{name}={size}")).collect();
        f.write_str(&sizes.join(" "))
    }
}

impl Source {
    /// Defines each upper-case name of `tiling`. The others only shape the launch.
    #[must_use]
    pub fn tiling(self, tiling: &Tiling) -> Self {
        let defines = tiling.0.iter().filter(|(name, _)| name.starts_with(char::is_uppercase));
        defines.fold(self, |source, (name, size)| source.define(name, size))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub variant: String,
    pub tiling: Tiling,
}

/// A record of what a plan uses.
#[derive(Clone, Debug)]
pub struct Chosen {
    pub layer: Option<usize>,
    /// The operation's key under `[kernels]`.
    pub key: &'static str,
    /// Names the operation, its shape and its precision.
    pub problem: String,
    /// The operation, with whatever the planner fused into it.
    pub operation: Arc<dyn Any + Send + Sync>,
    pub choice: Choice,
}

impl Plan {
    /// [`Target::pick`], with a record of the choice and of the `operation` that it is for.
    pub fn choose<'a, Problem: Display, Planner>(
        &mut self,
        key: &'static str,
        table: &'a [Variant<Problem, Planner>],
        names: (Option<&str>, Option<&str>),
        problem: &Problem,
        operation: impl Any + Send + Sync,
    ) -> Result<(&'a Variant<Problem, Planner>, Tiling)> {
        let (variant, tiling) = self.target.pick(key, table, names, problem)?;
        let choice = Choice { variant: variant.name.into(), tiling: tiling.clone() };
        let (problem, operation) = (self.target.label(key, problem), Arc::new(operation));
        self.chosen.push(Chosen { layer: self.layer, key, problem, operation, choice });
        Ok((variant, tiling))
    }
}

impl Target {
    fn label(&self, key: &str, problem: &impl Display) -> String {
        format!("{key} {problem} {:?}", self.precision).to_lowercase()
    }

    /// The variant for `problem`.
    ///
    /// `in_layer` and `in_section` are the names given for `key` in the layer and in `[kernels]`.
    /// Either is an error if it cannot run on the device. A layer's name is also an error if it
    /// cannot do this problem; the section's leaves such a problem to `auto`.
    pub fn pick<'a, Problem: Display, Planner>(
        &self,
        key: &str,
        table: &'a [Variant<Problem, Planner>],
        (in_layer, in_section): (Option<&str>, Option<&str>),
        problem: &Problem,
    ) -> Result<(&'a Variant<Problem, Planner>, Tiling)> {
        let (target, label) = (self, self.label(key, problem));
        let pick = |variants: &[&'a Variant<Problem, Planner>]| {
            let able: Vec<_> = (variants.iter())
                .filter(|v| (v.runs_on)(target).is_ok())
                .map(|&v| (v, (v.tilings)(target, problem)))
                .filter(|(_, tilings)| !tilings.is_empty())
                .collect();
            let tuned = target.tuned.get(&label).and_then(|won| {
                let is_it = |(v, all): &&(&Variant<_, _>, Vec<_>)| {
                    v.name == won.variant && all.contains(&won.tiling)
                };
                able.iter().find(is_it).map(|(v, _)| (*v, won.tiling.clone()))
            });
            let ruled = able.iter().find(|(v, _)| (v.preferred)(target, problem)).or(able.first());
            tuned.or(ruled.map(|(v, tilings)| (*v, tilings[0].clone())))
        };
        let trusted = |v: &&Variant<_, _>| !target.excluded.contains(&v.name);
        let mut picked = None;
        if let Some(name) = in_layer.or(in_section) {
            let mut variants = named(key, table, target, name)?;
            if variants.iter().any(trusted) {
                variants.retain(trusted);
            }
            picked = pick(&variants);
            if picked.is_none() && in_layer.is_some() {
                let usable: Vec<_> =
                    table.iter().filter_map(|v| Some(pick(&[v])?.0.name)).collect();
                bail!("{key} = \"{name}\" cannot do {problem}; these can: {}", usable.join(", "));
            }
        }
        picked
            .or_else(|| pick(&table.iter().filter(trusted).collect::<Vec<_>>()))
            .ok_or_else(|| anyhow!("no {key} kernel can do {problem} on this device"))
    }
}

/// The variants that `name` stands for, at least one of which runs on `target`.
fn named<'a, Problem, Planner>(
    key: &str,
    table: &'a [Variant<Problem, Planner>],
    target: &Target,
    name: &str,
) -> Result<Vec<&'a Variant<Problem, Planner>>> {
    let families = |keep: &dyn Fn(&&Variant<_, _>) -> bool| {
        let names: std::collections::BTreeSet<_> =
            table.iter().filter(keep).map(Variant::family).collect();
        names.into_iter().collect::<Vec<_>>().join(", ")
    };
    let found: Vec<_> = table.iter().filter(|v| v.name == name || v.family() == name).collect();
    let Some(last) = found.last() else {
        bail!("unknown variant {key} = \"{name}\"; expected auto, {}", families(&|_| true));
    };
    if let Err(reason) = (last.runs_on)(target)
        && found.iter().all(|v| (v.runs_on)(target).is_err())
    {
        bail!(
            "{key} = \"{name}\" cannot run on {}: it {reason}. These can: auto, {}",
            target.info().name,
            families(&|v| (v.runs_on)(target).is_ok())
        );
    }
    Ok(found)
}
