//! Sets up a new mounted disk: makes its file system, starts its quota, fills it, and mounts it.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use denseram_linux::ext4::ReservedBlocks;
use denseram_linux::mounts;
use denseram_store::PAGE;
use rustix::fs::{Gid, Mode, Uid};

use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::file_system::{Unattached, drop_lost_and_found, make, mount, options};
use crate::spec::Spec;
use crate::{client, persist};

/// Makes the file system, and mounts it on `directory`. The file system first gets that directory's owner and
/// mode, and also its files if the directory is kept. So no program sees it half ready.
pub fn set_up(
    spec: &Spec,
    record: &mut Record,
    state: &SharedState,
    directory: &Path,
) -> anyhow::Result<()> {
    make(
        record.device.as_ref(),
        spec.size,
        state.0.size(),
        &spec.file_system.mkfs_options,
    )?;
    if spec.file_system.persist.is_some() {
        record.mount.options =
            options::with_restrictions_of(&File::open(directory)?.into(), &record.mount.options)?;
    }
    let top = Unattached::new(record)?.open()?;
    drop_lost_and_found(&top);
    state.set(StateField::FileSystemBytes, spec.size);
    start_quota(record, state, &top)?;
    if spec.file_system.persist.is_some() {
        let kept = persist::load(record, state, directory, &spec.file_system.pass_through)
            .with_context(|| format!("cannot keep {}", directory.display()))?;
        record.kept = Some(kept);
        if rustix::fs::statfs(directory).is_ok_and(|facts| mounts::is_tmpfs(&facts)) {
            let warning =
                "the directory underneath is on a tmpfs, so a reboot loses it all the same";
            record.warnings.push(warning.into());
        }
    } else {
        let covered = fs::metadata(directory)?;
        let (user, group) = (Uid::from_raw(covered.uid()), Gid::from_raw(covered.gid()));
        rustix::fs::fchown(&top, Some(user), Some(group))?;
        rustix::fs::fchmod(&top, Mode::from_raw_mode(covered.mode()))?;
    }
    record.entry().save(record)?;
    mount(record, directory)
}

/// Tells the worker where the file system's data blocks are, so that it can limit the free space to what RAM
/// can hold.
fn start_quota(record: &mut Record, state: &SharedState, top: &OwnedFd) -> anyhow::Result<()> {
    let facts = rustix::fs::fstatvfs(top)?;
    ensure!(
        facts.f_frsize == PAGE as u64,
        "the file system's blocks must be 4 KiB; take -b out of the mkfs options"
    );
    let tables = (state.capacity() / PAGE as u64).saturating_sub(facts.f_blocks);
    state.set(StateField::FirstDataBlock, tables);
    state.set(StateField::DataBlocks, facts.f_blocks);
    state.set(StateField::FileSystem, record.device_number);
    if let Err(error) = ReservedBlocks::open(record.device_number) {
        record.warnings.push(format!(
            "df does not show how much RAM is left, so writers are not stopped at the limit or when \
             the machine runs short; mount /sys writable ({error})"
        ));
    }
    client::update_free_space(&record.entry())
}
