//! Requests that must wait for flash or for room leave the front end's threads, and are executed
//! and completed here.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use super::fence::Fence;
use super::{Export, Mode, Operation, Port, REST_AFTER, Request};
use crate::store::Error;
use crate::sys::Unpoisoned;

/// Enough to keep a flash device's queue from running dry.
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
    /// `None` once the lane is dropped.
    jobs: Option<VecDeque<J>>,
    /// The threads that wait, and that no job has called yet.
    idle: [bool; FLASH_READERS],
}

/// A job calls the first idle thread, so one stream of reads stays with one read-ahead window.
struct Queue<J> {
    state: Mutex<State<J>>,
    calls: [Condvar; FLASH_READERS],
}

impl<J> Queue<J> {
    fn new(capacity: usize) -> Arc<Self> {
        let jobs = Some(VecDeque::with_capacity(capacity));
        Arc::new(Self {
            state: Mutex::new(State {
                jobs,
                idle: Default::default(),
            }),
            calls: Default::default(),
        })
    }

    /// Waits for a job. Should that take long, `port` rests meanwhile.
    fn pop(&self, thread: usize, port: &mut Port) -> Option<J> {
        let is_idle = |state: &mut State<J>| {
            state.idle[thread] = state.jobs.as_ref().is_some_and(VecDeque::is_empty);
            state.idle[thread]
        };
        let (call, state) = (&self.calls[thread], self.state.lock().unpoisoned());
        let (mut state, wait) = call
            .wait_timeout_while(state, REST_AFTER, is_idle)
            .unpoisoned();
        if wait.timed_out() {
            drop(state);
            port.rest();
            state = call
                .wait_while(self.state.lock().unpoisoned(), is_idle)
                .unpoisoned();
        }
        state.jobs.as_mut()?.pop_front()
    }

    fn push(&self, job: J) {
        let mut state = self.state.lock().unpoisoned();
        let Some(jobs) = &mut state.jobs else { return };
        jobs.push_back(job);
        if let Some(thread) = state.idle.iter().position(|&idle| idle) {
            state.idle[thread] = false;
            drop(state);
            self.calls[thread].notify_one();
        }
    }

    fn close(&self) {
        self.state.lock().unpoisoned().jobs = None;
        self.calls.iter().for_each(Condvar::notify_one);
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
            let (queue, mut port) = (queue.clone(), export.port(Mode::Blocking)?);
            export.spawn("blocking-io", move || {
                while let Some(Deferred {
                    request,
                    fence,
                    mut completion,
                }) = queue.pop(thread, &mut port)
                {
                    let result = port.execute(request, completion.payload(), fence.as_deref());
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
