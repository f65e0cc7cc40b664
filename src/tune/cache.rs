//! What is known about a device, kept in TOML files under the cache folder.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::format::write_atomically;
use crate::ops::{Choice, Target};

/// For each problem, the fastest choice under each name that a config can give: `auto`, a family
/// or a variant.
pub type Winners = BTreeMap<String, BTreeMap<String, Choice>>;

/// Everything that a measurement or a verdict depends on.
#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    device: String,
    driver: String,
    compute_units: usize,
    max_work_group: usize,
    mode: String,
    kernels: String,
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    identity: Identity,
    content: T,
}

/// One file about one target.
pub struct Cache {
    identity: Identity,
    pub path: Option<PathBuf>,
}

impl Cache {
    /// The file of `target` in the folder `kind`.
    pub fn new(target: &Target, kind: &str) -> Self {
        let info = target.info();
        let portable = if target.kernels.portable { ", portable" } else { "" };
        let identity = Identity {
            device: info.name.clone(),
            driver: format!("{} {}", info.platform, info.driver),
            compute_units: info.compute_units,
            max_work_group: info.max_work_group,
            mode: format!("{}{portable}", target.precision.name()),
            kernels: format!("{} {}", env!("CARGO_PKG_VERSION"), env!("KERNELS_FINGERPRINT")),
        };
        let key = xxh3_64(toml::to_string(&identity).unwrap_or_default().as_bytes());
        let path =
            crate::cache::folder().map(|folder| folder.join(kind).join(format!("{key:016x}.toml")));
        Self { identity, path }
    }

    /// `None` if the file is missing, damaged or about something else.
    pub fn load<T: DeserializeOwned>(&self) -> Option<T> {
        let path = self.path.as_ref()?;
        let parsed = toml::from_str::<File<T>>(&std::fs::read_to_string(path).ok()?);
        let file = parsed.inspect_err(|_| log::debug!("ignoring {}", path.display())).ok()?;
        (file.identity == self.identity).then_some(file.content)
    }

    pub fn store<T: Serialize>(self, content: T) -> Result<PathBuf> {
        let path = self.path.context("there is no cache folder; set TRAINER_CACHE")?;
        let text = toml::to_string(&File { identity: self.identity, content })?;
        let folder = path.parent().unwrap_or(&path);
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        write_atomically(&path, |file| Ok(file.write_all(text.as_bytes())?))?;
        Ok(path)
    }
}
