//! The drop-in that keeps systemd from hibernating, for swap that will not be paused first.
//!
//! When systemd picks a swap area for the hibernation image, it skips `/dev/zram*` by name. But it would
//! accept our device, and the image would be lost at power-off.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Relative to the root directory. `/run` is in RAM, so a ban never survives a reboot.
const DIRECTORY: &str = "run/systemd/sleep.conf.d";
const BAN: &str = "\
# Written and removed by denseram: swap in RAM cannot hold a hibernated system.
[Sleep]
AllowHibernation=no
AllowHybridSleep=no
AllowSuspendThenHibernate=no
";

/// The drop-in file that forbids hibernation for one device. Drop-ins apply in name order, so the `zz-`
/// prefix makes ours override the others.
pub fn ban_file(root: &Path, name: &str) -> PathBuf {
    root.join(DIRECTORY)
        .join(format!("zz-denseram-{name}.conf"))
}

pub(crate) fn forbid(name: &str) -> anyhow::Result<()> {
    let root = Path::new("/");
    let file = ban_file(root, name);
    fs::create_dir_all(root.join(DIRECTORY))
        .and_then(|()| fs::write(&file, BAN))
        .with_context(|| {
            format!(
                "systemd may hibernate into this swap; cannot write {}",
                file.display()
            )
        })
}

pub(crate) fn allow(name: &str) -> anyhow::Result<()> {
    let file = ban_file(Path::new("/"), name);
    match fs::remove_file(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", file.display())),
    }
}
