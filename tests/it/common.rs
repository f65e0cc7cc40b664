//! What the tests share.

use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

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

/// A temporary folder to run `trainer` in.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A copy of a golden case.
    pub fn golden(case: &str) -> Self {
        let (folder, case) = (Self::new(), repository("tests/golden").join(case));
        for file in walkdir::WalkDir::new(&case).into_iter().map(|file| file.unwrap().into_path()) {
            if file.is_file() {
                folder.copy(&file, file.strip_prefix(&case).unwrap());
            }
        }
        folder
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) {
        self.write(to, self.read(from));
    }

    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: impl AsRef<Path>) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn config(&self, name: &str) -> trainer::config::Config {
        trainer::config::Config::load(&self.path(name), &[]).unwrap()
    }

    pub fn run(&self, words: &str) -> Command {
        trainer(&self.0, words)
    }
}

/// The items of a JSON array.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no `{text}` in:\n{}", self.stdout);
        self
    }

    #[track_caller]
    pub fn logs(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no `{text}` in:\n{}", self.stderr);
        self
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
        self.exits(1).logs(text)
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
