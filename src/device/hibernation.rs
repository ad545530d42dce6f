//! Keeps systemd from hibernating while we hold swap.
//!
//! When it picks a swap area for the image, it passes over `/dev/zram*` by name, but would take
//! ours and lose the image with the power. Nor does another area help: making room for the image
//! swaps pages out after our process has been frozen.
//!
//! The keeper makes the kernel refuse too, but only a kernel with `memfd_secret`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Below the root. It is in RAM, so a ban ends with the device at the latest.
const DIRECTORY: &str = "run/systemd/sleep.conf.d";
const BAN: &str = "\
# Written and removed by denseram: swap in RAM cannot hold a hibernated system.
[Sleep]
AllowHibernation=no
AllowHybridSleep=no
AllowSuspendThenHibernate=no
";

/// The file that forbids hibernation for one device. Drop-ins apply by name, so it sorts last.
pub fn ban_file(root: &Path, name: &str) -> PathBuf {
    root.join(DIRECTORY)
        .join(format!("zz-denseram-{name}.conf"))
}

pub fn forbid(name: &str) -> anyhow::Result<()> {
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

pub fn allow(name: &str) -> anyhow::Result<()> {
    let file = ban_file(Path::new("/"), name);
    match fs::remove_file(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", file.display())),
    }
}
