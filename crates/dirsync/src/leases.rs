//! Opens files in RAM on which another program may have a write lease, as file servers do.
//!
//! Opening such a file waits until the lease's holder lets go, and the holder may first write its cached data.
//! While the file system is frozen, that write would wait for the sync.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::fs::OFlags;

use super::freeze::Frozen;
use super::tree::reopen;

/// How long the file system stays frozen while a sync waits for one lease.
const FROZEN_WAIT: Duration = Duration::from_secs(1);
/// Half of the usual limit on a process's open files.
const MOST_HELD_FILES: usize = 512;

/// The files whose leases a sync has broken. They stay open, because an open file can get no new write lease. So
/// a file that an early pass has read cannot hold up the frozen pass.
#[derive(Default)]
pub struct BrokenLeases(Vec<File>);

impl BrokenLeases {
    /// Opens the `O_PATH` descriptor `found` for reading. Thaws the file system, and empties `frozen`, if a lease
    /// does not end soon.
    pub fn open(&mut self, found: &OwnedFd, frozen: &mut Option<Frozen>) -> anyhow::Result<File> {
        match reopen(found, OFlags::RDONLY | OFlags::NONBLOCK) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            opened => return Ok(opened?),
        }
        // Only a blocking open keeps the holder from taking the lease again at once.
        let file = thread::scope(|scope| {
            let (sender, opened) = mpsc::channel();
            let open = move || sender.send(reopen(found, OFlags::RDONLY));
            thread::Builder::new().spawn_scoped(scope, open)?;
            if let Ok(file) = opened.recv_timeout(FROZEN_WAIT) {
                return anyhow::Ok(file?);
            }
            frozen.take().map(Frozen::thaw).transpose()?;
            Ok(opened.recv()??)
        })?;
        if self.0.len() < MOST_HELD_FILES {
            self.0.push(file.try_clone()?);
        }
        Ok(file)
    }
}
