//! `trainer export`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::model::ModelArgs;
use super::{Overrides, print};
use crate::config::{Config, LayerKind, has_any_extension, has_extension, limits, read_text};
use crate::format::{self, Checkpoint, Model, TrainState, darknet, write_atomically};
use crate::{data, net, report};

/// The first line of an exported `.cfg`, by which a later export knows that it may replace it.
const EXPORTED: &str = "# Exported by trainer. The next export replaces this file.\n";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The file to write: .weights (with its .cfg and .names), .onnx or .safetensors
    #[arg(long, value_name = "FILE", value_parser = target)]
    to: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    /// Print the files written as JSON
    #[arg(long)]
    json: bool,
}

fn target(text: &str) -> Result<PathBuf, &'static str> {
    let known = has_any_extension(text.as_ref(), &["weights", "onnx", "safetensors"]);
    known.then(|| text.into()).ok_or("expected a name that ends in .weights, .onnx or .safetensors")
}

pub fn run(Args { model: args, to, overrides, json }: Args) -> Result<()> {
    let model = args.load(&overrides)?;
    let inputs = [Some(args.path), args.weights, args.names];
    let inputs: Vec<_> = inputs.iter().flatten().flat_map(dunce::canonicalize).collect();
    let is_input = |path: &Path| dunce::canonicalize(path).is_ok_and(|path| inputs.contains(&path));
    let is_of_run = [format::LAST, format::BEST].iter().any(|name| to.ends_with(name))
        && to.with_file_name("config.toml").exists();
    ensure!(!is_input(&to), "{} is an input; export to another name", to.display());
    ensure!(!is_of_run, "{} belongs to a run; export to another name", to.display());
    if !model.is_named() {
        log::warn!("the classes are only numbered; --names FILE names them");
    }
    let beside =
        if has_extension(&to, "weights") { companions(&to, &model, &is_input)? } else { vec![] };
    report::create_folder(to.parent().unwrap_or(&to))?;
    if !is_expendable(&to, &model) {
        format::set_aside(&to)?;
    }
    if has_extension(&to, "weights") {
        darknet::write(&to, &model.config.network()?, &model.weights, model.seen)?;
    } else if has_extension(&to, "onnx") {
        net::write_onnx(&to, &model)?;
    } else {
        Checkpoint { model, state: TrainState::default() }.save(&to)?;
    }
    let mut files = vec![to.display().to_string()];
    for (path, mut text) in beside {
        if has_extension(&path, "cfg") {
            text += &stamp(&to)?;
        } else if fs::read(&path).is_ok_and(|old| old != text.as_bytes()) {
            format::set_aside(&path)?;
        }
        write_atomically(&path, |file| Ok(file.write_all(text.as_bytes())?))?;
        files.push(path.display().to_string());
    }
    if json { print(serde_json::json!({ "files": files })) } else { print(files.join("\n")) }
}

/// The last line of an exported `.cfg`, by which a later export knows its `weights`.
fn stamp(weights: &Path) -> Result<String> {
    Ok(format!("# The checksum of its weights: {:016x}\n", xxh3_64(&fs::read(weights)?)))
}

/// Whether nothing is lost with `path`: it is the work of an earlier export, or holds `model`.
fn is_expendable(path: &Path, model: &Model) -> bool {
    if has_extension(path, "weights") {
        let cfg = read_text(&path.with_extension("cfg"), limits::CONFIG_MIB);
        cfg.is_ok_and(|text| stamp(path).is_ok_and(|stamp| text.ends_with(&stamp)))
            || darknet::holds(path, model)
    } else if has_extension(path, "onnx") {
        format::onnx::is_ours(path)
    } else {
        Checkpoint::load(path, &[]).is_ok_and(|old| old.state == TrainState::default())
    }
}

/// The `.cfg` and `.names` to write beside `weights`. One that is the user's own is left alone if
/// it says the same, and stops the export if it does not.
fn companions(
    weights: &Path,
    model: &Model,
    is_input: &dyn Fn(&Path) -> bool,
) -> Result<Vec<(PathBuf, String)>> {
    let (cfg, names) = (weights.with_extension("cfg"), weights.with_extension("names"));
    let text = model.config.to_cfg();
    let lines: Vec<_> = model.names.iter().map(|name| name.replace(['\n', '\r'], " ")).collect();
    let old = read_text(&cfg, limits::CONFIG_MIB).unwrap_or_default();
    let layers = |text: &str| Config::parse(text, &cfg, &[]).ok().map(|c| c.network().ok());
    let same_names = !model.is_named() || data::read_names(&names).is_ok_and(|old| old == lines);
    let files = [
        (cfg.clone(), format!("{EXPORTED}{text}"), layers(&old) == layers(&text)),
        (names, lines.join("\n") + "\n", same_names),
    ];
    let mut wanted = Vec::new();
    for (path, text, agrees) in files {
        if !path.exists() || (old.starts_with(EXPORTED) && !is_input(&path)) {
            wanted.push((path, text));
        } else {
            let path = path.display();
            ensure!(agrees, "{path} is not from an export and would be replaced; use another name");
        }
    }
    let dilates = |kind: &LayerKind| matches!(kind, LayerKind::Conv(conv) if conv.dilation > 1);
    if model.config.layers.iter().any(|layer| dilates(&layer.kind)) {
        log::warn!("OpenCV ignores `dilation` in a .cfg; give it an .onnx file instead");
    }
    Ok(wanted)
}
