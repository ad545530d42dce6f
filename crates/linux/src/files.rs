//! Careful handling of files that the user names, which may be pipes, or in use by another process.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::checked;

const PIPEFS_MAGIC: u32 = 0x5049_5045;
const WRITER_SECONDS: i64 = 2;

/// Opens a file for reading. A named pipe is refused if nothing is written to it within 2 s, since a plain
/// open could wait for ever. An anonymous pipe, as from a shell, has always had a writer, so it may take any
/// time.
pub fn open_input(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let is_named_pipe = file.metadata()?.file_type().is_fifo()
        && rustix::fs::fstatfs(&file)?.f_type as u32 != PIPEFS_MAGIC;
    let limit = Timespec {
        tv_sec: WRITER_SECONDS,
        tv_nsec: 0,
    };
    if is_named_pipe && poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&limit))? == 0 {
        return Err(io::Error::other(
            "it is a named pipe that nothing writes to; name a plain file",
        ));
    }
    rustix::io::ioctl_fionbio(&file, false)?;
    Ok(file)
}

/// True if both describe the same block device, or the same file.
pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    if one.file_type().is_block_device() {
        return other.file_type().is_block_device() && one.rdev() == other.rdev();
    }
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// The quota project id that new files in `directory` inherit. `None` if they inherit none.
pub fn inherited_project(directory: BorrowedFd) -> Option<u32> {
    const FS_IOC_FSGETXATTR: libc::Ioctl = libc::_IOR::<[u32; 7]>(b'X' as u32, 31);
    const FS_XFLAG_PROJINHERIT: u32 = 0x200;
    let mut facts = [0u32; 7];
    // SAFETY: the kernel writes a `struct fsxattr`, which has that size.
    checked(unsafe { libc::ioctl(directory.as_raw_fd(), FS_IOC_FSGETXATTR, &raw mut facts) })
        .ok()?;
    let [flags, _, _, project, ..] = facts;
    (flags & FS_XFLAG_PROJINHERIT != 0).then_some(project)
}

/// True if the kernel knows that this regular file is open elsewhere, even in a process that `/proc` hides
/// from us. False if the kernel cannot tell. The test is to take a write lease, which fails if the file is
/// open.
pub fn is_open_elsewhere(file: &File) -> bool {
    // If someone opened the file during the lease, the kernel would send SIGIO, which ends the process.
    super::process::ignore_signals(&[libc::SIGIO]);
    // SAFETY: takes no pointer.
    let lease =
        |kind: i32| checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) });
    let taken = lease(libc::F_WRLCK).and_then(|_| lease(libc::F_UNLCK));
    // NFS and SMB refuse the lease whenever they hold no delegation, so a refusal there proves nothing.
    const NETWORK: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    taken.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        && rustix::fs::fstatfs(file).is_ok_and(|facts| !NETWORK.contains(&(facts.f_type as u32)))
}
