//! Runs `bench`, `report` and `compare`, and reads their output.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use super::program::PROGRAM;

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn failed(self, status: i32, message: &str) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert!(self.stderr.contains(message), "{}", self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }

    pub fn runs(&self) -> Vec<Value> {
        self.json()["runs"].as_array().unwrap().clone()
    }

    /// The fields of the last line of standard output.
    pub fn row(&self) -> Vec<&str> {
        self.stdout.lines().last().unwrap().split(',').collect()
    }
}

/// A command that runs in `directory`. `arguments` is split at spaces.
pub fn command(program: impl AsRef<Path>, directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command
        .current_dir(directory)
        .args(arguments.split_whitespace());
    command
}

pub fn run(mut command: Command, input: impl AsRef<[u8]>) -> Outcome {
    command.env_remove("CLICOLOR_FORCE");
    let mut command = assert_cmd::Command::from_std(command);
    command.write_stdin(input.as_ref()).output().unwrap().into()
}

pub fn denseram(directory: &Path, arguments: &str) -> Outcome {
    run(command(PROGRAM, directory, arguments), "")
}

pub fn report(input: impl AsRef<[u8]>, format: &str) -> Outcome {
    let arguments = format!("report - --format {format}");
    run(command(PROGRAM, Path::new("/"), &arguments), input)
}

/// A scratch directory on a disk. It is under `target/`, because `/tmp` may be in RAM.
pub fn disk_directory() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn ram_directory() -> TempDir {
    TempDir::new_in("/dev/shm").unwrap()
}

#[track_caller]
pub fn assert_empty(directory: &Path) {
    let left: Vec<_> = directory.read_dir().unwrap().collect();
    assert!(left.is_empty(), "left behind: {left:?}");
}

/// Makes a link to denseram with another name, such as `bonnie++`, and returns its path.
pub fn link(directory: &Path, name: &str) -> PathBuf {
    let link = directory.join(name);
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    link
}

/// Adds the flags that make bonnie++ run as the current user and skip its check of the RAM size.
pub fn as_self(flags: &str) -> String {
    format!("-u {} -r 0 {flags}", rustix::process::getuid().as_raw())
}
