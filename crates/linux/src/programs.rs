//! Finds and runs system programs, such as `modprobe` and `systemd-run`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Finds a program in `PATH` or in the system directories, which `su` and cron leave out of `PATH`.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin", "/usr/bin", "/bin"].map(PathBuf::from));
    directories
        .map(|directory| directory.join(name))
        .find(|program| program.is_file())
}

/// Runs `command` and waits for it. If it fails, the error has `name` and the command's standard error.
pub fn run(name: &str, command: &mut Command) -> io::Result<()> {
    output(name, command).map(drop)
}

/// Like [`run`], and returns the command's standard output.
pub fn output(name: &str, command: &mut Command) -> io::Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(|error| io::Error::other(format!("cannot run {name}: {error}")))?;
    let said = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(io::Error::other(format!("{name} failed: {}", said.trim()))),
    }
}

/// Loads a kernel module, unless the path `sign` exists. A failure is ignored here, because opening the
/// driver then fails with a better message.
pub fn load_module(module: &str, sign: &str) {
    if let (false, Some(modprobe)) = (Path::new(sign).exists(), find("modprobe")) {
        let _ = Command::new(modprobe)
            .args(["-q", module])
            .stdin(Stdio::null())
            .output();
    }
}
