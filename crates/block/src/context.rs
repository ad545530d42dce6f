//! The per-thread context that executes a request, and the export from which each thread gets its context.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use denseram_linux::{process, swap};
use denseram_store::{Error, Extent, Handle, Store};

use crate::activity::Activity;
use crate::fence::Fence;
use crate::io_stats::{IoStats, Recorder};
use crate::request::{BlockOperation, BlockRequest};

/// A thread that has been idle for this long returns its buffers' memory to the kernel.
pub const RELEASE_AFTER: Duration = Duration::from_secs(1);

/// The services that the worker process provides to the front ends.
pub trait Runtime: Send + Sync {
    /// Runs first on every thread that serves requests.
    fn prepare_thread(&self);

    /// Waits while memory is freed for a write that found none. True means try again; false means fail the
    /// write.
    fn wait_for_room(&self) -> bool;

    /// True if the memory limit leaves room for `bytes` more bytes outside the store.
    fn has_room_for(&self, bytes: u64) -> bool;

    /// Runs after `bytes` were written or discarded, and before the reply.
    fn note_change(&self, _: BlockOperation, _bytes: u64) {}

    /// Runs before the reply to a write or discard that touched the place of the swap signature, at the end
    /// of the device's first system page.
    fn note_first_page(&self, _has_swap_header: bool) {}
}

/// Whether a context may block its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Answers [`Error::WouldBlock`] instead of waiting for flash or for room. The request then
    /// belongs on a [`BlockingQueue`](crate::blocking::BlockingQueue).
    NonBlocking,
    /// Waits, and never answers [`Error::WouldBlock`].
    Blocking,
}

/// A store, together with everything else that a front end needs to serve it.
#[derive(Clone)]
pub struct Export {
    pub store: Store,
    /// Counts the requests of every context.
    pub io_stats: Arc<IoStats>,
    /// The worker's hooks, which decide for example whether a write waits or fails.
    pub runtime: Arc<dyn Runtime>,
    /// Read by swap's watchdog. Only the front ends that can serve swap update it.
    pub activity: Arc<Activity>,
}

impl Export {
    /// Makes a context for one thread. The context's buffers take RAM only once they are used.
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

/// One thread's access to an export. No method allocates, and every method checks that its range lies within
/// the device.
pub struct IoContext {
    handle: Handle,
    mode: Mode,
    recorder: Recorder,
    runtime: Arc<dyn Runtime>,
}

impl IoContext {
    /// Executes `request`. A read fills the start of `payload`, and a write takes its data from there. A
    /// write or discard fails if `fence` has been cancelled.
    pub(super) fn execute(
        &mut self,
        request: BlockRequest,
        payload: &mut [u8],
        fence: Option<&Fence>,
    ) -> Result<(), Error> {
        let BlockRequest {
            operation,
            offset,
            length,
        } = request;
        let mut attempt = |handle: &mut Handle| {
            let data = payload.get_mut(..length as usize).ok_or(Error::OutOfRange);
            match operation {
                BlockOperation::Read => handle.read(offset, data?),
                BlockOperation::Write => handle.write(offset, data?),
                BlockOperation::Discard => handle.discard(offset, length),
            }
        };
        let (fence, started) = (
            fence.filter(|_| operation != BlockOperation::Read),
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
        if operation != BlockOperation::Read {
            self.runtime.note_change(operation, length);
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
