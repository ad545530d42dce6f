//! The blocking queue: threads that execute the requests which must wait for flash or for free memory, so
//! that a front end's own threads never wait.

use std::io;
use std::sync::Arc;

use denseram_store::Error;

use crate::context::{Export, Mode};
use crate::fence::Fence;
use crate::request::{BlockOperation, BlockRequest};
use crate::request_queue::RequestQueue;

/// The number of threads that read from flash. Two are enough to keep a flash device's queue busy.
pub const FLASH_READERS: usize = 2;

/// What a front end hands to the blocking queue with a request: the data buffer, and the way to reply.
pub trait Completion: Send + 'static {
    /// The data of a write, or the buffer that a read fills.
    fn payload(&mut self) -> &mut [u8];

    /// Sends the reply, or passes the result to the thread that is allowed to send it.
    fn complete(self, request: BlockRequest, result: Result<(), Error>);
}

struct QueuedRequest<C> {
    request: BlockRequest,
    fence: Option<Arc<Fence>>,
    completion: C,
}

/// Threads that execute requests which have to wait. Reads have their own threads, so a read never queues
/// behind a write that waits for memory. Dropping the queue discards the waiting requests and ends the
/// threads.
pub struct BlockingQueue<C> {
    reads: Arc<RequestQueue<QueuedRequest<C>>>,
    /// Writes and discards. One thread serves them, so the pressure policy sees one waiting write at a time.
    changes: Arc<RequestQueue<QueuedRequest<C>>>,
}

impl<C: Completion> BlockingQueue<C> {
    /// Starts the threads. Deferring never allocates while at most `capacity` requests wait.
    pub fn start(export: &Export, capacity: usize) -> io::Result<Self> {
        let this = Self {
            reads: RequestQueue::new(FLASH_READERS, capacity),
            changes: RequestQueue::new(1, capacity),
        };
        let readers = if export.store.has_flash() {
            FLASH_READERS
        } else {
            0
        };
        let readers = (0..readers).map(|thread| (thread, &this.reads));
        for (thread, queue) in readers.chain([(0, &this.changes)]) {
            let (queue, mut context) = (queue.clone(), export.context(Mode::Blocking)?);
            export.spawn("blocking-io", move || {
                while let Some(QueuedRequest {
                    request,
                    fence,
                    mut completion,
                }) = queue.pop(thread, &mut context)
                {
                    let result = context.execute(request, completion.payload(), fence.as_deref());
                    completion.complete(request, result);
                }
            })?;
        }
        Ok(this)
    }

    /// Takes over a request that a non-blocking context answered with `WouldBlock`.
    pub fn defer(&self, request: BlockRequest, fence: Option<Arc<Fence>>, completion: C) {
        let queue = if request.operation == BlockOperation::Read {
            &self.reads
        } else {
            &self.changes
        };
        queue.push(QueuedRequest {
            request,
            fence,
            completion,
        });
    }
}

impl<C> Drop for BlockingQueue<C> {
    fn drop(&mut self) {
        self.reads.close();
        self.changes.close();
    }
}
