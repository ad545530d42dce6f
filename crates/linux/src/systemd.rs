//! Helpers for systemd: detecting it, naming units, and getting journald out of a directory.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::programs;
use crate::holders;

/// True if systemd manages this machine. This is the test that sd_booted(3) makes.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The name that systemd.unit(5) gives to the mount unit of a directory.
pub fn mount_unit(directory: &Path) -> String {
    escaped(directory) + ".mount"
}

/// The name of the swap unit of a device or a file.
pub fn swap_unit(area: &Path) -> String {
    escaped(area) + ".swap"
}

fn escaped(path: &Path) -> String {
    let relative = PathBuf::from_iter(path.iter().skip(1));
    let escape = |(index, &byte): (usize, &u8)| match byte {
        b'/' => "-".into(),
        b'.' if index > 0 => ".".into(),
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b':' | b'_' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    match relative.as_os_str().as_bytes() {
        [] => "-".into(),
        bytes => String::from_iter(bytes.iter().enumerate().map(escape)),
    }
}

/// While this value exists, journald logs to /run, and so has no file open in /var/log.
pub struct JournalClosed(());

impl JournalClosed {
    /// Makes journald close its files in `directory`. `None` if it has none open there.
    pub fn for_use_of(directory: &Path) -> Option<Self> {
        let holders = holders::with_open_file(directory, |_| true).ok()?;
        let mut programs = holders.iter().map(|holder| &holder.program);
        programs.find(|program| program.ends_with("/systemd-journald"))?;
        journalctl("--relinquish-var");
        Some(Self(()))
    }
}

impl Drop for JournalClosed {
    fn drop(&mut self) {
        journalctl("--flush");
    }
}

/// A failure is ignored here. The caller notices it later, when journald's files are still open.
fn journalctl(request: &str) {
    if let Some(program) = programs::find("journalctl") {
        let mut command = Command::new(program);
        let _ = command.arg(request).stdin(Stdio::null()).output();
    }
}
