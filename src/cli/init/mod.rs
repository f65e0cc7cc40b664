//! `trainer init`

mod recipe;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toml::Value;

use super::{Overrides, print};
use crate::config::{self, Config};
use crate::data::relative;
use crate::format::write_atomically;
use crate::report::create_folder;

const TINY: &str = include_str!("../../../cfg/tiny.toml");

#[derive(clap::Args)]
pub struct Args {
    /// The data set; without one, writes the config for the toy set
    data: Option<PathBuf>,
    /// The config to write [default: cfg/<name of the data>.toml]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

pub fn run(Args { data, out, overrides }: Args) -> Result<()> {
    let name = data.as_deref().map_or(Ok("tiny".into()), name_of)?;
    let is_named = out.is_some();
    let out = out.unwrap_or_else(|| Path::new("cfg").join(format!("{name}.toml")));
    let shown = out.display();
    ensure!(!out.is_dir(), "{shown} is a folder; --out names the file to write");
    ensure!(!config::has_extension(&out, "cfg"), "{shown}: the config is TOML; name it .toml");
    let folder = out.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let mut draft = Draft { text: TINY.into(), file: &out, overrides: &overrides.set };
    match &data {
        Some(data) => draft.describe(data)?,
        None if folder.ends_with("cfg") => {}
        None => draft.set("data.path", "data/shapes"),
    }
    create_folder(folder)?;
    if let Some(data) = &data {
        let path = relative(&dunce::canonicalize(data)?, &dunce::canonicalize(folder)?)?;
        draft.set("data.path", path);
    }
    let text = draft.finish()?;
    let is_taken =
        |file: &Path| file.exists() && fs::read(file).ok().as_deref() != Some(text.as_bytes());
    let (mut file, mut number) = (out.clone(), 1);
    while is_taken(&file) {
        ensure!(!is_named, "{shown} exists; delete it, or name another file");
        number += 1;
        file.set_file_name(format!("{name}-{number}.toml"));
    }
    if !file.exists() {
        write_atomically(&file, |file| Ok(file.write_all(text.as_bytes())?))?;
    }
    let path = super::train::quoted(&file.display().to_string());
    print(format_args!("{path} is ready. Next: trainer train {path}"))
}

/// What to call a data set: its folder's name, unless it is a file with a name of its own.
fn name_of(data: &Path) -> Result<String> {
    // A link goes by its own name, and `..` by the folder that it stands for.
    let full =
        if data.ends_with("..") { dunce::canonicalize(data) } else { std::path::absolute(data) }?;
    let generic = ["data", "dataset", "obj", "annotations", "train", "instances", "_annotations"];
    let names = full.ancestors().filter_map(|path| Some(path.file_stem()?.to_string_lossy()));
    let is_generic = |name: &str| {
        let mut rests = generic.iter().filter_map(|word| name.strip_prefix(word));
        rests.any(|rest| rest.is_empty() || rest.starts_with(['_', '.']))
    };
    Ok(names.take(3).find(|name| !is_generic(name)).unwrap_or("data".into()).into_owned())
}

/// A config's text, whose comments survive changes to its keys.
struct Draft<'a> {
    text: String,
    file: &'a Path,
    overrides: &'a [String],
}

impl Draft<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let (section, key) = key.split_once('.').unwrap_or(("", key));
        let (header, start) = (format!("[{section}]"), format!("{key} = "));
        let mut lines: Vec<_> = self.text.lines().map(String::from).collect();
        let first = lines.iter().position(|line| *line == header).unwrap_or_else(|| {
            lines.extend([String::new(), header]);
            lines.len() - 1
        });
        let body = lines[first + 1..].iter().take_while(|line| !line.is_empty()).count();
        let line = format!("{start}{}", value.into());
        match lines[first..=first + body].iter_mut().find(|line| line.starts_with(&start)) {
            Some(old) => *old = line + old.find(" # ").map_or("", |at| &old[at..]),
            None => lines.insert(first + body + 1, line),
        }
        self.text = lines.join("\n") + "\n";
    }

    /// The config, with the user's settings over ours.
    fn config(&self) -> Result<Config> {
        Config::parse(&self.text, self.file, self.overrides)
    }

    /// Writes the user's settings in, and makes sure that the text is a config.
    fn finish(mut self) -> Result<String> {
        let config = self.config()?;
        crate::ops::check_names(&config)?;
        for (key, value) in config.source.overrides() {
            ensure!(!key.starts_with("layers."), "`init` cannot set `{key}`; give it to `train`");
            self.set(key, value.clone());
        }
        Config::parse(&self.text, self.file, &[])?;
        Ok(self.text)
    }
}
