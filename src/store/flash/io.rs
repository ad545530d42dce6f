//! Maintenance's I/O on the backing store. The store's owner chooses where it runs, so that a
//! backing store that hangs need not stop maintenance.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use crate::sys::memory::Buffer;
use crate::sys::{Unpoisoned, block};

/// A buffer that a transfer can keep using after its caller has given up on it.
pub type SharedBuffer = Arc<Mutex<Buffer>>;

pub fn shared_buffer(length: usize) -> io::Result<SharedBuffer> {
    Buffer::scratch(length).map(|buffer| Arc::new(Mutex::new(buffer)))
}

pub enum Operation {
    Read(SharedBuffer),
    Write(SharedBuffer),
    Discard,
}

/// One operation on a range of the backing store. It uses the start of its buffer.
pub struct Transfer {
    pub file: Arc<File>,
    pub operation: Operation,
    pub offset: u64,
    pub length: usize,
}

impl Transfer {
    /// Blocks for as long as the backing store takes.
    pub fn run(&self) -> io::Result<()> {
        let (file, offset, length) = (&self.file, self.offset, self.length);
        match &self.operation {
            Operation::Read(buffer) => {
                file.read_exact_at(&mut buffer.lock().unpoisoned()[..length], offset)
            }
            Operation::Write(buffer) => {
                file.write_all_at(&buffer.lock().unpoisoned()[..length], offset)
            }
            Operation::Discard => block::discard(file, offset, length as u64),
        }
    }
}

/// Runs transfers, one at a time and without allocating.
pub trait Executor: Send + Sync {
    /// Waits for `transfer`, and calls `meanwhile` now and then. It may give up with an error
    /// while the transfer goes on.
    fn run(&self, transfer: Transfer, meanwhile: &dyn Fn()) -> io::Result<()>;

    /// Whether a transfer that was given up on has yet to end. Until it does, its buffer is
    /// locked and its range may change, so nothing else may be started.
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
