//! The run folder, which belongs to one process at a time.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::Request;
use crate::config::{limits, read_text};
use crate::format::{BEST, LAST, PARTIAL, set_aside, write_atomically};
use crate::report::{create_folder, pictures};

const CONFIG: &str = "config.toml";
pub const METRICS: &str = "metrics.csv";
pub const CURVES: &str = "loss.svg";
const LOCK: &str = ".lock";
/// Starts the last line of [`CONFIG`], which ends with a hash of the rest.
const SEAL: &str = "# Editing this file does not change the run; --set does. Checksum: ";

fn sealed(text: &str) -> String {
    format!("{text}{SEAL}{:016x}\n", xxh3_64(text.as_bytes()))
}

pub struct Folder {
    pub path: PathBuf,
    /// Whether the run that is being resumed lives here.
    pub is_resumed: bool,
    /// The system releases the lock when the process ends, however it does.
    lock: Option<File>,
    /// Whether this process made the folder.
    is_new: bool,
}

impl Folder {
    /// The folder of the run being resumed, or `--out`. Without either, a [`Self::numbered`] one
    /// is only tried: a start that is interrupted must not use up its name.
    pub fn claim(request: &Request, resumed: Option<&Path>) -> Result<Option<Self>> {
        let same = |a: &Path, b: &Path| fs::canonicalize(a).ok() == fs::canonicalize(b).ok();
        if let Some(file) = resumed
            && let Some(home) =
                file.parent().map(|home| if home == "" { ".".as_ref() } else { home })
            && file.ends_with(LAST)
            && home.join(METRICS).exists()
            && request.out.as_deref().is_none_or(|out| same(out, home))
        {
            let mut folder = Self::lock(home, false)?;
            folder.is_resumed = true;
            // A process that was killed during a save leaves these.
            for entry in fs::read_dir(home)?.flatten() {
                if entry.file_name().to_string_lossy().starts_with(PARTIAL) {
                    fs::remove_file(entry.path())?;
                }
            }
            return Ok(Some(folder));
        }
        let Some(out) = &request.out else { return Self::numbered(request).map(|_| None) };
        let is_new = !out.exists();
        create_folder(out)?;
        let folder = Self::lock(out, is_new)?;
        for name in [LAST, BEST, CONFIG, METRICS, CURVES].iter().chain(pictures::NAMES) {
            ensure!(
                !out.join(name).exists(),
                "{0} already holds a {name}; choose another --out, or continue its run with \
                 `--resume {0}`",
                out.display()
            );
        }
        Ok(Some(folder))
    }

    /// Creates `runs/NAME`, or else `runs/NAME-2` and so on.
    pub fn numbered(request: &Request) -> Result<Self> {
        let name = request.config.as_deref().and_then(Path::file_stem);
        let (runs, name) =
            (Path::new("runs"), name.map_or("resumed".into(), |n| n.to_string_lossy()));
        fs::create_dir_all(runs)
            .context("cannot create the folder `runs`; choose one with --out")?;
        let (mut path, mut number) = (runs.join(&*name), 1);
        while let Err(error) = fs::create_dir(&path) {
            let taken = error.kind() == ErrorKind::AlreadyExists;
            ensure!(taken, "cannot create {}: {error}", path.display());
            number += 1;
            path = runs.join(format!("{name}-{number}"));
        }
        Self::lock(&path, true)
    }

    /// Brings along the metrics and the best checkpoint of a run that continues in a new folder.
    pub fn inherit(&self, checkpoint: &Path) -> Result<()> {
        let is_a_runs = checkpoint.ends_with(LAST) || checkpoint.ends_with(BEST);
        for name in [METRICS, BEST].into_iter().filter(|_| is_a_runs && !self.is_resumed) {
            if let Ok(mut source) = File::open(checkpoint.with_file_name(name)) {
                write_atomically(&self.path.join(name), |file| Ok(io::copy(&mut source, file)?))?;
            }
        }
        Ok(())
    }

    /// Replaces the record of the run's settings, but keeps one that has been edited.
    pub fn write_config(&self, text: &str) -> Result<()> {
        let path = self.path.join(CONFIG);
        let old = read_text(&path, limits::CONFIG_MIB).unwrap_or_default();
        let is_intact = old.split_once(SEAL).is_some_and(|(text, _)| sealed(text) == old);
        if path.exists() && !is_intact {
            log::warn!("the run ignores any edits to {}; make them with --set", path.display());
            set_aside(&path)?;
        }
        write_atomically(&path, |file| Ok(file.write_all(sealed(text).as_bytes())?))
    }

    fn lock(path: &Path, is_new: bool) -> Result<Self> {
        let unwritable = || format!("cannot write in {}", path.display());
        tempfile::tempfile_in(path).with_context(unwritable)?;
        let lock = File::options().create(true).append(true).open(path.join(LOCK));
        let lock = lock.with_context(unwritable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another run is using {}", path.display()),
            // Some cluster file systems have no locks.
            Err(TryLockError::Error(error)) => {
                log::warn!("cannot lock {}: {error}", path.display())
            }
        }
        Ok(Self { path: path.into(), is_resumed: false, is_new, lock: Some(lock) })
    }
}

/// A run that never began leaves no folder.
impl Drop for Folder {
    fn drop(&mut self) {
        if self.is_new && fs::read_dir(&self.path).is_ok_and(|entries| entries.count() == 1) {
            self.lock.take();
            _ = fs::remove_file(self.path.join(LOCK)).and_then(|()| fs::remove_dir(&self.path));
        }
    }
}
