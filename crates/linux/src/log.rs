//! Writes messages to standard error, which for a device's processes is the device's log.

use std::io::Write;

/// Writes one line to the device's log, with a single `write` and without allocating.
pub fn log(name: &str, message: std::fmt::Arguments) {
    let mut line = std::io::Cursor::new([0; 512]);
    let _ = writeln!(line, "denseram: {name}: {message}");
    let _ = rustix::io::write(
        rustix::stdio::stderr(),
        &line.get_ref()[..line.position() as usize],
    );
}

/// Prints a warning for the user of a command.
pub fn warn(warning: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "denseram: warning: {warning}");
}
