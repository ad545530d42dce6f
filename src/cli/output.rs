//! Writes results to standard output and messages to standard error.
//!
//! Use these functions instead of `print!` and `eprint!`, which panic if the terminal has been closed.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use denseram_config::{printable, shortened};
use rustix::fs::{FileType, fstat};

/// Where standard output goes.
#[derive(PartialEq)]
pub enum Destination {
    /// To the same terminal, pipe or file as standard error.
    WithStderr,
    /// To another program, such as `less` or `tee`, which may well show it.
    Pipe,
    File,
}

impl Destination {
    pub fn of_stdout() -> Self {
        let (Ok(out), Ok(errors)) = (fstat(io::stdout()), fstat(io::stderr())) else {
            return Self::File;
        };
        match FileType::from_raw_mode(out.st_mode) {
            _ if (out.st_dev, out.st_ino) == (errors.st_dev, errors.st_ino) => Self::WithStderr,
            FileType::Fifo | FileType::Socket => Self::Pipe,
            _ => Self::File,
        }
    }
}

/// Writes a result to standard output. A closed pipe, as when piping into `head`, is not an error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes `text` to standard error, with no prefix, escaping or newline.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes `denseram: MESSAGE` to standard error. The message may quote untrusted input: control characters
/// are escaped, and very long words and lines are shortened.
pub fn print_message(message: impl Display) {
    let lines: Vec<_> = shortened(&format!("{message:#}"))
        .split('\n')
        .map(printable)
        .collect();
    note(&format!("denseram: {}\n", lines.join("\n")));
}

/// Runs `act` on every item, printing each error and continuing, so that one broken device does not block the
/// others. Returns a failure code if any item failed.
pub fn for_each_reporting<T>(
    items: impl IntoIterator<Item = T>,
    mut act: impl FnMut(T) -> anyhow::Result<()>,
) -> ExitCode {
    let failures = items.into_iter().filter_map(|item| act(item).err());
    if failures.map(print_message).count() == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
