//! Putting swap or a file system on a block device, and taking it off again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use super::Usage;
use crate::daemon::record::Record;
use crate::size;
use crate::sys::machine::{self, ProcFile};
use crate::sys::retry_briefly;
use crate::sys::{programs, swap};

pub fn mkfs() -> anyhow::Result<PathBuf> {
    programs::find("mkfs.ext4").context("--mount needs mkfs.ext4; install e2fsprogs")
}

/// Checks a mount point, which need not exist yet.
pub fn check_mount_point(directory: &Path) -> anyhow::Result<()> {
    let shown = directory.display();
    let facts = match fs::metadata(directory) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            return Ok(());
        }
        facts => facts.with_context(|| format!("cannot examine {shown}"))?,
    };
    ensure!(facts.is_dir(), "{shown} is not a directory");
    let above = fs::metadata(directory.join(".."))?;
    ensure!(
        above.dev() != facts.dev() || above.ino() != facts.ino(),
        "{shown} is the root directory"
    );
    ensure!(
        above.dev() == facts.dev()
            || machine::mounts_of(facts.dev())?
                .iter()
                .all(|mounted| Some(mounted) != directory.canonicalize().ok().as_ref()),
        "something is already mounted on {shown}; unmount it, or choose another directory"
    );
    Ok(())
}

/// How many directories [`make_mount_point`] would make.
pub fn missing_directories(directory: &Path) -> usize {
    directory
        .ancestors()
        .take_while(|path| !path.exists())
        .count()
}

/// Makes a mount point for the user who ran sudo, if any.
pub fn make_mount_point(directory: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let id = |variable| std::env::var(variable).ok()?.parse().ok();
    Ok(chown(directory, id("SUDO_UID"), id("SUDO_GID"))?)
}

/// Makes ext4 and mounts it, with the owner and mode of the directory that it covers.
pub fn mount(device: &Path, directory: &Path) -> anyhow::Result<()> {
    let made = Command::new(mkfs()?)
        .args(programs::EXT4_OPTIONS.split(' '))
        .arg(device)
        .stdin(Stdio::null())
        .output()
        .context("cannot run mkfs.ext4")?;
    ensure!(
        made.status.success(),
        "mkfs.ext4 failed: {}",
        String::from_utf8_lossy(&made.stderr).trim()
    );
    let covered = fs::metadata(directory)?;
    rustix::mount::mount(
        device,
        directory,
        "ext4",
        MountFlags::NOATIME | MountFlags::NODEV | MountFlags::NOSUID,
        c"discard",
    )
    .map_err(|errno| match errno {
        Errno::NODEV => anyhow!("the kernel has no ext4; run `modprobe ext4`"),
        errno => anyhow!(errno).context(format!("cannot mount on {}", directory.display())),
    })?;
    // It serves only fsck, and gets in the way of programs that expect an empty directory.
    let _ = fs::remove_dir(directory.join("lost+found"));
    chown(directory, Some(covered.uid()), Some(covered.gid()))?;
    Ok(fs::set_permissions(
        directory,
        fs::Permissions::from_mode(covered.mode()),
    )?)
}

/// Undoes what `create` put on the block device. Fails, with nothing lost, if anyone else uses it.
/// `facts` are of its node, and `held_bytes` is the RAM that the device's end will free.
/// Unless it still `has_data`, a check that cannot be made is passed over.
pub fn release(
    record: &Record,
    facts: &fs::Metadata,
    held_bytes: u64,
    has_data: bool,
) -> anyhow::Result<()> {
    let (device, name) = (Path::new(&record.device), &record.name);
    let ours = if let Usage::Mount(directory) = &record.usage {
        directory.canonicalize().ok()
    } else {
        None
    };
    let mounts = machine::mounts_of(facts.rdev())?;
    if let Some(other) = mounts
        .iter()
        .find(|&directory| Some(directory) != ours.as_ref())
    {
        bail!(
            "{name} is mounted on {}; unmount that first",
            other.display()
        );
    }
    let is_closed =
        || match machine::holders(Path::new("/dev"), |open| swap::is_same(open, facts))?.first() {
            Some(holder) => bail!("{name} is open in {holder}; close it there first"),
            None => Ok(()),
        };
    retry_briefly(is_closed)?;

    if let Some((size, used)) = swap::usage_of(facts).context("cannot read /proc/swaps")? {
        ensure!(
            record.is_swap(),
            "{name} is in use as swap, and holds {}; once RAM has room for that, run `swapoff {}`",
            size::format(used),
            record.device
        );
        let meminfo = ProcFile::open("/proc/meminfo")?;
        let [free_swap] = meminfo.read(["SwapFree"]);
        let room = meminfo.available_ram() + held_bytes + free_swap.saturating_sub(size - used);
        ensure!(
            used <= room,
            "{name} holds {} of swap, and only {} would fit elsewhere; end some programs first",
            size::format(used),
            size::format(room)
        );
        swap::turn_off(device).context("cannot turn swap off")?;
    }
    for directory in &mounts {
        ensure!(
            fs::metadata(directory).is_ok_and(|top| top.dev() == facts.rdev()),
            "something else is mounted over {}; unmount that first",
            directory.display()
        );
        rustix::mount::unmount(directory, UnmountFlags::empty()).map_err(|errno| match errno {
            Errno::BUSY => anyhow!(
                "{name} is busy: something still uses {0}; `fuser -vm {0}` shows what",
                directory.display()
            ),
            errno => anyhow!(errno).context(format!("cannot unmount {}", directory.display())),
        })?;
    }
    // This sees mounts in other namespaces, and holders such as device-mapper.
    retry_briefly(|| {
        match File::options()
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(device)
        {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => bail!(
                "{name} is still in use: mounted in another namespace, or claimed by a driver; release it there first"
            ),
            Err(error) if has_data => bail!(
                "cannot tell whether {name} is in use, so it stays: {}: {error}",
                device.display()
            ),
            _ => Ok(()),
        }
    })
}
