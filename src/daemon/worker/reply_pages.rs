//! Pages that are held back for the replies of an NBD device, on a machine with CMA.
//!
//! A reply needs the kernel's own memory, which cannot be CMA. Programs may count free CMA, and so
//! take the rest down to where even a real-time thread gets none. A pipe's pages are never CMA, so
//! emptying a pipe frees the kind that is lacking.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use crate::sys::watermarks;

/// They are this fraction of the min watermark: twice what the reserve can take beyond programs.
const OF_MIN_FREE: u64 = 4;
const STEP_BYTES: usize = 4096;
const STEPS_AT_ONCE: usize = 16;

pub struct ReplyPages {
    reader: OwnedFd,
    writer: OwnedFd,
    wanted_bytes: usize,
    /// Nobody waits for this lock: its holder may itself be waiting for memory.
    held_bytes: Mutex<usize>,
}

impl ReplyPages {
    /// It holds none yet.
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let wanted_bytes = (watermarks::min_free_bytes() / OF_MIN_FREE) as usize;
        // A worker that starts short of memory makes do with a pipe of the usual size.
        let _ = fcntl_setpipe_size(&writer, wanted_bytes);
        Ok(Self {
            reader,
            writer,
            wanted_bytes,
            held_bytes: Mutex::new(0),
        })
    }

    /// Takes the pages that are missing, for as long as it `may`.
    pub fn take(&self, mut may: impl FnMut() -> bool) {
        loop {
            let Ok(mut held) = self.held_bytes.try_lock() else {
                return;
            };
            if *held >= self.wanted_bytes || !may() {
                return;
            }
            for _ in 0..STEPS_AT_ONCE {
                match rustix::io::write(&self.writer, &[0; STEP_BYTES]) {
                    Ok(bytes) => *held += bytes,
                    Err(_) => return,
                }
            }
        }
    }

    /// Gives the kernel all of them.
    pub fn release(&self) {
        if let Ok(mut held) = self.held_bytes.try_lock() {
            while rustix::io::read(&self.reader, &mut [0; STEP_BYTES]).is_ok() {}
            *held = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_taken_only_while_allowed_and_released_at_once() {
        let pages = ReplyPages {
            wanted_bytes: 64 << 10,
            ..ReplyPages::new().unwrap()
        };
        let piped = || rustix::io::ioctl_fionread(&pages.reader).unwrap();
        for _ in 0..2 {
            pages.take(|| false);
            assert_eq!(piped(), 0);
            pages.take(|| true);
            pages.take(|| true);
            assert_eq!(piped(), 64 << 10);
            pages.release();
        }
    }
}
