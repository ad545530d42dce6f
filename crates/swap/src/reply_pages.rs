//! Holds back pages for the replies of an NBD device.
//!
//! A reply needs a socket buffer, and there are times when even a real-time thread gets no page. Replies are
//! therefore sent in small pieces that come from slab caches, but a slab cache still has to grow now and then.
//!
//! So we keep a quarter of `vm.min_free_kbytes` in a pipe, and empty the pipe when a reply has waited for 0.1 s. A
//! pipe's pages never come from CMA, which a socket could not use. Like the socket's buffers, these pages are not
//! counted in `memory_bytes`.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

/// The pipe holds 1/N of the min watermark. That is twice what refills of the reserve can take below the
/// level at which programs stop.
const MIN_FREE_DIVISOR: u64 = 4;
const STEP_BYTES: usize = 4096;
const STEPS_AT_ONCE: usize = 16;

pub struct ReplyPages {
    reader: OwnedFd,
    writer: OwnedFd,
    /// Only `try_lock` is used on this lock, because its holder may be waiting for memory.
    bytes: Mutex<PipeBytes>,
}

#[derive(Default)]
struct PipeBytes {
    held: usize,
    /// The largest size that was requested for the pipe.
    requested: usize,
}

impl ReplyPages {
    /// Creates the pipe, which starts empty.
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self {
            reader,
            writer,
            bytes: Mutex::default(),
        })
    }

    /// Fills the pipe, for as long as `may` returns true. `min_free` is `vm.min_free_kbytes` in bytes, which
    /// may have been raised since the last call.
    pub fn take(&self, min_free: u64, mut may: impl FnMut() -> bool) {
        let wanted = (min_free / MIN_FREE_DIVISOR) as usize;
        loop {
            let Ok(mut bytes) = self.bytes.try_lock() else {
                return;
            };
            if bytes.held >= wanted || !may() {
                return;
            }
            if bytes.requested < wanted {
                // This can fail if memory is short. A pipe of the old size then has to do.
                let _ = fcntl_setpipe_size(&self.writer, wanted);
                bytes.requested = wanted;
            }
            for _ in 0..STEPS_AT_ONCE {
                match rustix::io::write(&self.writer, &[0; STEP_BYTES]) {
                    Ok(written) => bytes.held += written,
                    Err(_) => return,
                }
            }
        }
    }

    /// Empties the pipe, which returns its pages to the kernel.
    pub fn release(&self) {
        if let Ok(mut bytes) = self.bytes.try_lock() {
            while rustix::io::read(&self.reader, &mut [0; STEP_BYTES]).is_ok() {}
            bytes.held = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_taken_only_while_allowed_and_released_at_once() {
        let pages = ReplyPages::new().unwrap();
        let piped = || rustix::io::ioctl_fionread(&pages.reader).unwrap();
        for min_free in [256 << 10, 1 << 20] {
            pages.take(min_free, || false);
            assert_eq!(piped(), 0);
            pages.take(min_free, || true);
            pages.take(min_free, || true);
            assert_eq!(piped(), min_free / 4);
            pages.release();
        }
    }
}
