//! System calls that the benchmark needs and rustix lacks: page cache residency and System V semaphores.

use std::fs::File;
use std::io;

use rustix::mm::{MapFlags, ProtFlags};

use super::checked;

/// How many bytes of a file to map at a time. It fits a 32-bit address space, and is a multiple of every page
/// size.
const WINDOW_BYTES: u64 = 256 << 20;

/// How many bytes of `file` are in the page cache, counted in whole pages.
pub fn cached_bytes(file: &File) -> io::Result<u64> {
    let page = rustix::param::page_size();
    let file_bytes = file.metadata()?.len();
    let mut cached_pages = 0;
    for offset in (0..file_bytes).step_by(WINDOW_BYTES as usize) {
        let length = (file_bytes - offset).min(WINDOW_BYTES) as usize;
        let mut pages = vec![0u8; length.div_ceil(page)];
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel picks a free address; the mapping is never read, and is unmapped
        // here. `pages` has the one byte for each mapped page that mincore writes.
        unsafe {
            let (protection, flags) = (ProtFlags::READ, MapFlags::SHARED);
            let window = rustix::mm::mmap(anywhere, length, protection, flags, file, offset)?;
            let asked = checked(libc::mincore(window, length, pages.as_mut_ptr()));
            rustix::mm::munmap(window, length)?;
            asked?;
        }
        cached_pages += pages.iter().filter(|&&state| state & 1 == 1).count() as u64;
    }
    Ok((cached_pages * page as u64).min(file_bytes))
}

/// A set of System V semaphores. It outlives the process, until [`Semaphores::remove`].
pub struct Semaphores(libc::c_int);

impl Semaphores {
    pub fn open(key: i32) -> io::Result<Self> {
        Self::get(key, 0, 0)
    }

    /// Creates the set if need be, open to every user, and gives each semaphore `value`.
    pub fn create(key: i32, count: u16, value: u16) -> io::Result<Self> {
        let set = Self::get(key, count, libc::IPC_CREAT | 0o666)?;
        for index in 0..count.into() {
            let value = libc::c_int::from(value);
            // SAFETY: SETVAL takes an integer, and touches no memory of ours.
            checked(unsafe { libc::semctl(set.0, index, libc::SETVAL, value) })?;
        }
        Ok(set)
    }

    fn get(key: i32, count: u16, flags: libc::c_int) -> io::Result<Self> {
        // SAFETY: all arguments are integers.
        checked(unsafe { libc::semget(key, count.into(), flags) }).map(Self)
    }

    pub fn remove(self) -> io::Result<()> {
        // SAFETY: IPC_RMID takes no further argument.
        checked(unsafe { libc::semctl(self.0, 0, libc::IPC_RMID) }).map(drop)
    }

    /// Subtracts one, or fails with `WouldBlock` if the semaphore is already zero.
    pub fn try_decrement(&self, index: u16) -> io::Result<()> {
        let mut operation = libc::sembuf {
            sem_num: index,
            sem_op: -1,
            sem_flg: libc::IPC_NOWAIT as libc::c_short,
        };
        // SAFETY: the pointer is to one `sembuf`, and the count is 1.
        checked(unsafe { libc::semop(self.0, &raw mut operation, 1) }).map(drop)
    }

    pub fn value(&self, index: u16) -> io::Result<i32> {
        // SAFETY: GETVAL takes no further argument.
        checked(unsafe { libc::semctl(self.0, index.into(), libc::GETVAL) })
    }
}
