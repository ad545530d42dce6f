//! Reads whether the kernel can hibernate, and keeps a copy of its answer from before our swap forbade that.

use std::path::{Path, PathBuf};
use std::{fs, io};

use denseram_linux::systemd;

/// The files of `/sys/power` that change when hibernation is forbidden. `state` is copied last, so its copy
/// shows that both are there.
pub const NAMES: [&str; 2] = ["disk", "state"];
pub const COPIES: &str = "/run/denseram/power";

pub fn original(name: &str) -> PathBuf {
    Path::new("/sys/power").join(name)
}

pub fn copy(name: &str) -> PathBuf {
    Path::new(COPIES).join(name)
}

pub fn kernel_can_hibernate() -> bool {
    fs::read_to_string(original("state")).is_ok_and(|states| states.contains("disk"))
}

/// True if the kernel could hibernate before our swap started.
pub fn are_copied() -> bool {
    copy("state").exists()
}

/// Copies the files for logind, once per boot. Call it before a keeper forbids hibernation: afterwards, our
/// refusal cannot be told from that of `nohibernate` or Secure Boot.
pub fn remember() -> io::Result<()> {
    if are_copied() || !systemd::is_running() || !kernel_can_hibernate() {
        return Ok(());
    }
    let texts = NAMES.map(|name| fs::read(original(name)));
    // Another device may have forbidden hibernation meanwhile.
    if !kernel_can_hibernate() {
        return Ok(());
    }
    fs::create_dir_all(COPIES)?;
    let unfinished = copy(&format!("new-{}", std::process::id()));
    NAMES.iter().zip(texts).try_for_each(|(name, text)| {
        fs::write(&unfinished, text?)?;
        fs::rename(&unfinished, copy(name))
    })
}
