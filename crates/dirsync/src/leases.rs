//! Opens files in RAM on which another program may have a write lease, as file servers do.
//!
//! Opening such a file waits until the lease's holder lets go, and the holder may first write its cached data.
//! While the file system is frozen, that write would wait for the sync.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::ensure;
use denseram_linux::retry_briefly;
use rustix::fs::OFlags;

use super::tree::reopen;

/// The most leases that one sync breaks by thawing. Each has paused the writers for a second.
const MOST_BROKEN_LEASES: usize = 8;

/// The error of an [`open`] that needs a thaw first. The field is the file, opened with `O_PATH`.
#[derive(Debug)]
pub struct Leased(OwnedFd);

impl std::fmt::Display for Leased {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("another program has a lease on a file")
    }
}

impl std::error::Error for Leased {}

/// Opens the `O_PATH` descriptor `found` for reading. If `is_frozen`, waits only briefly for a lease.
pub fn open(found: &OwnedFd, is_frozen: bool) -> anyhow::Result<File> {
    if !is_frozen {
        return Ok(reopen(found, OFlags::RDONLY)?);
    }
    match retry_briefly(|| reopen(found, OFlags::RDONLY | OFlags::NONBLOCK)) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(Leased(found.try_clone()?).into())
        }
        opened => Ok(opened?),
    }
}

/// The files whose leases a sync has broken. They stay open, because an open file can get no new write lease.
#[derive(Default)]
pub struct BrokenLeases(Vec<File>);

impl BrokenLeases {
    /// Waits until the lease has ended. The file system must not be frozen.
    pub fn add(&mut self, Leased(found): Leased) -> anyhow::Result<()> {
        ensure!(
            self.0.len() < MOST_BROKEN_LEASES,
            "a program keeps taking leases on changed files; `lslocks` names it. Try again when it is less busy"
        );
        self.0.push(open(&found, false)?);
        Ok(())
    }
}
