//! What all commands have in common.

use crate::common::{Run, trainer};

#[test]
fn version_and_completions() {
    let version = trainer(".", "--version").succeeds().stdout;
    assert_eq!(version.trim(), concat!("trainer ", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(trainer(".", "completions").arg(shell).succeeds().stdout.contains("devices"));
    }
}

#[test]
fn a_wrong_command_line_exits_with_2() {
    for words in ["", "trian", "devices --jsno", "train", "train x.toml --set steps"] {
        assert!(trainer(".", words).exits(2).stdout.is_empty());
    }
}

#[test]
fn a_closed_pipe_ends_the_output_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(trainer(".", "completions bash").stdout(writer).succeeds().stderr, "");
}

#[test]
fn devices_marks_the_one_that_auto_picks() {
    let list = trainer(".", "devices --json").succeeds().json();
    let picked: Vec<_> = list.as_array().unwrap().iter().filter(|d| d["auto"] == true).collect();
    assert_eq!(picked.len(), 1);
    assert!(
        trainer(".", "devices").succeeds().stdout.contains(picked[0]["name"].as_str().unwrap())
    );
}

#[test]
#[cfg(target_os = "linux")]
fn without_opencl_help_works_and_devices_says_what_to_install() {
    let empty = tempfile::tempdir().unwrap();
    let bare = |words| {
        let mut command = trainer(".", words);
        command.env("OCL_ICD_VENDORS", empty.path()).env_remove("OCL_ICD_FILENAMES");
        command
    };
    assert!(bare("--help").succeeds().stdout.contains("Usage"));
    bare("devices").env("RUST_LOG", "off").fails_with("pocl-opencl-icd");
}
