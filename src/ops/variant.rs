//! Tables of kernel variants, and the rule that picks from one.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Plan, Target};
use crate::config::LayerKernels;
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

    /// Its distinct tilings, the default first, or why it has none.
    pub fn candidates(
        &self,
        target: &Target,
        problem: &Problem,
    ) -> Result<Vec<Tiling>, &'static str> {
        (self.runs_on)(target)?;
        let all: Vec<_> = (self.tilings)(target, problem).into_iter().unique().collect();
        if all.is_empty() { Err("has no kernel for this shape") } else { Ok(all) }
    }

    /// Whether it can do `problem`, and has failed no check on the device.
    pub fn is_usable(&self, target: &Target, problem: &Problem) -> bool {
        !target.excluded.contains(&self.name) && self.candidates(target, problem).is_ok()
    }
}

/// Named sizes that give both a program's defines and its launch size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tiling(pub BTreeMap<String, usize>);

impl<const N: usize> From<[(&str, usize); N]> for Tiling {
    fn from(sizes: [(&str, usize); N]) -> Self {
        Self(sizes.map(|(name, size)| (name.to_owned(), size)).into())
    }
}

impl Tiling {
    pub fn named<const N: usize>(names: [&str; N], sizes: [usize; N]) -> Self {
        Self(names.map(String::from).into_iter().zip(sizes).collect())
    }

    #[must_use]
    pub fn with(mut self, name: &str, size: usize) -> Self {
        self.0.insert(name.into(), size);
        self
    }

    /// The sizes with upper-case names. The others only shape the launch.
    pub fn defines(&self) -> impl Iterator<Item = (&String, &usize)> {
        self.0.iter().filter(|(name, _)| name.starts_with(char::is_uppercase))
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
        f.write_str(&self.0.iter().map(|(name, size)| format!("{name}={size}")).join(" "))
    }
}

impl Source {
    #[must_use]
    pub fn tiling(self, tiling: &Tiling) -> Self {
        tiling.defines().fold(self, |source, (name, size)| source.define(name, size))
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

/// The names that a layer's settings give for an operation, and that `[kernels]` gives.
pub type Names = [Option<String>; 2];

impl Plan {
    pub fn names(&self, key: &str) -> Names {
        self.target.names(key, &self.layer_kernels)
    }

    /// [`Target::pick`], with a record of the choice and of the `operation` that it is for.
    pub fn choose<'a, Problem: Display, Planner>(
        &mut self,
        key: &'static str,
        table: &'a [Variant<Problem, Planner>],
        names: Names,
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

    pub fn names(&self, key: &str, layer: &LayerKernels) -> Names {
        match key {
            "conv" => [layer.conv.clone(), self.kernels.layers.conv.clone()],
            "batchnorm" => [layer.batchnorm.clone(), self.kernels.layers.batchnorm.clone()],
            "reduce" => [None, self.kernels.reduce.clone()],
            _ => [None, None],
        }
    }

    /// The variant for `problem`.
    ///
    /// Either name is an error if it cannot run on the device. A layer's name is also an error if
    /// it cannot do this problem; the section's leaves such a problem to `auto`.
    pub fn pick<'a, Problem: Display, Planner>(
        &self,
        key: &str,
        table: &'a [Variant<Problem, Planner>],
        [in_layer, in_section]: Names,
        problem: &Problem,
    ) -> Result<(&'a Variant<Problem, Planner>, Tiling)> {
        let won = self.tuned.get(&self.label(key, problem));
        let best = |variants: Vec<&'a Variant<Problem, Planner>>| {
            let able =
                variants.into_iter().filter_map(|v| Some((v, v.candidates(self, problem).ok()?)));
            let ranked = able.map(|(v, mut all)| {
                let tuned = won.filter(|won| v.name == won.variant && all.contains(&won.tiling));
                let rank = (tuned.is_none(), !(v.preferred)(self, problem));
                (rank, v, tuned.map_or_else(|| all.swap_remove(0), |won| won.tiling.clone()))
            });
            ranked.min_by_key(|(rank, ..)| *rank).map(|(_, variant, tiling)| (variant, tiling))
        };
        let trusted = |v: &&Variant<_, _>| !self.excluded.contains(&v.name);
        if let Some(name) = in_layer.as_ref().or(in_section.as_ref()) {
            let mut variants = self.named(key, table, name)?;
            if variants.iter().any(trusted) {
                variants.retain(trusted);
            }
            if let Some(picked) = best(variants) {
                return Ok(picked);
            }
            let able = table.iter().filter(|v| v.candidates(self, problem).is_ok());
            ensure!(
                in_layer.is_none(),
                "{key} = \"{name}\" cannot do {problem}; these can: {}",
                able.map(|v| v.name).join(", ")
            );
        }
        best(table.iter().filter(trusted).collect())
            .with_context(|| format!("no {key} kernel can do {problem} on this device"))
    }

    /// The variants that `name` stands for, at least one of which runs here.
    fn named<'a, Problem, Planner>(
        &self,
        key: &str,
        table: &'a [Variant<Problem, Planner>],
        name: &str,
    ) -> Result<Vec<&'a Variant<Problem, Planner>>> {
        let found: Vec<_> = table.iter().filter(|v| v.name == name || v.family() == name).collect();
        let runs = |v: &&Variant<_, _>| (v.runs_on)(self).is_ok();
        let reason = found.last().and_then(|v| (v.runs_on)(self).err()).unwrap_or("is unknown");
        ensure!(
            found.iter().any(runs),
            "{key} = \"{name}\" cannot run on {}: it {reason}. These can: auto, {}",
            self.info().name,
            table.iter().filter(runs).map(Variant::family).sorted().dedup().join(", ")
        );
        Ok(found)
    }
}
