//! The manual's commands run, its configs parse and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use trainer::config::Config;

use crate::common::{Folder, Run, repository, trainer};

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.is_file()).chain(["README.md".into()]).collect()
}

/// The text of each fenced block in this language.
fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().replace('\r', "").replace("\\\n", " ");
    let fenced = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.filter(|(label, _)| *label == language).map(|(_, body)| body.into()).collect()
}

/// The arguments of each line that runs `trainer`.
fn commands(page: &Path) -> Vec<Vec<String>> {
    let text = blocks(page, "sh").concat();
    let lines = text.lines().filter_map(|line| line.strip_prefix("trainer "));
    lines.map(|line| shell_words::split(line).unwrap()).collect()
}

#[test]
fn every_command_is_well_formed() {
    let commands: Vec<_> = pages().iter().flat_map(|page| commands(page)).collect();
    assert!(commands.len() > 20);
    // Darknet's spelling has a parser of its own.
    for words in commands.iter().filter(|words| words[0] != "detector") {
        trainer(".", "").args(words).arg("--help").succeeds();
    }
}

/// Schedules are cut short. `tune` and `selftest` take long, and have tests of their own.
#[test]
fn the_walkthroughs_run() {
    for page in ["README.md", "docs/commands.md"] {
        let folder = Folder::new();
        for file in fs::read_dir(repository("tests/golden/region/images")).unwrap().flatten() {
            for name in ["my-data", "photos"] {
                folder.copy(file.path(), Path::new(name).join(file.file_name()));
            }
        }
        for words in commands(page.as_ref()) {
            let brief = match words[0].as_str() {
                "tune" | "selftest" => continue,
                "train" => "--set train.steps=4 --set train.batch=4",
                "bench" => "--batch 4 --time 10",
                _ => "",
            };
            folder.run("").args(&words).args(brief.split_whitespace()).succeeds();
        }
    }
}

#[test]
fn every_config_parses() {
    let mut count = 0;
    for page in pages() {
        for mut text in blocks(&page, "toml") {
            if !text.contains("[[layers]]") && !text.contains("preset") {
                text += "[[layers]]\ntype = \"avgpool\"";
            }
            Config::parse(&text, page.with_extension("toml"), &[]).unwrap();
            count += 1;
        }
    }
    assert!(count > 0);
}

#[test]
fn every_link_leads_to_a_file() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let targets = ["](", "src=\""].into_iter().flat_map(|start| text.split(start).skip(1));
        for target in targets.filter_map(|rest| rest.split([')', '#', '"']).next()) {
            let is_there = target.contains("://") || page.parent().unwrap().join(target).exists();
            assert!(is_there, "{} links to {target}", page.display());
        }
    }
}

/// Unit tests may use any module.
#[test]
fn modules_use_only_those_in_later_rows() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with("| Module")).skip(2);
    let mut earlier = Vec::new();
    for row in rows.map_while(|line| line.split('|').nth(1)) {
        let modules: Vec<_> = row.split('`').skip(1).step_by(2).collect();
        earlier.extend(modules.clone());
        for module in modules {
            let files = walkdir::WalkDir::new("src").into_iter().map(|f| f.unwrap().into_path());
            let is_own = |file: &PathBuf| {
                let path = file.with_extension("");
                path.starts_with(Path::new("src").join(module))
                    && path.iter().all(|part| part != "tests")
            };
            for file in files.filter(|file| file.is_file()).filter(is_own) {
                let text = fs::read_to_string(&file).unwrap();
                for used in roots(text.split("mod tests {").next().unwrap()) {
                    let is_allowed = used == module || !earlier.contains(&used);
                    assert!(is_allowed, "{} uses {used}", file.display());
                }
            }
        }
    }
    let declared = fs::read_to_string("src/lib.rs").unwrap().matches("mod ").count();
    assert_eq!(earlier.len(), declared, "the page must list every module");
}

/// The first name of each path from `crate::`, those in braces included.
fn roots(code: &str) -> Vec<&str> {
    let mut roots = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let mut depth = 0;
        for (at, letter) in rest.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            if at == 0 || (depth == 1 && letter == ',') {
                let path = rest[at..].trim_start_matches(|c: char| !c.is_alphabetic());
                roots.extend(path.split(|c: char| !c.is_alphabetic()).next());
            }
            if depth == 0 {
                break;
            }
        }
    }
    roots
}
