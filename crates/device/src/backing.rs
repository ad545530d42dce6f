//! Opens a backing store, after checking that overwriting it would harm nobody else's data.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use denseram_linux::{files, holders, mounts, retry_briefly, swap};
use denseram_size::{self as size, MIB};
use denseram_store::{MAX_BACKING, MIN_BACKING};
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;

use super::{Backing, Spec, Usage, client, signatures};
use crate::daemon::record::Record;
use crate::daemon::registry::{self, RegistryEntry};

/// A backing store that has passed all checks, and may be overwritten.
pub struct OpenedBacking {
    pub file: File,
    pub path: PathBuf,
    pub bytes: u64,
    pub warning: Option<String>,
    /// True if we created the file. It must then be deleted if creating the device fails.
    pub created: bool,
    /// True if it holds data that is not ours, which `--force` allows us to erase.
    foreign: bool,
}

/// Opens and checks a backing store, and creates the file if it is missing. Existing contents are not
/// changed.
pub fn open(backing: &Backing, spec: &Spec) -> anyhow::Result<OpenedBacking> {
    let path = resolve(&backing.path)?;
    let about = || format!("cannot use {} as backing store", path.display());
    let created = !path.exists();
    check_place(&path, spec).with_context(about)?;
    let file = open_exclusively(&path, created).with_context(about)?;
    let opened = examine(file, &path, created, backing, spec).with_context(about);
    if created && opened.is_err() {
        let _ = fs::remove_file(&path);
    }
    opened
}

/// Opens the backing store of a device whose processes have died.
pub fn reopen(path: &Path, spec: &Spec) -> anyhow::Result<File> {
    let backing = spec.backing.as_ref().filter(|_| path.exists());
    let backing = backing
        .with_context(|| format!("its backing store {} is gone; put it back", path.display()))?;
    Ok(open(backing, spec)?.file)
}

/// Makes an empty file that cannot grow, to replace a backing store that is gone. Every read and write fails.
pub fn stand_in() -> io::Result<File> {
    let file = rustix::fs::memfd_create("gone", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::GROW)?;
    Ok(file.into())
}

/// Fails unless the backing store's path still leads to the file that the process `keeper` has open.
pub fn check_reopens(record: &Record, keeper: u64) -> anyhow::Result<()> {
    let Some((path, fd)) = record.backing.as_ref().zip(record.fds.backing) else {
        return Ok(());
    };
    let held = fs::metadata(format!("/proc/{keeper}/fd/{fd}"))?;
    ensure!(
        fs::metadata(path).is_ok_and(|named| files::is_same_file(&named, &held)),
        "its backing store is no longer at {}",
        path.display()
    );
    Ok(())
}

impl OpenedBacking {
    /// Takes the backing store into use. A file is made private and allocated, and foreign signatures are
    /// erased.
    pub fn claim(&self) -> anyhow::Result<()> {
        let facts = self.file.metadata()?;
        if facts.is_file() {
            self.file
                .set_permissions(fs::Permissions::from_mode(0o600))?;
            match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, self.bytes) {
                Err(Errno::OPNOTSUPP) => self.file.set_len(self.bytes.max(facts.len()))?,
                Err(Errno::NOSPC | Errno::FBIG | Errno::DQUOT) => {
                    self.file.set_len(facts.len())?;
                    bail!(
                        "there is no room for {} at {}; give a smaller --backing-size",
                        size::format(self.bytes),
                        self.path.display()
                    )
                }
                result => result?,
            }
        }
        if self.foreign {
            signatures::erase(&self.file, &self.path)?;
        }
        Ok(())
    }
}

/// The canonical path of a backing store. Only its directory has to exist.
pub fn resolve(path: &Path) -> anyhow::Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    let beside = || {
        Some(
            absolute
                .parent()?
                .canonicalize()
                .ok()?
                .join(absolute.file_name()?),
        )
    };
    let resolved = absolute.canonicalize().ok().or_else(beside);
    resolved.with_context(|| {
        format!(
            "cannot use {} as backing store: its directory does not exist",
            path.display()
        )
    })
}

fn check_place(path: &Path, spec: &Spec) -> anyhow::Result<()> {
    if let Usage::Mount(directory) = &spec.usage {
        let directory = directory
            .canonicalize()
            .unwrap_or_else(|_| directory.clone());
        ensure!(
            !path.starts_with(directory),
            "it would be on the device itself; choose a path outside the mount point"
        );
    }
    ensure!(
        !path.is_symlink(),
        "it is a link to something that is not there"
    );
    let facts = fs::metadata(path).or_else(|_| fs::metadata(path.parent().unwrap_or(path)))?;
    let is_block = facts.file_type().is_block_device();
    ensure!(
        is_block || facts.is_file() || !path.exists(),
        "it is neither a plain file nor a block device"
    );
    // A missing path under /dev is meant as a block device, so do not create a file there.
    ensure!(
        is_block || path.exists() || !path.starts_with("/dev") || path.starts_with("/dev/shm"),
        "there is no such device"
    );
    // A device whose processes have died holds no lock on its backing store, but still has pages there.
    for other in client::records().filter(|it| it.name != spec.name && it.has_lasting_region()) {
        let theirs = other.backing.and_then(|path| fs::metadata(path).ok());
        ensure!(
            !(path.exists() && theirs.is_some_and(|theirs| files::is_same_file(&theirs, &facts))),
            "it is in use by the denseram device {}",
            other.name
        );
    }
    for name in registry::names()? {
        let entry = RegistryEntry::new(&name)?;
        if entry.has_ended() {
            continue;
        }
        let device = entry
            .load()?
            .and_then(|record| fs::metadata(record.device).ok());
        let under = if is_block { facts.rdev() } else { facts.dev() };
        ensure!(
            device.is_none_or(|device| device.rdev() != under),
            "it is on the denseram device {name}, which is RAM; choose a path on flash"
        );
    }
    Ok(())
}

/// Opens the backing store, or creates it if `created` is true. Fails if anyone else is using it.
fn open_exclusively(path: &Path, created: bool) -> anyhow::Result<File> {
    if !created {
        check_unused(path, &fs::metadata(path)?)?;
    }
    let mut options = File::options();
    // On a block device, O_EXCL fails while the device or one of its partitions is mounted or claimed.
    options
        .read(true)
        .write(true)
        .create_new(created)
        .mode(0o600)
        .custom_flags(libc::O_EXCL);
    let file = options.open(path).map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => anyhow!("it is mounted or in use"),
        _ => error.into(),
    })?;
    if file.metadata()?.is_file() {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("it is in use"),
            locked => locked.context("cannot lock it, to tell whether it is in use")?,
        }
        retry_briefly(|| match !created && files::is_open_elsewhere(&file) {
            true => bail!("it is in use by a process that is hidden from this one"),
            false => Ok(()),
        })?;
    }
    Ok(file)
}

/// Checks the backing store's file system, size and contents.
fn examine(
    mut file: File,
    path: &Path,
    created: bool,
    backing: &Backing,
    spec: &Spec,
) -> anyhow::Result<OpenedBacking> {
    let is_file = file.metadata()?.is_file();
    const IN_RAM: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    let in_ram = is_file && IN_RAM.contains(&(rustix::fs::fstatfs(&file)?.f_type as u32));
    let direct = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
    let flaw = in_ram
        .then_some("is itself in RAM")
        .or((!direct).then_some("has no direct I/O"));
    if let (Some(flaw), true) = (flaw, spec.is_swap()) {
        bail!(
            "its file system {flaw}, which swap cannot spill to; choose a partition or a file on flash"
        );
    }

    let present = file.seek(SeekFrom::End(0))?;
    let default = if is_file && present < MIN_BACKING {
        spec.size.max(MIN_BACKING)
    } else {
        present
    };
    let bytes = backing.size.unwrap_or(default.min(MAX_BACKING));
    super::check_backing_size(bytes).map_err(anyhow::Error::msg)?;
    ensure!(
        is_file || bytes <= present,
        "it has only {}; give a smaller --backing-size",
        size::format(present)
    );

    // With --force, we only need to know whether the first MiB must be erased.
    let searched = if backing.force {
        present.min(MIB)
    } else {
        present
    };
    let found = match signatures::foreign_contents(&file, path, searched) {
        Err(error) if backing.force => Some(error.to_string()),
        found => found?,
    };
    if let (Some(found), false) = (&found, backing.force) {
        bail!("it holds {found}; pass --force to overwrite that");
    }
    let warning = flaw.map(|flaw| {
        format!("the backing store's file system {flaw}, so spilling may save no memory")
    });
    Ok(OpenedBacking {
        file,
        path: path.into(),
        bytes,
        warning,
        created,
        foreign: found.is_some(),
    })
}

fn check_unused(path: &Path, facts: &Metadata) -> anyhow::Result<()> {
    ensure!(swap::area_of(facts)?.is_none(), "it is in use as swap");
    if facts.file_type().is_block_device()
        && let Some(directory) = mounts::directories_of(facts.rdev())?.first()
    {
        bail!("it is mounted on {}", directory.display());
    }
    // Search other paths only if the file has other hard links, because `stat` can hang on a dead mount.
    let under = if facts.nlink() > 1 {
        Path::new("/")
    } else {
        path
    };
    let is_it = |other: &Metadata| files::is_same_file(other, facts);
    let is_named = |name: &Path| {
        name.starts_with(under) && fs::metadata(name).is_ok_and(|other| is_it(&other))
    };
    for device in fs::read_dir("/sys/block").into_iter().flatten().flatten() {
        let behind =
            fs::read_to_string(device.path().join("loop/backing_file")).unwrap_or_default();
        ensure!(
            !is_named(Path::new(behind.trim_end_matches('\n'))),
            "it is in use by /dev/{}",
            device.file_name().display()
        );
    }
    match holders::with_open_file(under, is_it)?.first() {
        Some(holder) => bail!("it is in use by {holder}"),
        None => Ok(()),
    }
}
