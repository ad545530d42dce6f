//! The threads that execute writes for the thread that receives them, so that compression uses several CPUs.
//!
//! A write stays in its journal entry while it is here, and is answered only after it has been stored. So a
//! kill finds it in the same states as a write that the receiving thread executes itself.

use std::io;
use std::sync::Arc;

use denseram_store::Error;

use crate::blocking::{BlockingQueue, Completion};
use crate::context::{Export, Mode};
use crate::request::BlockRequest;
use crate::request_queue::RequestQueue;

/// With this many writes waiting for each thread, the threads stay busy while the receiving thread executes a
/// write itself, and so hands over nothing.
pub const WAITING_PER_THREAD: usize = 2;

/// The threads run until the process ends.
pub struct Compressors<C> {
    writes: Arc<RequestQueue<(BlockRequest, C)>>,
    threads: usize,
}

impl<C: Completion> Compressors<C> {
    /// Starts `threads` threads, or returns `None` if that is 0. They pass a write that has to wait on to
    /// `blocking`. Handing over never allocates while at most `capacity` writes wait.
    pub fn start(
        export: &Export,
        threads: usize,
        capacity: usize,
        blocking: &Arc<BlockingQueue<C>>,
    ) -> io::Result<Option<Self>> {
        if threads == 0 {
            return Ok(None);
        }
        let this = Self {
            writes: RequestQueue::new(threads, capacity),
            threads,
        };
        for thread in 0..threads {
            let (writes, blocking) = (this.writes.clone(), blocking.clone());
            let mut context = export.context(Mode::NonBlocking)?;
            export.spawn("nbd-compress", move || {
                while let Some((request, mut completion)) = writes.pop(thread, &mut context) {
                    match context.execute(request, completion.payload(), None) {
                        Err(Error::WouldBlock) => blocking.defer(request, None, completion),
                        result => completion.complete(request, result),
                    }
                }
            })?;
        }
        Ok(Some(this))
    }

    /// True if the threads could run out of work in the time that one write takes.
    pub fn want_work(&self) -> bool {
        self.writes.waiting() < self.threads * WAITING_PER_THREAD
    }

    pub fn hand_over(&self, request: BlockRequest, completion: C) {
        self.writes.push((request, completion));
    }
}
