//! The administrator's programs that we run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Finds a program. `su` and cron leave the system directories out of the search path.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin", "/usr/bin", "/bin"].map(PathBuf::from));
    directories
        .map(|directory| directory.join(name))
        .find(|program| program.is_file())
}

/// Loads a kernel module unless `sign` exists. A failure shows when its driver is opened, with a
/// better message.
pub fn load_module(module: &str, sign: &str) {
    if let (false, Some(modprobe)) = (Path::new(sign).exists(), find("modprobe")) {
        let _ = Command::new(modprobe)
            .args(["-q", module])
            .stdin(Stdio::null())
            .output();
    }
}
