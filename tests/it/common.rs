//! What the tests share.

use std::env;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

/// The program under test: `TRAINER_BIN`, or else the one that Cargo built.
pub fn binary() -> PathBuf {
    let path = env::var_os("TRAINER_BIN").unwrap_or(env!("CARGO_BIN_EXE_trainer").into());
    absolute(path).unwrap()
}

/// A command that runs `trainer` in `folder`, with `words` split at spaces as its first arguments.
pub fn trainer(folder: impl AsRef<Path>, words: &str) -> Command {
    let mut command = Command::new(binary());
    command.current_dir(folder).args(words.split_whitespace()).env_remove("RUST_LOG");
    command
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub trait Run {
    /// Runs to the end, and asserts the exit code.
    fn exits(&mut self, code: i32) -> Output;

    #[track_caller]
    fn succeeds(&mut self) -> Output {
        self.exits(0)
    }

    /// Asserts exit code 1, and a message that holds `text`.
    #[track_caller]
    fn fails_with(&mut self, text: &str) -> Output {
        let output = self.exits(1);
        assert!(output.stderr.contains(text), "no `{text}` in:\n{}", output.stderr);
        output
    }
}

impl Run for Command {
    #[track_caller]
    fn exits(&mut self, code: i32) -> Output {
        let output = self.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        let (stdout, stderr) = (stdout.unwrap(), stderr.unwrap());
        assert_eq!(output.status.code(), Some(code), "{self:?}\n{stdout}\n{stderr}");
        Output { stdout, stderr }
    }
}

/// The full path of a file in the repository.
pub fn repository(path: &str) -> PathBuf {
    absolute(path).unwrap()
}

/// A third-party file under `TRAINER_SHARED` or `../shared`. Where it is absent, this reports the
/// test as skipped.
pub fn shared(path: &str) -> Option<PathBuf> {
    let folder = env::var_os("TRAINER_SHARED").unwrap_or("../shared".into());
    let found = dunce::canonicalize(Path::new(&folder).join(path)).ok();
    if found.is_none() {
        skip(&format!("it needs {path} under TRAINER_SHARED"));
    }
    found
}

/// Says that this test is skipped, past the harness's capture of output.
pub fn skip(reason: &str) {
    use std::io::Write;
    let thread = std::thread::current();
    _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}
