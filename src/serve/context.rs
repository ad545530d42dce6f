//! A request, and what a serving thread executes it on.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::Activity;
use super::fence::Fence;
use super::io_stats::{IoStats, Recorder};
use crate::store::{Error, Extent, Handle, Store};
use crate::sys::{process, swap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// Makes the range read as zeros and frees its memory: both a discard and a write of zeros.
    Discard,
}

/// What every route's wire format is parsed into. A flush is a no-op, and never becomes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub operation: Operation,
    pub offset: u64,
    pub length: u64,
}

/// What the process around the front ends does for them.
pub trait Runtime: Send + Sync {
    /// Runs first on every thread that serves requests.
    fn prepare_thread(&self);

    /// Waits while room is being made for a refused write. False means that none is coming.
    fn wait_for_room(&self) -> bool;

    /// Whether the limit allows for `bytes` more outside the store.
    fn has_room_for(&self, bytes: u64) -> bool;

    /// Runs after `bytes` were written or discarded, and before the reply.
    fn note_change(&self, _bytes: u64) {}

    /// Runs after a change to the first page, and before the reply.
    fn note_first_page(&self, _has_swap_header: bool) {}
}

/// Whether a context may keep its thread waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Answers [`Error::WouldBlock`] instead of waiting for flash or for room. The request then
    /// belongs on a [`BlockingQueue`](super::BlockingQueue).
    NonBlocking,
    /// Waits, and never answers [`Error::WouldBlock`].
    Blocking,
}

/// A store, ready to be served.
#[derive(Clone)]
pub struct Export {
    /// The data.
    pub store: Store,
    /// Counts the requests of every context.
    pub io_stats: Arc<IoStats>,
    /// The policy around the store.
    pub runtime: Arc<dyn Runtime>,
    /// Front ends that can serve swap keep this up to date.
    pub activity: Arc<Activity>,
}

impl Export {
    /// Makes a context for one thread. Its memory costs RAM only once used.
    pub fn context(&self, mode: Mode) -> io::Result<IoContext> {
        let handle = match mode {
            Mode::NonBlocking => self.store.handle_off_flash()?,
            Mode::Blocking => self.store.handle()?,
        };
        Ok(IoContext {
            handle,
            mode,
            recorder: Recorder::new(self.io_stats.clone()),
            runtime: self.runtime.clone(),
        })
    }

    /// Starts a thread that serves requests.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        serve: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        let runtime = self.runtime.clone();
        process::start_thread(name, move || {
            runtime.prepare_thread();
            serve()
        })
    }
}

/// One thread's access to an export. No method allocates, and each checks its range.
pub struct IoContext {
    handle: Handle,
    mode: Mode,
    recorder: Recorder,
    runtime: Arc<dyn Runtime>,
}

impl IoContext {
    /// Reads into the start of `payload`, or writes from there. A `fence` can stop a change.
    pub(super) fn execute(
        &mut self,
        request: Request,
        payload: &mut [u8],
        fence: Option<&Fence>,
    ) -> Result<(), Error> {
        let Request {
            operation,
            offset,
            length,
        } = request;
        let mut attempt = |handle: &mut Handle| {
            let data = payload.get_mut(..length as usize).ok_or(Error::OutOfRange);
            match operation {
                Operation::Read => handle.read(offset, data?),
                Operation::Write => handle.write(offset, data?),
                Operation::Discard => handle.discard(offset, length),
            }
        };
        let (fence, started) = (
            fence.filter(|_| operation != Operation::Read),
            self.recorder.start(),
        );
        let result = loop {
            let result = match fence {
                Some(fence) => fence.pass(|| attempt(&mut self.handle)),
                None => attempt(&mut self.handle),
            };
            match result {
                Err(Error::NoSpace) if self.mode == Mode::NonBlocking => {
                    return Err(Error::WouldBlock);
                }
                Err(Error::WouldBlock) => return Err(Error::WouldBlock),
                Err(Error::NoSpace) if self.runtime.wait_for_room() => {}
                result => break result,
            }
        };
        if operation != Operation::Read {
            self.runtime.note_change(length);
            self.look_for_swap_header(offset..offset.saturating_add(length));
        }
        self.recorder.finish(request, started, result);
        result
    }

    fn look_for_swap_header(&mut self, changed: Range<u64>) {
        let mut found = [0; swap::SIGNATURE.len()];
        let end = rustix::param::page_size() as u64;
        let start = end - found.len() as u64;
        if changed.start < end && start < changed.end && self.handle.read(start, &mut found).is_ok()
        {
            self.runtime.note_first_page(found == *swap::SIGNATURE);
        }
    }

    /// Describes the run of data or of holes that starts at `offset`, up to `length` bytes.
    pub fn extent(&mut self, offset: u64, length: u64) -> Result<Extent, Error> {
        self.handle.extent(offset, length)
    }

    /// Gives scratch memory back to the kernel, for a thread that has gone idle.
    pub fn release_buffers(&mut self) {
        self.handle.release_buffers();
    }
}
