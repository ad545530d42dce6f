//! A fixed set of items, such as buffers, that threads borrow and return.

use std::sync::{Condvar, Mutex};

use denseram_linux::Unpoisoned;

struct LendingPoolState<T> {
    free: Vec<T>,
    /// How many threads wait for an item. `put` checks this, because a notification costs a system call even
    /// if no thread is waiting.
    waiting: usize,
}

/// Lends out the most recently returned item first, so that the other items stay untouched and take no RAM.
pub(super) struct LendingPool<T> {
    state: Mutex<LendingPoolState<T>>,
    returned: Condvar,
}

impl<T> LendingPool<T> {
    pub fn new<E>(count: usize, make: impl FnMut() -> Result<T, E>) -> Result<Self, E> {
        let items = std::iter::repeat_with(make).take(count);
        items.collect::<Result<_, _>>().map(Self::of)
    }

    /// Makes an empty pool. Up to `count` items can be [`put`](Self::put) in without allocating.
    pub fn with_room_for(count: usize) -> Self {
        Self::of(Vec::with_capacity(count))
    }

    fn of(free: Vec<T>) -> Self {
        Self {
            state: Mutex::new(LendingPoolState { free, waiting: 0 }),
            returned: Condvar::new(),
        }
    }

    /// Waits for a free item, and runs `work` with it.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut item = self.take();
        let result = work(&mut item);
        self.put(item);
        result
    }

    /// Adds an item to the pool, usually one that [`take`](Self::take) returned.
    pub fn put(&self, item: T) {
        let mut state = self.state.lock().unpoisoned();
        state.free.push(item);
        if state.waiting > 0 {
            self.returned.notify_one();
        }
    }

    pub fn free(&self) -> usize {
        self.state.lock().unpoisoned().free.len()
    }

    pub fn for_each_free(&self, work: impl FnMut(&mut T)) {
        let mut state = self.state.lock().unpoisoned();
        state.free.iter_mut().for_each(work);
    }

    /// Waits until an item is free.
    pub fn take(&self) -> T {
        let mut state = self.state.lock().unpoisoned();
        loop {
            if let Some(item) = state.free.pop() {
                return item;
            }
            state.waiting += 1;
            state = self.returned.wait(state).unpoisoned();
            state.waiting -= 1;
        }
    }
}
