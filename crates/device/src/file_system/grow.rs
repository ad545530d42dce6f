//! Grows a mounted disk's file system. The block device was made larger than the file system to allow for
//! this.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use denseram_linux::{ext4, inode_table, mounts, programs};
use denseram_size::{self as size, MIB};
use denseram_store::{PAGE, SharedRegion};
use rustix::mount::UnmountFlags;

use super::make::{check, drop_lost_and_found};
use super::mount::{mount, unmount_passed};
use super::unattached::Unattached;
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::{Usage, client};

/// Fails unless a device's file system can grow to `bytes`. Returns false if it already has that size.
pub fn check_growth(record: &Record, bytes: u64) -> anyhow::Result<bool> {
    let (name, state) = (
        &record.name,
        SharedState(SharedRegion::attach(record.region)?),
    );
    let [present, largest] = [state.capacity(), state.0.size()];
    // Ignore a difference below 1 MiB. Sizes are rounded, and a size given as a share of RAM drifts a little.
    if bytes.abs_diff(present) < MIB {
        return Ok(false);
    }
    ensure!(
        matches!(record.usage, Usage::Mount(_)),
        "only a mounted disk can change its size; create {name} anew"
    );
    ensure!(
        bytes > present,
        "{name} has {} and cannot shrink; lower its limit instead",
        size::format(present)
    );
    ensure!(
        bytes <= largest,
        "{name} can grow to at most {}; for more, create it anew",
        size::format(largest)
    );
    ensure!(
        record.kept.is_none() || inode_table::can_grow(&File::open(&record.device)?)?,
        "{name} was made without ext4's resize_inode, which a kept directory needs to grow"
    );
    Ok(true)
}

/// Grows a device's file system to `bytes`.
pub fn grow(record: &Record, bytes: u64) -> anyhow::Result<()> {
    if !check_growth(record, bytes)? {
        return Ok(());
    }
    let state = SharedState(SharedRegion::attach(record.region)?);
    let (blocks, top) = (bytes / PAGE as u64, Unattached::new(record)?.open()?);
    let resized = ext4::resize(top.as_fd(), blocks);
    drop(top);
    match resized {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            grow_unmounted(record, blocks)
                .context("without CAP_SYS_RESOURCE, a disk grows only while nothing uses it")?
        }
        resized => resized.context("ext4 cannot grow; `dmesg` says why")?,
    }
    let top = Unattached::new(record)?.open()?;
    state.set(StateField::DataBlocks, rustix::fs::fstatvfs(&top)?.f_blocks);
    state.set(StateField::FileSystemBytes, blocks * PAGE as u64);
    // If the file system was mounted again, the worker must reopen its settings in sysfs. It does so at a
    // write, so cause one.
    rustix::fs::syncfs(top)?;
    client::update_free_space(&record.entry())
}

/// Unmounts the file system, grows it to `blocks` blocks with resize2fs, and mounts it again.
fn grow_unmounted(record: &Record, blocks: u64) -> anyhow::Result<()> {
    let program = programs::find("resize2fs").context("resize2fs is missing; install e2fsprogs")?;
    let [directory] = &mounts::directories_of(record.device_number)?[..] else {
        bail!("it is not mounted in exactly one place");
    };
    unmount_passed(&record.name, || {
        Ok(rustix::mount::unmount(directory, UnmountFlags::empty())?)
    })?;
    let resize = || {
        // e2fsck also refuses a file system that is still mounted in another namespace.
        check(record)?;
        let arguments = [&record.device, &blocks.to_string()];
        programs::run("resize2fs", Command::new(program).args(arguments))?;
        drop_lost_and_found(&Unattached::new(record)?.open()?);
        Ok(())
    };
    resize().and(mount(record, directory))
}
