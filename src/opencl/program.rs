//! Builds programs, and caches their binaries by device, driver and source.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use opencl3::program;
use xxhash_rust::xxh3::xxh3_128;

use super::{Device, PACKED, packing};
use crate::cache;

/// A [`Source`] made of `kernels/common.cl` and then the given files under `kernels/`.
#[macro_export]
macro_rules! kernel {
    ($($file:literal),+ $(,)?) => {
        $crate::opencl::Source::new(&[
            ("common.cl", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/common.cl"))),
            $(($file, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $file)))),+
        ])
    };
}

/// Comments out a PTX instruction that needs the `sm_90a` target; see [`retarget`].
const HOPPER_MARK: &str = "//sm_90a ";

/// The text of a program and its defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    files: &'static [(&'static str, &'static str)],
    defines: BTreeMap<String, String>,
}

impl std::hash::Hash for Source {
    /// Leaves out the text, which the names determine.
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.files.iter().for_each(|(name, _)| name.hash(state));
        self.defines.hash(state);
    }
}

impl Source {
    /// Takes each file's name and text.
    pub fn new(files: &'static [(&'static str, &'static str)]) -> Self {
        Self { files, defines: BTreeMap::new() }
    }

    #[must_use]
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.insert(name.to_owned(), value.to_string());
        self
    }

    /// Defines `name` as 0 or 1.
    #[must_use]
    pub fn flag(self, name: &str, on: bool) -> Self {
        self.define(name, u8::from(on))
    }

    pub fn text(&self) -> String {
        let defines = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        let files = self.files.iter().map(|(name, text)| format!("#line 1 \"{name}\"\n{text}\n"));
        defines.chain(files).collect()
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", self.files.last().map_or("", |(name, _)| name))?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " -D{name}={value}"))
    }
}

/// A built program. Clones share it.
#[derive(Clone)]
pub struct Program(pub(super) Arc<program::Program>);

impl Program {
    /// Where the binary of `text` is kept, if anywhere.
    pub(super) fn cache_path(device: &Device, text: &str) -> Option<PathBuf> {
        let info = device.info();
        let key = xxh3_128(format!("{}\n{}\n{text}", info.name, info.driver).as_bytes());
        // PoCL has a cache of its own, and compiles every kernel again when asked for a binary.
        cache::folder()
            .filter(|_| info.platform != "Portable Computing Language")
            .map(|folder| folder.join("programs").join(format!("{key:032x}")))
    }

    pub(super) fn build(device: &Device, text: &str) -> Result<Self> {
        let path = Self::cache_path(device, text);
        if let Some(cached) = path.as_deref().and_then(cache::load)
            && let Ok(program) = Self::from_binary(device, &cached)
        {
            return Ok(program);
        }
        let made = program::Program::create_from_source(device.context(), text)?;
        let mut program = Self::finish(device, made)?;
        let mut binary = None;
        let (hopper, packed) = (text.contains(HOPPER_MARK), text.contains(PACKED));
        if hopper || packed {
            let mut ptx = String::from_utf8(program.binary()?)?;
            if hopper {
                ptx = retarget(&ptx);
            }
            if packed {
                ptx = packing::rewrite(&ptx).context("cannot find the kernels' parameters")?;
            }
            program = Self::from_binary(device, ptx.as_bytes())?;
            binary = Some(ptx.into_bytes());
        }
        if let Some(path) = path {
            let stored =
                binary.map_or_else(|| program.binary(), Ok).and_then(|b| cache::store(&path, &b));
            stored.unwrap_or_else(|error| log::debug!("cannot cache a program: {error:#}"));
        }
        Ok(program)
    }

    fn from_binary(device: &Device, binary: &[u8]) -> Result<Self> {
        let context = device.context();
        // SAFETY: the binary is for the context's one device, and came from its driver.
        let made =
            unsafe { program::Program::create_from_binary(context, context.devices(), &[binary]) }?;
        Self::finish(device, made)
    }

    fn finish(device: &Device, mut program: program::Program) -> Result<Self> {
        let id = device.info().handle.id();
        match program.build(&[id], "-cl-std=CL1.2 -w") {
            Ok(()) => Ok(Self(Arc::new(program))),
            Err(error) => {
                Err(anyhow!("{error}\n{}", program.get_build_log(id).unwrap_or_default()))
            }
        }
    }

    fn binary(&self) -> Result<Vec<u8>> {
        self.0.get_binaries()?.pop().context("the driver gave no binary")
    }
}

/// Enables Hopper's own instructions in PTX text. No build option selects their target, so kernels
/// emit them as marked comments.
fn retarget(ptx: &str) -> String {
    let ptx = ptx
        .replace("exit; //until sm_90a", "")
        .replace(HOPPER_MARK, "")
        .replace(".target sm_90", ".target sm_90a");
    // `setmaxnreg` is ignored unless the number of registers at entry is fixed.
    ptx.replace(".reqntid", ".minnctapersm 1\n.reqntid")
}
