//! The program under test, and running a command that must succeed.

use std::process::Command;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_denseram");

/// Runs a command that must succeed, and returns its standard output, trimmed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot start {command:?}: {error}. If the program is missing, use tools/test, which installs it and sets PATH")
    });
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{out}{errors}",
        output.status
    );
    out.trim().to_string()
}
