//! Wraps the loop driver's ioctls, and the FUSE ioctl that clones a connection.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;

const LOOP_CLR_FD: libc::Ioctl = 0x4C01;
const LOOP_SET_STATUS64: libc::Ioctl = 0x4C04;
const LOOP_GET_STATUS64: libc::Ioctl = 0x4C05;
const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;
const FUSE_DEV_IOC_CLONE: libc::Ioctl = libc::_IOR::<u32>(229, 0);

/// The kernel's `struct loop_config`. The fields that we leave at zero are merged into two arrays.
#[allow(non_camel_case_types)]
#[repr(C)]
struct loop_config {
    file: i32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<loop_config>() == 304);

/// Returns the number of a free loop device, which the kernel creates if necessary. Another program may take
/// the device before the caller binds it.
pub fn find_free(control: BorrowedFd) -> io::Result<i32> {
    // SAFETY: takes no argument.
    checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })
}

/// Binds `device` to `file`, with direct I/O.
pub fn bind(device: BorrowedFd, file: BorrowedFd, block_size: u32) -> io::Result<()> {
    let config = loop_config {
        file: file.as_raw_fd(),
        block_size,
        before_flags: [0; 13],
        flags: LO_FLAGS_DIRECT_IO,
        after_flags: [0; 30],
    };
    // SAFETY: the kernel reads one `struct loop_config`.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) }).map(drop)
}

/// Makes the loop `device` release its file as soon as the last process has closed the device.
pub fn unbind(device: BorrowedFd) -> io::Result<()> {
    // SAFETY: takes no argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CLR_FD, 0) }).map(drop)
}

/// Cancels an [`unbind`] that is still waiting for a process to close the device.
pub fn cancel_unbind(device: BorrowedFd) -> io::Result<()> {
    /// The size of `struct loop_info64`, in 32-bit words.
    const WORDS: usize = 58;
    /// The index of the word that holds `lo_flags`.
    const FLAGS: usize = 13;
    let mut info = [0_u32; WORDS];
    // SAFETY: the kernel writes one `struct loop_info64`, which is as long as `info`.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64, &mut info) })?;
    info[FLAGS] &= !LO_FLAGS_AUTOCLEAR;
    // SAFETY: the kernel reads one `struct loop_info64`, which is as long as `info`.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_STATUS64, &info) }).map(drop)
}

/// Makes `fresh`, a newly opened /dev/fuse, a second descriptor for the FUSE `connection`.
pub fn join_fuse_connection(fresh: BorrowedFd, connection: BorrowedFd) -> io::Result<()> {
    let number = connection.as_raw_fd();
    // SAFETY: the kernel reads one 32-bit number.
    checked(unsafe { libc::ioctl(fresh.as_raw_fd(), FUSE_DEV_IOC_CLONE, &number) }).map(drop)
}
