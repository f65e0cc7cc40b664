//! Where a run writes Darknet's backup files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Request;
use super::folder::Folder;
use super::start::Notes;
use crate::data::{plain, relative};
use crate::format::{Checkpoint, darknet};

pub fn file(prefix: &Path, label: &str) -> PathBuf {
    let mut path = prefix.to_owned();
    path.as_mut_os_string().push(format!("_{label}.weights"));
    path
}

/// The [`Request::backup`] of this run. A new one notes the way there, and a resumed one follows it.
pub fn find(
    notes: &mut Notes,
    request: &Request,
    folder: &Folder,
    start: &Checkpoint,
) -> Result<Option<PathBuf>> {
    let (real, spelt) = (dunce::canonicalize(&folder.path)?, &folder.path);
    let way = |prefix: &Option<PathBuf>, home: &Path| relative(prefix.as_ref()?, home).ok();
    if request.backup.is_some() || !folder.is_resumed {
        notes.backup = way(&request.backup, &real);
        notes.backup_by_link =
            way(&request.backup, spelt).filter(|it| notes.backup.as_ref() != Some(it));
        return Ok(request.backup.clone());
    }
    let follow = |way: &Option<String>, home: &Path| Some(plain(&home.join(way.as_ref()?)));
    // A link may be that of a project which has moved, or anyone's. The files there tell which.
    let is_own =
        |prefix: &PathBuf| darknet::holds(&file(prefix, "last"), &start.clone().into_model());
    let linked = follow(&notes.backup_by_link, spelt).filter(is_own);
    if linked.is_some() {
        notes.backup = way(&linked, &real);
    }
    let mut prefix = linked.or_else(|| follow(&notes.backup, &real));
    if let Some(lost) = prefix.take_if(|prefix| !prefix.with_file_name(".").is_dir()) {
        log::warn!("{} is not written: its folder is gone", file(&lost, "last").display());
    }
    Ok(prefix)
}
