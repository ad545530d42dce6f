//! The interface for maintenance's I/O on the backing store. The store's owner chooses which thread runs that
//! I/O, so that a hung backing store need not stop maintenance.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use denseram_linux::memory::Buffer;
use denseram_linux::{Unpoisoned, block};

/// A buffer that a transfer can keep using after its caller has stopped waiting for it.
pub type SharedBuffer = Arc<Mutex<Buffer>>;

pub fn shared_buffer(length: usize) -> io::Result<SharedBuffer> {
    Buffer::scratch(length).map(|buffer| Arc::new(Mutex::new(buffer)))
}

pub enum FlashOperation {
    Read(SharedBuffer),
    Write(SharedBuffer),
    Discard,
}

/// One read, write or discard of a byte range of the backing store. A read or write uses the first `length`
/// bytes of its buffer.
pub struct Transfer {
    pub file: Arc<File>,
    pub operation: FlashOperation,
    pub offset: u64,
    pub length: usize,
}

impl Transfer {
    /// Performs the transfer. This blocks for as long as the backing store takes.
    pub fn run(&self) -> io::Result<()> {
        let (file, offset, length) = (&self.file, self.offset, self.length);
        match &self.operation {
            FlashOperation::Read(buffer) => {
                file.read_exact_at(&mut buffer.lock().unpoisoned()[..length], offset)
            }
            FlashOperation::Write(buffer) => {
                file.write_all_at(&buffer.lock().unpoisoned()[..length], offset)
            }
            FlashOperation::Discard => block::discard(file, offset, length as u64),
        }
    }
}

/// Runs transfers, one at a time and without allocating.
pub trait Executor: Send + Sync {
    /// Runs `transfer` and waits for it, calling `meanwhile` periodically. It may stop waiting and return an
    /// error while the transfer is still running.
    fn run(&self, transfer: Transfer, meanwhile: &dyn Fn()) -> io::Result<()>;

    /// True if an abandoned transfer is still running. That transfer keeps its buffer locked, and may still
    /// change its range of the backing store. So no other transfer may start.
    fn is_stalled(&self) -> bool {
        false
    }
}

/// Runs transfers on the caller's thread.
pub struct Inline;

impl Executor for Inline {
    fn run(&self, transfer: Transfer, _: &dyn Fn()) -> io::Result<()> {
        transfer.run()
    }
}
