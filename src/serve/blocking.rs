//! Requests that must wait for flash or for room leave the front end's threads, and are executed
//! and completed here.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use super::fence::Fence;
use super::{Export, IoContext, Mode, Operation, RELEASE_AFTER, Request};
use crate::store::Error;
use crate::sys::Unpoisoned;

/// Enough to keep a flash device's queue from emptying.
pub const FLASH_READERS: usize = 2;

/// A front end's half of a deferred request.
pub trait Completion: Send + 'static {
    /// A write's data, or the room for a read's.
    fn payload(&mut self) -> &mut [u8];

    /// Sends the reply, or hands it to the thread that may.
    fn complete(self, request: Request, result: Result<(), Error>);
}

struct Deferred<C> {
    request: Request,
    fence: Option<Arc<Fence>>,
    completion: C,
}

struct State<J> {
    /// `None` once the blocking queue is dropped.
    requests: Option<VecDeque<J>>,
    /// The threads that wait, and that no request has woken yet.
    idle: [bool; FLASH_READERS],
}

/// A request wakes the first idle thread, so one stream of reads stays with one read-ahead window.
struct Queue<J> {
    state: Mutex<State<J>>,
    wake_ups: [Condvar; FLASH_READERS],
}

impl<J> Queue<J> {
    fn new(capacity: usize) -> Arc<Self> {
        let requests = Some(VecDeque::with_capacity(capacity));
        Arc::new(Self {
            state: Mutex::new(State {
                requests,
                idle: Default::default(),
            }),
            wake_ups: Default::default(),
        })
    }

    /// Waits for a request. Should that take long, `context` releases its buffers meanwhile.
    fn pop(&self, thread: usize, context: &mut IoContext) -> Option<J> {
        let is_idle = |state: &mut State<J>| {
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

/// Threads with blocking contexts. Reads have their own, so they never queue behind a write that
/// waits for room. Dropping it drops the requests that wait, and ends its threads.
pub struct BlockingQueue<C> {
    reads: Arc<Queue<Deferred<C>>>,
    /// It has one thread, so the policy sees one waiting write at a time.
    changes: Arc<Queue<Deferred<C>>>,
}

impl<C: Completion> BlockingQueue<C> {
    /// Starts the threads. Deferring never allocates while at most `capacity` requests wait.
    pub fn start(export: &Export, capacity: usize) -> io::Result<Self> {
        let this = Self {
            reads: Queue::new(capacity),
            changes: Queue::new(capacity),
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
                while let Some(Deferred {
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
    pub fn defer(&self, request: Request, fence: Option<Arc<Fence>>, completion: C) {
        let queue = if request.operation == Operation::Read {
            &self.reads
        } else {
            &self.changes
        };
        queue.push(Deferred {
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
