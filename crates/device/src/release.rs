//! Turns our swap off, or unmounts our file system, before the block device is removed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use denseram_linux::systemd::JournalClosed;
use denseram_linux::{holders, mounts, retry_briefly, swap};
use denseram_size as size;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::file_system::{self, umount_helper};
use super::{Usage, persist, swap_area};
use crate::daemon::record::Record;

/// Whether to remove a kept directory even though its changes cannot be synced.
#[derive(Clone, Copy, PartialEq)]
pub enum Force {
    No,
    /// Only if the unsynced entries are all of a kind that the disk underneath can never hold.
    AtShutdown,
    Yes,
}

impl From<bool> for Force {
    fn from(is_forced: bool) -> Self {
        if is_forced { Self::Yes } else { Self::No }
    }
}

pub struct Release<'a> {
    pub record: &'a Record,
    /// The bytes of RAM that removing the device will free.
    pub held_bytes: u64,
    /// Whether the device still serves its data. If not, a check that cannot be made is skipped.
    pub has_data: bool,
    pub force: Force,
}

impl Release<'_> {
    /// Releases the device. Fails, with no data lost, if anyone else uses it. `node` is the metadata of its
    /// file in `/dev`.
    pub fn run(&self, node: &io::Result<fs::Metadata>) -> anyhow::Result<()> {
        let Record { name, device, .. } = self.record;
        let kept = self.record.kept.as_ref();
        let _closed = kept.and_then(|kept| JournalClosed::for_use_of(&kept.directory));
        if !self.has_data {
            file_system::shut_down(self.record);
        }
        let node = match node {
            Ok(node) => node,
            Err(error) if self.has_data => {
                bail!("cannot tell whether {name} is in use, so it stays: {device}: {error}")
            }
            Err(_) => {
                let number = self.record.device_number;
                let mounts = mounts::directories_of(number)?;
                let mut ours = mounts.iter().filter(|directory| self.is_ours(directory));
                return ours.try_for_each(|directory| self.unmount(directory, number));
            }
        };
        // Do most of the sync while the directory is still mounted. That work is kept even if unmounting
        // fails.
        self.sync(true)?;
        let mounts = self.check_unshared(node)?;
        self.turn_swap_off(node)?;
        for directory in &mounts {
            self.unmount(directory, node.rdev())?;
        }
        if !self.has_data {
            return Ok(());
        }
        let released = self.check_unclaimed().and_then(|()| self.sync(false));
        if let (Err(_), Some(directory)) = (&released, mounts.first()) {
            // Mount the device again, or programs would write to the directory underneath.
            file_system::mount(self.record, directory)?;
        }
        released
    }

    fn sync(&self, has_writers: bool) -> anyhow::Result<()> {
        let Some(kept) = self.record.kept.as_ref().filter(|_| self.has_data) else {
            return Ok(());
        };
        let name = &self.record.name;
        match persist::write_back(self.record, kept, has_writers) {
            Err(error)
                if self.force == Force::No
                    || self.force == Force::AtShutdown
                        && !error.is::<denseram_dirsync::Incomplete>() =>
            {
                bail!(
                    "{error:#}. Its files stay in RAM; fix that, or drop the changes since the last \
                 sync with `denseram remove --force {name}`"
                )
            }
            Err(error) if !has_writers => denseram_linux::warn(format_args!("{error:#}")),
            _ => {}
        }
        Ok(())
    }

    fn is_ours(&self, mounted: &Path) -> bool {
        let Usage::Mount(directory) = &self.record.usage else {
            return false;
        };
        // Compare the plain path first, because `canonicalize` may fail on a dead device's mount.
        directory == mounted || directory.canonicalize().is_ok_and(|real| real == mounted)
    }

    /// Fails if the device is mounted somewhere else, or open in another process. Returns our own mount
    /// points.
    fn check_unshared(&self, node: &fs::Metadata) -> anyhow::Result<Vec<PathBuf>> {
        let (name, mounts) = (&self.record.name, mounts::directories_of(node.rdev())?);
        if let Some(other) = mounts.iter().find(|directory| !self.is_ours(directory)) {
            let other = other.display();
            bail!("{name} is mounted on {other}; unmount that first");
        }
        let holders = || {
            holders::with_open_file(Path::new("/dev"), |open| {
                denseram_linux::files::is_same_file(open, node)
            })
        };
        retry_briefly(|| match holders()?.first() {
            Some(holder) => bail!("{name} is open in {holder}; close it there first"),
            None => Ok(()),
        })?;
        Ok(mounts)
    }

    fn turn_swap_off(&self, node: &fs::Metadata) -> anyhow::Result<()> {
        let Record { name, device, .. } = self.record;
        let Some(area) = swap::area_of(node).context("cannot read /proc/swaps")? else {
            return Ok(());
        };
        ensure!(
            matches!(self.record.usage, Usage::Swap { .. }),
            "{name} is in use as swap, and holds {}; once RAM has room for that, run `swapoff {device}`",
            size::format(area.used_bytes)
        );
        swap_area::turn_off(self.record, &area, self.held_bytes)
    }

    fn unmount(&self, directory: &Path, number: u64) -> anyhow::Result<()> {
        let (name, shown) = (&self.record.name, directory.display());
        ensure!(
            fs::metadata(directory).map_or(!self.has_data, |top| top.dev() == number),
            "something else is mounted over {shown}; unmount that first"
        );
        // A dead device is unmounted even if it is busy, since programs that still use it have nothing to
        // lose.
        let flags = if self.has_data {
            UnmountFlags::empty()
        } else {
            UnmountFlags::DETACH
        };
        let restore = file_system::unmount_parts(self.record)?;
        umount_helper::unregister(directory);
        let unmounted = rustix::mount::unmount(directory, flags).inspect_err(|_| {
            self.record
                .kept
                .iter()
                .for_each(|kept| umount_helper::register(&self.record.device, &kept.directory));
            restore();
        });
        unmounted.map_err(|errno| match errno {
            Errno::BUSY => anyhow!(
                "{name} is busy: something still uses {shown}; `fuser -vm {shown}` shows what"
            ),
            errno => anyhow!(errno).context(format!("cannot unmount {shown}")),
        })
    }

    /// Fails if the device cannot be opened exclusively. That also detects mounts in other namespaces, and
    /// holders such as device-mapper.
    fn check_unclaimed(&self) -> anyhow::Result<()> {
        let Record { name, device, .. } = self.record;
        let mut exclusive = File::options();
        exclusive.read(true).custom_flags(libc::O_EXCL);
        retry_briefly(|| match exclusive.open(device) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => bail!(
                "{name} is still in use: mounted in another namespace, or claimed by a driver; release it there first"
            ),
            Err(error) => {
                bail!("cannot tell whether {name} is in use, so it stays: {device}: {error}")
            }
            Ok(_) => Ok(()),
        })
    }
}
