//! The blocking queue: threads that execute the requests which must wait for flash or for free memory, so
//! that a front end's own threads never wait.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use denseram_linux::Unpoisoned;
use denseram_store::Error;

use crate::context::{Export, IoContext, Mode, RELEASE_AFTER};
use crate::fence::Fence;
use crate::request::{BlockOperation, BlockRequest};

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

struct RequestQueueState<J> {
    /// `None` once the blocking queue is dropped.
    requests: Option<VecDeque<J>>,
    /// True for each thread that is waiting for a request and has not been woken yet.
    idle: [bool; FLASH_READERS],
}

/// Requests that wait for a thread. A new request wakes the lowest-numbered idle thread, so that sequential
/// reads stay on one thread and hit that thread's read-ahead window.
struct RequestQueue<J> {
    state: Mutex<RequestQueueState<J>>,
    wake_ups: [Condvar; FLASH_READERS],
}

impl<J> RequestQueue<J> {
    fn new(capacity: usize) -> Arc<Self> {
        let requests = Some(VecDeque::with_capacity(capacity));
        Arc::new(Self {
            state: Mutex::new(RequestQueueState {
                requests,
                idle: Default::default(),
            }),
            wake_ups: Default::default(),
        })
    }

    /// Waits for a request, and releases the buffers of `context` if none comes within [`RELEASE_AFTER`].
    /// `None` means that the queue is closed.
    fn pop(&self, thread: usize, context: &mut IoContext) -> Option<J> {
        let is_idle = |state: &mut RequestQueueState<J>| {
            state.idle[thread] = state.requests.as_ref().is_some_and(VecDeque::is_empty);
            state.idle[thread]
        };
        let (wake_up, state) = (&self.wake_ups[thread], self.state.lock().unpoisoned());
        let (mut state, wait) = wake_up
            .wait_timeout_while(state, RELEASE_AFTER, is_idle)
            .unpoisoned();
        if wait.timed_out() {
            drop(state);
            context.release_buffers();
            state = wake_up
                .wait_while(self.state.lock().unpoisoned(), is_idle)
                .unpoisoned();
        }
        state.requests.as_mut()?.pop_front()
    }

    fn push(&self, request: J) {
        let mut state = self.state.lock().unpoisoned();
        let Some(requests) = &mut state.requests else {
            return;
        };
        requests.push_back(request);
        if let Some(thread) = state.idle.iter().position(|&idle| idle) {
            state.idle[thread] = false;
            drop(state);
            self.wake_ups[thread].notify_one();
        }
    }

    fn close(&self) {
        self.state.lock().unpoisoned().requests = None;
        self.wake_ups.iter().for_each(Condvar::notify_one);
    }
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
            reads: RequestQueue::new(capacity),
            changes: RequestQueue::new(capacity),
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
