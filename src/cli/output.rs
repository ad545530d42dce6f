//! Writing results and messages. A verb must outlive its terminal, where `eprint!` would panic.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Context;

use crate::config::{printable, shortened};

/// Writes a result. A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes our own text to standard error, as it is.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes a message, which may quote anything.
pub fn tell(message: impl Display) {
    let lines: Vec<_> = shortened(&format!("{message:#}"))
        .split('\n')
        .map(printable)
        .collect();
    note(&format!("denseram: {}\n", lines.join("\n")));
}
