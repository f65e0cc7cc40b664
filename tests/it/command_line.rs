//! What all commands have in common, and the small ones.

use itertools::Itertools;

use crate::common::{Folder, Run, list, trainer};

#[test]
fn version_and_completions() {
    let version = trainer(".", "--version").succeeds().stdout;
    assert_eq!(version.trim(), concat!("trainer ", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish", "powershell"] {
        trainer(".", "completions").arg(shell).succeeds().prints("devices");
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
    let all = trainer(".", "devices --json").succeeds().json();
    let picked = list(&all).iter().filter(|device| device["auto"] == true).exactly_one().unwrap();
    trainer(".", "devices").succeeds().prints(picked["name"].as_str().unwrap());
}

#[test]
#[cfg(target_os = "linux")]
fn without_opencl_help_works_and_devices_says_what_to_install() {
    let empty = tempfile::tempdir().unwrap();
    let bare = [("OCL_ICD_VENDORS", empty.path()), ("RUST_LOG", "off".as_ref())];
    let run =
        |words, code| trainer(".", words).envs(bare).env_remove("OCL_ICD_FILENAMES").exits(code);
    run("--help", 0).prints("Usage");
    run("devices", 1).logs("pocl-opencl-icd");
}

#[test]
fn init_warns_when_most_objects_are_a_few_pixels() {
    let folder = Folder::golden("no-bn");
    for (image, place) in itertools::iproduct!(0..4, ["images", "labels"]) {
        folder.write(
            format!("{place}/{image}.txt"),
            "0 .3 .3 .05 .05\n1 .7 .7 .08 .06\n2 .5 .5 .5 .5",
        );
    }
    folder.run("init x.data").succeeds().logs("under 6 pixels a side at 64x64");
    let larger = folder.run("init x.data --set net.width=128 --set net.height=128").succeeds();
    assert!(!larger.stderr.contains("pixels a side"));
}
