//! Opens files in RAM on which another program may have a write lease, as file servers do.
//!
//! Opening such a file waits until the lease's holder lets go, and the holder may first write its cached data.
//! While the file system is frozen, that write would wait for the sync.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::freeze::Frozen;
use super::tree::reopen;

/// How long the file system stays frozen while a sync waits for leases, summed over one freeze.
const FROZEN_WAIT: Duration = Duration::from_secs(1);
/// Half of the usual limit on a process's open files.
const MOST_HELD_FILES: usize = 512;

/// The leases that one sync has broken.
#[derive(Default)]
pub struct BrokenLeases {
    /// The files stay open, because an open file can get no new write lease that would hold up a later pass.
    held: Vec<File>,
    /// How long the present freeze has waited for leases.
    waited: Duration,
}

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
            if frozen.is_some() {
                let began = Instant::now();
                if let Ok(file) = opened.recv_timeout(FROZEN_WAIT.saturating_sub(self.waited)) {
                    self.waited += began.elapsed();
                    return anyhow::Ok(file?);
                }
                self.waited = Duration::ZERO;
                frozen.take().map(Frozen::thaw).transpose()?;
            }
            Ok(opened.recv()??)
        })?;
        if self.held.len() < MOST_HELD_FILES {
            self.held.push(file.try_clone()?);
        }
        Ok(file)
    }
}
