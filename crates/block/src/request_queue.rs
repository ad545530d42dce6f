//! A queue from which a fixed set of threads take their requests.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use denseram_linux::Unpoisoned;

use crate::context::{IoContext, RELEASE_AFTER};

struct RequestQueueState<J> {
    /// `None` once the queue is closed.
    requests: Option<VecDeque<J>>,
    /// True for each thread that is waiting for a request and has not been woken yet.
    idle: Vec<bool>,
}

/// Requests that wait for a thread. A new request wakes the lowest-numbered idle thread, so that sequential
/// reads stay on one thread and hit that thread's read-ahead window.
pub struct RequestQueue<J> {
    state: Mutex<RequestQueueState<J>>,
    wake_ups: Vec<Condvar>,
}

impl<J> RequestQueue<J> {
    /// Makes a queue for threads that are numbered from 0. Pushing never allocates while at most `capacity`
    /// requests wait.
    pub fn new(threads: usize, capacity: usize) -> Arc<Self> {
        let requests = Some(VecDeque::with_capacity(capacity));
        Arc::new(Self {
            state: Mutex::new(RequestQueueState {
                requests,
                idle: vec![false; threads],
            }),
            wake_ups: (0..threads).map(|_| Condvar::new()).collect(),
        })
    }

    /// Waits for a request, and releases the buffers of `context` if none comes within [`RELEASE_AFTER`].
    /// `None` means that the queue is closed.
    pub fn pop(&self, thread: usize, context: &mut IoContext) -> Option<J> {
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

    pub fn push(&self, request: J) {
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

    /// How many requests no thread has taken yet.
    pub fn waiting(&self) -> usize {
        let state = self.state.lock().unpoisoned();
        state.requests.as_ref().map_or(0, VecDeque::len)
    }

    pub fn close(&self) {
        self.state.lock().unpoisoned().requests = None;
        self.wake_ups.iter().for_each(Condvar::notify_one);
    }
}
