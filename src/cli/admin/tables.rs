//! Looks devices up in the machine's tables of swap areas and mounts, and in `/etc/fstab`.

use std::path::{Path, PathBuf};

use denseram_linux::fstab::{self, FstabLine};
use denseram_linux::{mounts, swap};

/// The lines of `/etc/fstab`, or of the file in `SYSTEMD_FSTAB`, which systemd honours too.
pub fn fstab() -> Vec<FstabLine> {
    fstab::read(
        std::env::var_os("SYSTEMD_FSTAB")
            .unwrap_or("/etc/fstab".into())
            .as_ref(),
    )
}

/// A block device's mount point, or `[SWAP]` as zramctl prints it. `None` if the device is neither mounted
/// nor swap.
pub fn use_of(device: &str) -> Option<PathBuf> {
    let device = Path::new(device);
    if swap::areas()
        .unwrap_or_default()
        .iter()
        .any(|swap| swap.path == device)
    {
        return Some("[SWAP]".into());
    }
    let mount = mounts::all()
        .ok()?
        .into_iter()
        .find(|mount| mount.source == device);
    mount.map(|mount| mount.directory)
}
